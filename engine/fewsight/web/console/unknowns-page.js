// The unknowns page: groups of similar unknown objects, to be enrolled, rejected or dismissed.

import { pollResource, sendRequest } from "./api.js";
import { createClassPicker } from "./classes.js";
import {
  createButton,
  createElement,
  createEmptyState,
  createListRenderer,
  createPageHeader,
  createThumbnail,
  setText,
  setVisible,
} from "./dom.js";
import { REJECT_LABEL, formatCount, formatLabel, formatTime } from "./format.js";
import { createSubmitButton, openDialog } from "./forms.js";
import { showNotification, withErrorNotification } from "./notifications.js";
import { createPaginatedList } from "./pagination.js";

const MAX_CROPS_PER_CARD = 3;

export function createUnknownsPage() {
  const groupList = createPaginatedList(createElement("ul.unknown-groups"), ({ id }) => id, createGroupCard);
  const emptyState = createEmptyState(
    "No unknown objects",
    "An unknown object is listed after it leaves a camera's field of view.",
  );
  const indexById = new Map(); // Keeps the order stable, so that a card does not move just before a click.
  const update = async () => {
    const groups = await pollResource("unknowns");
    for (const { id } of groups) if (!indexById.has(id)) indexById.set(id, indexById.size);
    groupList.render(groups.sort((a, b) => indexById.get(a.id) - indexById.get(b.id)));
    setVisible(emptyState, !groups.length);
  };
  const header = createPageHeader(
    "Unknowns",
    "Unknown objects, grouped by appearance. An enrolled group is recognized immediately.",
  );
  const element = createElement("div.page", header, emptyState, groupList.element);
  return { title: "Unknowns", section: "unknowns", element, update };
}

function createGroupCard(group) {
  const cropList = createElement("div.crops");
  const title = createElement("h2");
  const lastSeenText = createElement("small.muted");
  const createCrop = (url) => ({ element: createThumbnail(url, "Unknown object") });
  const renderCrops = createListRenderer(cropList, (url) => url, createCrop);
  const dismissGroup = async () => {
    await sendRequest("DELETE", `unknowns/${group.id}`);
    showNotification("Dismissed. The object is listed again if it reappears.");
  };
  const nearestClassButton = createButton("", withErrorNotification(() => enrollGroup(group, group.nearest)));
  const actions = createElement(
    "div.row",
    createButton("Enroll", () => openEnrollDialog(group), { variant: "primary" }),
    createButton("Reject", withErrorNotification(() => enrollGroup(group, REJECT_LABEL))),
    createButton("Dismiss", withErrorNotification(dismissGroup)),
  );
  const update = (currentGroup) => {
    group = currentGroup;
    renderCrops(getCropUrls(group).slice(0, MAX_CROPS_PER_CARD));
    setText(title, `Seen ${group.sightings === 1 ? "once" : formatCount(group.sightings, "time")}`);
    setText(lastSeenText, `Last seen by ${group.camera}, ${formatTime(group.last_seen)}`);
    setText(nearestClassButton, `Add to the nearest class, “${group.nearest}”`);
    setVisible(nearestClassButton, group.nearest);
  };
  const element = createElement(
    "li.card.padded.stack.unknown-group",
    cropList,
    createElement("div", title, lastSeenText),
    actions,
    nearestClassButton,
  );
  return { element, update };
}

/** The daemon ignores `count`; it busts the cache when the group gains a crop. */
function getCropUrls({ id, crops: cropCount }) {
  return Array.from({ length: cropCount }, (_, index) => `api/unknowns/${id}/crops/${index}?count=${cropCount}`);
}

async function enrollGroup({ id }, label) {
  const { photos: imagePaths } = await sendRequest("POST", `unknowns/${id}/name`, { json: { label } });
  showNotification(`Added ${formatCount(imagePaths.length, "image")} to “${formatLabel(label)}”.`);
}

function openEnrollDialog(group) {
  const classPicker = createClassPicker();
  const previews = getCropUrls(group).map((url) => createElement("li", createThumbnail(url)));
  openDialog({
    title: "Enroll unknown object",
    content: [createElement("ul.image-previews", previews), classPicker.element],
    submitButton: createSubmitButton("Add to the gallery"),
    onSubmit: async () => enrollGroup(group, classPicker.getLabel()),
  });
}
