// Image upload: file selection, drag and drop, and batched requests.

import { addImages } from "./api.js";
import { createButton, createElement, setAttribute } from "./dom.js";
import { formatCount, formatLabel } from "./format.js";
import { showErrorNotification, showNotification } from "./notifications.js";
import { requestRefresh } from "./polling.js";

const MAX_FILE_BYTES = 64 * 2 ** 20 - 4096; // The request size limit, minus the multipart overhead.
const MAX_BATCH_BYTES = 32 * 2 ** 20;
const MAX_BATCH_FILES = 16;
const MAX_LISTED_ERRORS = 3;
// Some operating systems report no MIME type for these extensions.
const UNTYPED_IMAGE_PATTERN = /\.(heic|heif|hif|avif|jfif|tiff?|p[pgb]m)$/i;

const isImageFile = (file) => file.type.startsWith("image/") || UNTYPED_IMAGE_PATTERN.test(file.name);

export function registerDropTarget(element, onFiles) {
  const handleDragEvent = (event, isDragOver) => {
    event.preventDefault();
    event.stopPropagation();
    setAttribute(element, "data-drag-over", isDragOver);
  };
  element.addEventListener("dragover", (event) => handleDragEvent(event, event.dataTransfer.types.includes("Files")));
  element.addEventListener("dragleave", (event) => handleDragEvent(event, false));
  element.addEventListener("drop", (event) => {
    handleDragEvent(event, false);
    if (event.dataTransfer.files.length) onFiles([...event.dataTransfer.files]);
  });
}

export function createDropZone(text, onFiles) {
  const onchange = () => {
    if (fileInput.files.length) onFiles([...fileInput.files]);
    fileInput.value = "";
  };
  const accept = "image/*,.heic,.heif";
  const fileInput = createElement("input", { type: "file", accept, multiple: true, hidden: true, onchange });
  const chooseButton = createButton("Choose images", () => fileInput.click(), { variant: "primary" });
  return createElement("div.drop-zone", createElement("p", text), chooseButton, fileInput);
}

/** Invalid files are skipped and reported. Throws if no image was added, or on any API error but status 400. */
export async function uploadImages(label, files, onProgress) {
  const errors = [];
  const validFiles = files.filter((file) => {
    if (!isImageFile(file)) errors.push(`${file.name} is not an image`);
    else if (file.size > MAX_FILE_BYTES) errors.push(`${file.name} is larger than 64 MiB`);
    else return true;
  });
  let addedCount = 0;
  const sendBatch = async (batch) => {
    onProgress(`Uploading images: ${addedCount} of ${validFiles.length} done…`);
    try {
      await addImages(label, batch);
      addedCount += batch.length;
    } catch (error) {
      if (error.status !== 400) throw error;
      if (batch.length === 1) errors.push(error.message);
      else for (const file of batch) await sendBatch([file]); // One invalid image fails its whole batch.
    }
  };
  for (const batch of splitIntoBatches(validFiles)) await sendBatch(batch);
  requestRefresh();

  const errorSummary = summarizeErrors(errors);
  if (!addedCount) throw new Error(`No images were added: ${errorSummary}.`);
  const message = `Added ${formatCount(addedCount, "image")} to “${formatLabel(label)}”.`;
  if (errorSummary) showErrorNotification(`${message} Skipped: ${errorSummary}.`);
  else showNotification(message);
}

/** Upload without a dialog: progress and errors are shown as notifications. */
export function uploadWithNotifications(label, files) {
  uploadImages(label, files, showNotification).catch((error) => showErrorNotification(error.message));
}

function summarizeErrors(errors) {
  const uniqueErrors = [...new Set(errors)];
  const omittedCount = uniqueErrors.length - MAX_LISTED_ERRORS;
  return uniqueErrors.slice(0, MAX_LISTED_ERRORS).join("; ") + (omittedCount > 0 ? `; and ${omittedCount} more` : "");
}

function* splitIntoBatches(files) {
  let [batch, byteCount] = [[], 0];
  for (const file of files) {
    if (batch.length === MAX_BATCH_FILES || (batch.length && byteCount + file.size > MAX_BATCH_BYTES)) {
      yield batch;
      [batch, byteCount] = [[], 0];
    }
    batch.push(file);
    byteCount += file.size;
  }
  if (batch.length) yield batch;
}
