// The editor for named regions: draw, move and resize them on the preview, or enter their coordinates.

import {
  createButton,
  createElement,
  createField,
  createListRenderer,
  setAttribute,
  setText,
  setVisible,
} from "./dom.js";
import { positionBox } from "./viewer.js";

const EDGE_NAMES = ["Left", "Top", "Right", "Bottom"];
const MIN_DRAG_FRACTION = 0.02; // Of the frame width. A smaller drag is treated as a click.
const FALLBACK_FRAME_SIZE = { width: 200, height: 200 }; // Used before the first preview arrives.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const clampAndRound = (value, min, max) => Math.round(Math.max(min, Math.min(max, value)));

/** The caller puts `overlay` over the preview and `element` beside it, and calls `setFrameSize` for each preview. */
export function createRegionEditor(initialRegions) {
  let regions = Object.entries(initialRegions).map(([name, { box, mask }]) => ({
    name,
    mask,
    box: box ?? computeBoundingBox(mask),
  }));
  let frameSize = null;

  const boxList = createElement("div.boxes");
  const rowList = createElement("div.stack");
  const overlay = createElement("div.region-overlay", { onpointerdown: startDrag }, boxList);
  const renderBoxes = createListRenderer(boxList, (region) => region, createRegionBox);
  const renderRows = createListRenderer(rowList, (region) => region, createRegionRow);

  function setRegions(newRegions = regions) {
    regions = newRegions;
    renderBoxes(frameSize ? regions : []);
    renderRows(regions);
    setVisible(rowList, regions.length);
  }

  function createRegion(box) {
    let index = 1;
    while (regions.some(({ name }) => name === `region ${index}`)) index++;
    return { name: `region ${index}`, mask: null, box };
  }

  function addCenteredRegion() {
    const { width, height } = frameSize ?? FALLBACK_FRAME_SIZE;
    setRegions([...regions, createRegion([width / 4, height / 4, width * 0.75, height * 0.75].map(Math.round))]);
    const nameInput = rowList.lastElementChild.querySelector("input");
    nameInput.focus();
    nameInput.select();
  }

  function createRegionBox(region) {
    const tag = createElement("span.tag");
    const element = createElement("div.box", { "data-kind": "region" }, tag, createElement("span.resize-handle"));
    const maskSvg = region.mask && createMaskSvg(region.mask);
    if (maskSvg) element.prepend(maskSvg);
    const update = ({ name, box }) => {
      const [x0, y0, x1, y1] = box;
      setText(tag, name);
      positionBox(element, box, frameSize);
      if (maskSvg && x0 < x1 && y0 < y1) maskSvg.setAttribute("viewBox", `${x0} ${y0} ${x1 - x0} ${y1 - y0}`);
    };
    return { element, update };
  }

  function createRegionRow(region) {
    const nameInput = createElement("input", { required: true, value: region.name });
    const createEdgeInput = () => createElement("input", { type: "number", required: true, min: 0, step: "any" });
    const edgeInputs = EDGE_NAMES.map(createEdgeInput);
    const removeButton = createButton("Remove", () => {
      setRegions(regions.filter((other) => other !== region));
      if (!regions.length) addButton.focus();
    });
    const oninput = () => {
      region.name = nameInput.value.trim();
      region.box = edgeInputs.map((input) => Number(input.value));
      setRegions();
    };
    const element = createElement(
      "fieldset.field-group",
      { oninput },
      createElement("div.row.fields", createField("Region name", nameInput), removeButton),
      createElement("div.row.fields", edgeInputs.map((input, index) => createField(EDGE_NAMES[index], input))),
      region.mask && createElement("small.muted", "The mask (dashed) does not move with the box."),
    );
    const update = () => {
      setAttribute(element, "aria-label", region.name);
      edgeInputs.forEach((input, index) => {
        setAttribute(input, "max", index % 2 ? frameSize?.height : frameSize?.width);
        if (!input.value && input === document.activeElement) return; // The user cleared it to type a new value.
        if (!input.value || Number(input.value) !== region.box[index]) input.value = region.box[index];
      });
    };
    return { element, update };
  }

  /** Convert a pointer event's position to frame pixels. */
  function getFramePoint({ clientX, clientY }) {
    const { left, top, width, height } = overlay.getBoundingClientRect();
    const [xFraction, yFraction] = [(clientX - left) / width, (clientY - top) / height];
    return [
      clampAndRound(xFraction * frameSize.width, 0, frameSize.width),
      clampAndRound(yFraction * frameSize.height, 0, frameSize.height),
    ];
  }

  function startDrag(downEvent) {
    if (!frameSize || downEvent.button || !downEvent.isPrimary) return;
    downEvent.preventDefault();
    const startPoint = getFramePoint(downEvent);
    const existingRegion = regions[[...boxList.children].indexOf(downEvent.target.closest(".box"))];
    const region = existingRegion ?? createRegion([...startPoint, ...startPoint]);
    const startBox = region.box;
    const isMove = existingRegion && !downEvent.target.matches(".resize-handle");
    overlay.setPointerCapture(downEvent.pointerId);
    overlay.onpointermove = (moveEvent) => {
      const point = getFramePoint(moveEvent);
      region.box = isMove ? translateBox(startBox, startPoint, point, frameSize) : boxFromCorners(startBox, point);
      setRegions(regions.includes(region) ? regions : [...regions, region]);
    };
    overlay.onpointerup = overlay.onpointercancel = () => {
      overlay.onpointermove = overlay.onpointerup = overlay.onpointercancel = null;
      const [x0, y0, x1, y1] = region.box;
      if (isMove || Math.min(x1 - x0, y1 - y0) >= MIN_DRAG_FRACTION * frameSize.width) return;
      region.box = startBox;
      setRegions(regions.filter((other) => existingRegion || other !== region));
    };
  }

  function setFrameSize({ width, height }) {
    if (frameSize?.width === width && frameSize?.height === height) return;
    frameSize = { width, height };
    setRegions();
  }

  function getValue() {
    if (!regions.length) throw new Error("Draw at least one region, or select another detector.");
    const regionsByName = new Map(regions.map(({ name, box, mask }) => [name, { box, mask }]));
    if (regionsByName.size < regions.length) throw new Error("Give each region a unique name.");
    return Object.fromEntries(regionsByName);
  }

  const addButton = createButton("Add a region", addCenteredRegion);
  const hint = createElement(
    "small.muted",
    "Drag on the preview to draw a region. Drag a region to move it, or its corner to resize it.",
  );
  setRegions();
  const element = createElement("fieldset.stack", hint, rowList, createElement("div", addButton));
  return { overlay, element, setFrameSize, getValue };
}

function boxFromCorners([x0, y0], [x1, y1]) {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

/** The offset is clamped so that the box stays inside the frame. */
function translateBox([x0, y0, x1, y1], startPoint, endPoint, { width, height }) {
  const dx = clampAndRound(endPoint[0] - startPoint[0], -x0, width - x1);
  const dy = clampAndRound(endPoint[1] - startPoint[1], -y0, height - y1);
  return [x0 + dx, y0 + dy, x1 + dx, y1 + dy];
}

function computeBoundingBox(points) {
  const [xs, ys] = [points.map(([x]) => x), points.map(([, y]) => y)];
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

function createMaskSvg(points) {
  const [svg, polygon] = ["svg", "polygon"].map((tagName) => document.createElementNS(SVG_NAMESPACE, tagName));
  svg.setAttribute("preserveAspectRatio", "none");
  polygon.setAttribute("points", points.join(" "));
  svg.append(polygon);
  return svg;
}
