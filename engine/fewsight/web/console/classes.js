// A cache of the gallery's classes, keyed by gallery version, and the form controls that select a class.

import { pollResource } from "./api.js";
import { createElement, createField, createRadioGroup, setVisible } from "./dom.js";
import { EMPTY_LABEL, REJECT_LABEL, RESERVED_LABELS, formatCount } from "./format.js";

const MAX_SUGGESTIONS = 20;
const IMAGE_CONTENT_OPTIONS = [
  ["", "Object to recognize"],
  [EMPTY_LABEL, "Empty scene", "No object is present, so none is reported."],
  [REJECT_LABEL, "Object to reject", "A similar object that must be classified as unknown."],
];

let cachedClasses = [];
let cachedVersion = null;
let nextDatalistId = 0;

/** Return the same array instance until the gallery version changes. */
export async function loadClasses(status) {
  if (cachedVersion !== status.gallery_version) {
    cachedClasses = await pollResource("classes");
    cachedVersion = status.gallery_version;
  }
  return cachedClasses;
}

/** Call after a connection error: a restarted daemon reuses gallery version numbers. */
export function invalidateClassCache() {
  cachedVersion = null;
}

export const matchesQuery = (label, query) => label.toLowerCase().includes(query.trim().toLowerCase());

/** A text field that autocompletes the gallery's class labels. */
export function createClassInput(labelText, attributes = {}) {
  const datalist = createElement("datalist", { id: `classes-${nextDatalistId++}` });
  const updateSuggestions = () => {
    const options = cachedClasses
      .filter(({ label }) => !RESERVED_LABELS.has(label) && matchesQuery(label, input.value))
      .slice(0, MAX_SUGGESTIONS)
      .map(({ label }) => createElement("option", { value: label }));
    datalist.replaceChildren(...options);
  };
  const input = createElement("input", {
    list: datalist.id,
    autocomplete: "off",
    autocapitalize: "none",
    oninput: updateSuggestions,
    onfocus: updateSuggestions,
    ...attributes,
  });
  return { element: createElement("div.grow", createField(labelText, input), datalist), input };
}

/** Selects the label to enroll images under: a new class, an existing class, or a reserved label. */
export function createClassPicker(initialLabel = "") {
  const { element, input } = createClassInput("Class name", { value: initialLabel, required: true, autofocus: true });
  const hint = createElement("small.muted");
  const updateHint = () => (hint.textContent = describeTargetClass(input.value.trim()));
  let reservedLabel = "";
  const radioGroup = createRadioGroup("Image content", IMAGE_CONTENT_OPTIONS, reservedLabel, (value) => {
    reservedLabel = value;
    input.disabled = Boolean(reservedLabel);
    setVisible(hint, !reservedLabel);
  });
  input.addEventListener("input", updateHint);
  updateHint();
  const getLabel = () => {
    const label = reservedLabel || input.value.trim();
    if (!label) throw new Error("Enter a class name.");
    return label;
  };
  return { element: createElement("div.stack", createElement("div", element, hint), radioGroup), getLabel };
}

function describeTargetClass(label) {
  const existingClass = cachedClasses.find((galleryClass) => galleryClass.label === label);
  if (existingClass) return `Adds to this class, which has ${formatCount(existingClass.photos.length, "image")}.`;
  return label ? "Creates a new class." : "Enter the name of a new or existing class.";
}
