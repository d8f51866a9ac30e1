// The page of one class and its images.

import { getClassPath, getImageUrl, sendRequest } from "./api.js";
import {
  createButton,
  createElement,
  createEmptyState,
  createField,
  createPageHeader,
  createThumbnail,
  setText,
  setVisible,
} from "./dom.js";
import { RESERVED_LABELS, formatCount, formatLabel, getClassHref } from "./format.js";
import { createSubmitButton, openDialog } from "./forms.js";
import { showNotification, withErrorNotification } from "./notifications.js";
import { createPaginatedList } from "./pagination.js";
import { moveToTrash } from "./trash.js";
import { createDropZone, registerDropTarget, uploadWithNotifications } from "./upload.js";
import { createWarningList } from "./warnings.js";

export function createClassPage(label) {
  const removeClass = withErrorNotification(async () => {
    await moveToTrash(label);
    location.replace("#/gallery");
  });
  const actions = createElement(
    "div.row",
    !RESERVED_LABELS.has(label) && createButton("Rename", () => openRenameDialog(label)),
    createButton("Remove class", removeClass, { variant: "danger" }),
  );
  const createImageTile = (path) => {
    const removeImage = withErrorNotification(() => moveToTrash(label, path));
    const removeButton = createButton("×", removeImage, { ariaLabel: `Remove ${path}` });
    const thumbnail = createThumbnail(getImageUrl(path), path);
    return { element: createElement("li.removable-image", { title: path }, thumbnail, removeButton) };
  };
  const imageList = createPaginatedList(createElement("ul.tiles"), (path) => path, createImageTile);
  const imageCountText = createElement("span");
  const warningList = createWarningList(label);
  const emptyState = createEmptyState("No images", "The gallery has no class with this name. Add images to create it.");
  const uploadFiles = (files) => uploadWithNotifications(label, files);

  const update = (status, classes) => {
    const imagePaths = classes.find((galleryClass) => galleryClass.label === label)?.photos ?? [];
    imageList.render(imagePaths);
    setText(imageCountText, formatCount(imagePaths.length, "image"));
    setVisible(emptyState, !imagePaths.length);
    setVisible(actions, imagePaths.length);
    warningList.update(status);
  };
  const subtitle = [createElement("a", { href: "#/gallery" }, "Gallery"), " · ", imageCountText];
  const element = createElement(
    "div.page",
    createPageHeader(formatLabel(label), subtitle, actions),
    createDropZone("Drop more images here.", uploadFiles),
    warningList.element,
    emptyState,
    imageList.element,
  );
  registerDropTarget(element, uploadFiles);
  return { title: formatLabel(label), section: "gallery", element, update };
}

function openRenameDialog(label) {
  const input = createElement("input", { value: label, required: true, autofocus: true, autocomplete: "off" });
  const renameClass = async () => {
    const newLabel = input.value.trim().normalize();
    if (newLabel === label) return;
    await sendRequest("PATCH", getClassPath(label), { json: { label: newLabel } });
    showNotification(`Renamed “${label}” to “${newLabel}”.`);
    location.replace(getClassHref(newLabel));
  };
  openDialog({
    title: "Rename class",
    content: createField("New name", input),
    submitButton: createSubmitButton("Rename"),
    onSubmit: renameClass,
  });
  input.select();
}
