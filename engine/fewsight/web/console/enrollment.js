// The enrollment dialog: capture images of an object from the live preview and add them to the gallery.

import { addImages, sendRequest } from "./api.js";
import { createClassPicker } from "./classes.js";
import { createButton, createElement, createListRenderer } from "./dom.js";
import { formatCount, formatLabel } from "./format.js";
import { createSubmitButton, openDialog } from "./forms.js";
import { showNotification, withErrorNotification } from "./notifications.js";
import { createViewer } from "./viewer.js";

const THUMBNAIL_SIZE = 192;

/** If `initialObject` is null, the full frame is captured. */
export const openEnrollment = withErrorNotification(async (initialPreview, initialObject) => {
  let captures = [await captureImage(initialPreview, initialObject)];
  let lastCapture = captures[0];

  const captureList = createElement("ul.image-previews", { "aria-label": "Images to add" });
  const submitButton = createSubmitButton("");
  const createCaptureTile = (capture) => {
    const discardCapture = () => setCaptures(captures.filter((other) => other !== capture));
    const discardButton = createButton("×", discardCapture, { ariaLabel: "Discard this image" });
    return { element: createElement("li.removable-image", capture.thumbnail, discardButton) };
  };
  const renderCaptures = createListRenderer(captureList, (capture) => capture, createCaptureTile);
  const setCaptures = (newCaptures) => {
    captures = newCaptures;
    renderCaptures(captures);
    submitButton.textContent = `Add ${formatCount(captures.length, "image")}`;
    submitButton.disabled = !captures.length;
  };
  const addCapture = withErrorNotification(
    async (preview, trackedObject) => {
      setError("");
      if (initialObject && !trackedObject) throw new Error("No object is detected in the current frame.");
      lastCapture = await captureImage(preview, trackedObject);
      const isDuplicate = captures.some(({ key }) => key === lastCapture.key);
      if (isDuplicate) throw new Error("The camera has not sent a new frame yet.");
      setCaptures([...captures, lastCapture]);
    },
    (message) => setError(message),
  );
  const captureSameObject = () => {
    const preview = viewer.preview ?? initialPreview;
    addCapture(preview, initialObject && findMatchingObject(lastCapture.trackedObject, preview.objects));
  };
  const uploadCaptures = async () => {
    const label = classPicker.getLabel();
    const imageCount = captures.length;
    while (captures.length) {
      await addImages(label, [captures[0].frameFile], captures[0].trackedObject?.crop);
      setCaptures(captures.slice(1)); // A retry after a failure sends only the remaining images.
    }
    showNotification(`Added ${formatCount(imageCount, "image")} to “${formatLabel(label)}”.`);
  };

  const viewer = createViewer(initialPreview.camera, { onSelect: addCapture });
  const classPicker = createClassPicker(initialObject?.label ?? "");
  const content = createElement(
    "div.columns",
    createElement(
      "div.stack",
      viewer.element,
      createButton("Capture another image", captureSameObject),
      createElement("small.muted", "Capture three to five images, and rotate the object between them."),
    ),
    createElement("div.stack", captureList, classPicker.element),
  );
  setCaptures(captures);
  const { setError } = openDialog({
    title: "Enroll object",
    content,
    submitButton,
    onSubmit: uploadCaptures,
    isWide: true,
  });
});

/** Fetch the full-size frame at capture time, because the daemon caches it only briefly. */
async function captureImage(preview, trackedObject) {
  const frameFile = new File([await sendRequest("GET", `frames/${preview.id}`)], "frame.jpg");
  const [x0, y0, x1, y1] = trackedObject?.crop ?? [0, 0, preview.width, preview.height];
  const [width, height] = [x1 - x0, y1 - y0];
  const scale = THUMBNAIL_SIZE / Math.max(width, height);
  const canvas = createElement("canvas", {
    role: "img",
    "aria-label": "Captured image",
    width: THUMBNAIL_SIZE,
    height: THUMBNAIL_SIZE,
  });
  const [left, top] = [(THUMBNAIL_SIZE - width * scale) / 2, (THUMBNAIL_SIZE - height * scale) / 2];
  const bitmap = await createImageBitmap(frameFile);
  canvas.getContext("2d").drawImage(bitmap, x0, y0, width, height, left, top, width * scale, height * scale);
  bitmap.close();
  const thumbnail = createElement("span.thumbnail", canvas);
  return { key: `${preview.id} ${trackedObject?.track}`, frameFile, trackedObject, thumbnail };
}

/** Match by region, then track id, then nearest box: lifting an object to rotate it starts a new track. */
function findMatchingObject(previousObject, objects) {
  if (previousObject.region) return objects.find(({ region }) => region === previousObject.region) ?? previousObject;
  const computeDistance = ({ box }) => Math.hypot(...box.map((edge, index) => edge - previousObject.box[index]));
  const nearestObject = [...objects].sort((a, b) => computeDistance(a) - computeDistance(b))[0];
  return objects.find(({ track }) => track === previousObject.track) ?? nearestObject;
}
