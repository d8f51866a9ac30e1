// Editors for a camera's rules: its expected classes and size limits.

import { createClassInput } from "./classes.js";
import {
  createButton,
  createElement,
  createField,
  createListRenderer,
  createRadioGroup,
  setText,
  setVisible,
} from "./dom.js";

const MAX_LISTED_SIZES = 3;
const EXPECTED_CLASS_MODES = [
  ["any", "Any class"],
  ["listed", "Only listed classes", "Any other class is flagged as unexpected."],
];

/** `initialLabels`, like the result of `getValue`, is null if every class is expected. */
export function createExpectedClassesEditor(initialLabels) {
  const labels = new Set(initialLabels ?? []);
  const chipList = createElement("ul.row");
  const createChip = (label) => {
    const removeLabel = () => {
      labels.delete(label);
      renderChips([...labels]);
    };
    const removeButton = createButton("×", removeLabel, { ariaLabel: `Remove expected class ${label}` });
    return { element: createElement("li.chip", label, removeButton) };
  };
  const renderChips = createListRenderer(chipList, (label) => label, createChip);
  const addLabel = () => {
    if (input.value.trim()) labels.add(input.value.trim());
    input.value = "";
    renderChips([...labels]);
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    addLabel();
  };
  const { element: inputField, input } = createClassInput("Expected class", { onkeydown });
  const inputRow = createElement("div.row.fields", inputField, createButton("Add", addLabel));
  const labelEditor = createElement("div.stack", { hidden: !initialLabels }, inputRow, chipList);
  const selectMode = (mode) => setVisible(labelEditor, mode === "listed");
  const title = "Expected classes";
  const modeGroup = createRadioGroup(title, EXPECTED_CLASS_MODES, initialLabels ? "listed" : "any", selectMode);
  renderChips([...labels]);

  const getValue = () => {
    addLabel(); // Include a label that was typed but not yet added.
    return labelEditor.hidden ? null : [...labels];
  };
  const element = createElement("section.card.padded.stack", createElement("h2", title), modeGroup, labelEditor);
  return { element, getValue };
}

/** `initialLimits`, like the result of `getValue`, maps each label to `[minSize, maxSize]` in pixels. */
export function createSizeLimitsEditor(initialLimits) {
  const rowList = createElement("div.stack");
  const objectSizesText = createElement("small.muted");
  const addRow = (label = "", [minSize, maxSize] = []) => {
    const classInput = createClassInput("Class", { value: label, required: true });
    const removeButton = createButton("Remove", () => {
      row.remove();
      addButton.focus();
    });
    const row = createElement(
      "fieldset.field-group",
      createElement("div.row.fields", classInput.element, removeButton),
      createElement("div.row.fields", createSizeField("Minimum", minSize), createSizeField("Maximum", maxSize)),
    );
    rowList.append(row);
    return classInput.input;
  };
  const addButton = createButton("Add a size limit", () => addRow().focus());
  for (const [label, sizeRange] of Object.entries(initialLimits)) addRow(label, sizeRange);

  const showObjectSizes = ({ objects }) => {
    const formatSize = ({ label, box }) => `${label ?? "unknown"} ${Math.round(computeDiagonal(box))}`;
    const sizes = objects.slice(0, MAX_LISTED_SIZES).map(formatSize);
    setText(objectSizesText, `Current sizes: ${sizes.join(", ") || "no objects"}`);
  };
  const description = "An object is unexpected if the diagonal of its box, in pixels, is out of range.";
  const element = createElement(
    "section.card.padded.stack",
    createElement("h2", "Size limits"),
    createElement("div", createElement("p.muted", description), objectSizesText),
    rowList,
    createElement("div", addButton),
  );
  return { element, getValue: () => Object.fromEntries([...rowList.children].map(readSizeLimit)), showObjectSizes };
}

function createSizeField(labelText, value) {
  return createField(labelText, createElement("input", { type: "number", required: true, min: 0, step: "any", value }));
}

function readSizeLimit(row) {
  const [labelInput, minInput, maxInput] = row.querySelectorAll("input");
  return [labelInput.value.trim(), [minInput.valueAsNumber, maxInput.valueAsNumber]];
}

function computeDiagonal([x0, y0, x1, y1]) {
  return Math.hypot(x1 - x0, y1 - y0);
}
