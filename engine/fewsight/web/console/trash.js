// Move classes and images to the trash, and restore them.

import { getClassPath, pollResource, sendRequest } from "./api.js";
import { createButton, createElement, createListRenderer, setText, setVisible } from "./dom.js";
import { formatLabel, formatTime } from "./format.js";
import { showNotification, withErrorNotification } from "./notifications.js";

/** Without `imagePath`, the whole class is removed. */
export async function moveToTrash(label, imagePath) {
  const query = imagePath ? `?${new URLSearchParams({ photo: imagePath })}` : "";
  const entry = await sendRequest("DELETE", getClassPath(label) + query);
  showNotification(`Removed “${formatLabel(entry.path)}”.`, { onUndo: createRestoreHandler(entry) });
}

export function createTrashList() {
  const list = createElement("ul.list");
  const summary = createElement("summary");
  const element = createElement("details.card", { hidden: true }, summary, list);
  const renderEntries = createListRenderer(list, ({ id }) => id, createTrashRow);
  const reload = async () => {
    const entries = await pollResource("removals");
    renderEntries(entries);
    setText(summary, `Trash (${entries.length})`);
    setVisible(element, entries.length);
  };
  return { element, reload };
}

function createTrashRow(entry) {
  const title = formatLabel(entry.path);
  const subtitle = `${entry.path.includes("/") ? "Image" : "Class"} · ${formatTime(entry.time)}`;
  const details = createElement("div.grow", createElement("p", title), createElement("small.muted", subtitle));
  const restoreButton = createButton("Restore", createRestoreHandler(entry), { ariaLabel: `Restore ${title}` });
  return { element: createElement("li.row", details, restoreButton) };
}

function createRestoreHandler({ id, path }) {
  return withErrorNotification(async () => {
    await sendRequest("POST", `removals/${encodeURIComponent(id)}/undo`);
    showNotification(`Restored “${formatLabel(path)}”.`);
  });
}
