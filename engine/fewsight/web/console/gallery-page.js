// The gallery page: all classes, with search, upload, warnings and the trash.

import { getImageUrl } from "./api.js";
import { createClassPicker, matchesQuery } from "./classes.js";
import { createElement, createEmptyState, createPageHeader, createThumbnail, setText, setVisible } from "./dom.js";
import { RESERVED_LABELS, formatCount, formatLabel, getClassHref } from "./format.js";
import { createSubmitButton, openDialog } from "./forms.js";
import { createPaginatedList } from "./pagination.js";
import { createTrashList } from "./trash.js";
import { createDropZone, registerDropTarget, uploadImages, uploadWithNotifications } from "./upload.js";
import { createWarningList } from "./warnings.js";

const MAX_UPLOAD_PREVIEWS = 4;
const SEARCH_LABEL = "Search classes";

export function createGalleryPage() {
  const warningList = createWarningList();
  const trashList = createTrashList();
  const getTileKey = ({ label, photos: imagePaths }) => `${label}/${imagePaths[0]}`;
  const classList = createPaginatedList(createElement("ul.tiles"), getTileKey, createClassTile);
  const emptyState = createEmptyState(
    "No classes yet",
    "Add a few images of each object, or click an object in the live preview.",
  );
  const noMatchState = createEmptyState("No matching class", "No class name contains the search text.");
  let classes = null;

  const renderFiltered = () => {
    const matches = (classes ?? []).filter(({ label }) => matchesQuery(formatLabel(label), searchInput.value));
    classList.render(matches.sort((a, b) => RESERVED_LABELS.has(a.label) - RESERVED_LABELS.has(b.label)));
    setVisible(emptyState, classes?.length === 0);
    setVisible(noMatchState, classes?.length && !matches.length);
  };
  const searchInput = createElement("input", {
    type: "search",
    placeholder: SEARCH_LABEL,
    "aria-label": SEARCH_LABEL,
    oninput: renderFiltered,
  });
  const update = async (status, currentClasses) => {
    if (currentClasses !== classes) {
      classes = currentClasses;
      renderFiltered();
      await trashList.reload();
    }
    warningList.update(status);
  };
  const element = createElement(
    "div.page",
    createPageHeader("Gallery", "The enrolled classes. Changes take effect immediately.", searchInput),
    createDropZone("Drop images here to create a class, or on a class to add to it.", openUploadDialog),
    warningList.element,
    emptyState,
    noMatchState,
    classList.element,
    trashList.element,
  );
  registerDropTarget(element, openUploadDialog);
  return { title: "Gallery", section: "gallery", element, update };
}

function createClassTile({ label, photos: imagePaths }) {
  const imageCountText = createElement("small.muted");
  const labelText = createElement(RESERVED_LABELS.has(label) ? "em" : "strong", formatLabel(label));
  const link = createElement(
    "a.card.tile",
    { href: getClassHref(label) },
    createThumbnail(getImageUrl(imagePaths[0])),
    createElement("div", labelText, imageCountText),
  );
  registerDropTarget(link, (files) => uploadWithNotifications(label, files));
  const update = (galleryClass) => setText(imageCountText, formatCount(galleryClass.photos.length, "image"));
  return { element: createElement("li", link), update };
}

function openUploadDialog(files) {
  const classPicker = createClassPicker();
  const progressText = createElement("p.muted.progress", { role: "status" });
  const setProgress = (text) => setText(progressText, text);
  const previewUrls = files.slice(0, MAX_UPLOAD_PREVIEWS).map((file) => URL.createObjectURL(file));
  const previews = previewUrls.map((url) => createElement("li", createThumbnail(url)));
  const { dialog } = openDialog({
    title: `Add ${formatCount(files.length, "image")}`,
    content: [createElement("ul.image-previews", previews), classPicker.element, progressText],
    submitButton: createSubmitButton("Add to the gallery"),
    onSubmit: async () => uploadImages(classPicker.getLabel(), files, setProgress).finally(() => setProgress("")),
  });
  dialog.addEventListener("close", () => previewUrls.forEach((url) => URL.revokeObjectURL(url)));
}
