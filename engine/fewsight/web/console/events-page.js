// The events page: the latest objects, each with its nearest gallery images.

import { getImageUrl, pollResource } from "./api.js";
import {
  createButton,
  createElement,
  createEmptyState,
  createListRenderer,
  createPageHeader,
  createThumbnail,
  setAttribute,
  setText,
  setVisible,
} from "./dom.js";
import { describePrediction, formatLabel, formatNumber, formatPercent, formatTime, getClassHref } from "./format.js";

export function createEventsPage() {
  const list = createElement("ul.events");
  const renderRows = createListRenderer(list, ({ id }) => id, createEventRow);
  const emptyState = createEmptyState("No events", "An object is listed as soon as a camera detects it.");
  let records = [];
  let isPaused = false;

  const renderFiltered = () => {
    const matches = records.filter(({ event }) => !reviewFilter.checked || describePrediction(event).kind !== "known");
    renderRows(matches);
    setVisible(emptyState, !matches.length);
  };
  const reviewFilter = createElement("input", { type: "checkbox", onchange: renderFiltered });
  const pauseButton = createButton("Pause", () => {
    isPaused = !isPaused;
    setText(pauseButton, isPaused ? "Resume" : "Pause");
  });
  const update = async () => {
    if (isPaused) return;
    records = await pollResource("events");
    renderFiltered();
  };
  const header = createPageHeader(
    "Events",
    "Recent predictions, with the nearest gallery images.",
    createElement("label.row", reviewFilter, "Only those that need review"),
    pauseButton,
  );
  return { title: "Events", section: "events", element: createElement("div.page", header, emptyState, list), update };
}

function createEventRow() {
  const tag = createElement("span.tag");
  const summaryText = createElement("p");
  const scoresText = createElement("small.muted");
  const cropContainer = createElement("div");
  const nearestImageList = createElement("div.nearest-images");
  const createCrop = (url) => ({ element: createThumbnail(url, "Object crop") });
  const renderCrop = createListRenderer(cropContainer, (url) => url, createCrop);
  const renderNearestImages = createListRenderer(nearestImageList, ({ photo }) => photo, createNearestImageTile);
  const update = ({ id, at: timestamp, event, nearest_photos: nearestImages, correction }) => {
    const { kind, text } = describePrediction(event);
    const source = event.region ? `${event.camera}, ${event.region}` : event.camera;
    const confidence = event.unknown ? "" : `Confidence ${formatPercent(event.confidence)} · `;
    setAttribute(tag, "data-kind", kind);
    setText(tag, text);
    const review = correction ? ` · Reviewed as ${formatLabel(correction.label ?? "unknown")}` : "";
    setText(summaryText, `${formatEvent(event)} · ${source} · ${formatTime(timestamp)}${review}`);
    setText(scoresText, `${confidence}Unknown score ${formatPercent(event.unknown_score)}`);
    // The event number busts the cache: a later event of the same object can have a better crop.
    renderCrop([`api/events/${id}/picture?number=${event.number}`]);
    renderNearestImages(nearestImages);
  };
  const prediction = createElement("div.prediction", tag, summaryText, scoresText);
  return { element: createElement("li.card.event", cropContainer, prediction, nearestImageList), update };
}

function formatEvent({ event: eventType, previous: previousLabel, duration, line, direction }) {
  if (eventType === "crossed") return `Crossed ${line}, ${direction}`;
  if (eventType === "changed") return `Changed from ${previousLabel ?? "unknown"}`;
  return eventType === "left" ? `Left after ${formatNumber(duration)} s` : "Appeared";
}

function createNearestImageTile({ label, photo: imagePath }) {
  const similarityText = createElement("small.muted");
  const element = createElement(
    "a",
    { href: getClassHref(label) },
    createThumbnail(getImageUrl(imagePath)),
    createElement("small", label),
    similarityText,
  );
  const update = ({ likeness: similarity }) => setText(similarityText, `${formatPercent(similarity)} similar`);
  return { element, update };
}
