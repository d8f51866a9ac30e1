// A camera's live preview with a box for each object. Requests for all visible viewers are batched.

import { pollResource } from "./api.js";
import { createElement, createListRenderer, setAttribute, setText } from "./dom.js";
import { describePrediction } from "./format.js";

const MAX_CAMERAS_PER_REQUEST = 32;
const PREVIEW_SIZE_STEP = 80;
const MAX_PREVIEW_SIZE = { large: 640, small: 480 }; // In pixels, on the longer side.
const MAX_LARGE_PREVIEWS = 2;
const RIGHT_ALIGN_FRACTION = 0.7; // Of the frame width. The tag of a box beyond it would overflow if left-aligned.

const viewers = new Set();

/** Position `element` over a box given in the pixels of a `width` by `height` frame. */
export function positionBox(element, [x0, y0, x1, y1], { width, height }) {
  const insets = [y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width];
  element.style.inset = insets.map((fraction) => `${(100 * Math.max(0, fraction)).toFixed(1)}%`).join(" ");
}

/**
 * With `onSelect(preview, trackedObject)`, each box is a button. `onPreview(preview)` is called after each render.
 * `viewer.preview` is the latest preview, or null before the first.
 */
export function createViewer(camera, { onSelect, onPreview } = {}) {
  const canvas = createElement("canvas", { role: "img", "aria-label": `Preview of ${camera}`, width: 4, height: 3 });
  const context = canvas.getContext("2d", { alpha: false });
  const boxList = createElement("div.boxes");
  const element = createElement("div.viewer", { "data-loading": true }, canvas, boxList);

  const createBox = () => {
    let trackedObject;
    const tag = createElement("span.tag");
    const box = onSelect
      ? createElement("button.box", { type: "button", onclick: () => onSelect(viewer.preview, trackedObject) }, tag)
      : createElement("div.box", tag);
    const update = (currentObject) => {
      trackedObject = currentObject;
      const { kind, text } = describePrediction(trackedObject);
      const caption = trackedObject.region ? `${trackedObject.region}: ${text}` : text;
      setAttribute(box, "data-kind", kind);
      setAttribute(box, "aria-label", onSelect && `${caption}: enroll`);
      setAttribute(box, "data-align", trackedObject.box[0] > RIGHT_ALIGN_FRACTION * viewer.preview.width && "right");
      setText(tag, caption);
      positionBox(box, trackedObject.box, viewer.preview);
    };
    return { element: box, update };
  };
  // A region or full-frame box is keyed by position, so it keeps its element and focus when its track changes.
  const getBoxKey = ({ region, box, track }) => {
    if (region) return `region ${region}`;
    return isFullFrame(box, viewer.preview) ? "full-frame" : track;
  };
  const renderBoxes = createListRenderer(boxList, getBoxKey, createBox);

  const render = (preview, bitmap) => {
    if (canvas.width !== bitmap.width || canvas.height !== bitmap.height) {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
      element.style.setProperty("--aspect-ratio", preview.width / preview.height);
    }
    context.drawImage(bitmap, 0, 0);
    viewer.preview = preview;
    setAttribute(element, "data-loading", false);
    renderBoxes([...preview.objects].sort((a, b) => a.track - b.track));
    onPreview?.(preview);
  };
  const viewer = { camera, element, preview: null, render };
  viewers.add(viewer);
  return viewer;
}

/** Fetch previews for the viewers in the viewport. While a dialog is open, only its viewers are refreshed. */
export async function refreshViewers() {
  for (const viewer of viewers) if (!viewer.element.isConnected) viewers.delete(viewer);
  const activeRoot = document.querySelector("dialog[open]") ?? document.body;
  const visibleViewers = [...viewers].filter(({ element }) => activeRoot.contains(element) && isInViewport(element));
  const previewSize = computePreviewSize(visibleViewers);
  for (let start = 0; start < visibleViewers.length; start += MAX_CAMERAS_PER_REQUEST) {
    await refreshBatch(visibleViewers.slice(start, start + MAX_CAMERAS_PER_REQUEST), previewSize);
  }
}

function computePreviewSize(visibleViewers) {
  const cssSize = Math.max(...visibleViewers.map(({ element }) => Math.max(element.clientWidth, element.clientHeight)));
  const maxSize = visibleViewers.length > MAX_LARGE_PREVIEWS ? MAX_PREVIEW_SIZE.small : MAX_PREVIEW_SIZE.large;
  return Math.min(Math.ceil((cssSize * devicePixelRatio) / PREVIEW_SIZE_STEP) * PREVIEW_SIZE_STEP, maxSize);
}

async function refreshBatch(batch, previewSize) {
  const query = new URLSearchParams({ side: previewSize });
  for (const { camera, preview } of batch) {
    query.append("camera", camera);
    if (preview) query.append("have", preview.id);
  }
  const previews = await pollResource(`views?${query}`);
  const bitmaps = await Promise.all(previews.map(decodePreview)); // Decode all first, so that the page paints once.
  previews.forEach((preview, index) => {
    batch.find(({ camera }) => camera === preview.camera).render(preview, bitmaps[index]);
    bitmaps[index].close();
  });
}

function decodePreview({ jpeg: base64Jpeg }) {
  const binaryString = atob(base64Jpeg);
  const bytes = new Uint8Array(binaryString.length);
  for (let index = 0; index < binaryString.length; index++) bytes[index] = binaryString.charCodeAt(index);
  return createImageBitmap(new Blob([bytes], { type: "image/jpeg" }));
}

function isInViewport(element) {
  const { top, bottom, width } = element.getBoundingClientRect();
  return width > 0 && bottom > 0 && top < innerHeight;
}

function isFullFrame([x0, y0, x1, y1], { width, height }) {
  return x1 - x0 >= width && y1 - y0 >= height;
}
