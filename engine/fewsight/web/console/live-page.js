// The live page: all cameras, the miss cost and the status of each sink.

import { createCameraCard } from "./camera-card.js";
import { createElement, createListRenderer, createPageHeader, setAttribute, setText, setVisible } from "./dom.js";
import { formatNumber } from "./format.js";
import { createOnboarding } from "./onboarding.js";
import { createThresholdSlider } from "./threshold-slider.js";

const LEGEND_LABELS = { known: "Known", unknown: "Unknown", ambiguous: "Ambiguous", unexpected: "Unexpected" };

export function createLivePage() {
  const onboarding = createOnboarding();
  const thresholdSlider = createThresholdSlider();
  const cameraList = createElement("div.cameras");
  const sinkList = createElement("ul.list");
  const storeErrorText = createElement("p.form-error", { role: "alert", hidden: true });
  const providerText = createElement("small.muted");
  const renderCameras = createListRenderer(cameraList, ({ camera }) => camera, createCameraCard);
  const renderSinks = createListRenderer(sinkList, ({ name }) => name, createSinkRow);
  const noSinksText = createElement(
    "p.muted",
    "Results are published over ZeroMQ. Configure MQTT, webhook and file sinks in the config file.",
  );
  const sinksSection = createElement(
    "section.card.padded.stack",
    createElement("h2", "Sinks"),
    sinkList,
    noSinksText,
    providerText,
  );
  const panels = createElement("div.columns", { hidden: true }, thresholdSlider.element, sinksSection);
  const legend = createElement(
    "div.row.legend",
    { hidden: true, "aria-hidden": "true" },
    Object.entries(LEGEND_LABELS).map(([kind, text]) => createElement("span.tag", { "data-kind": kind }, text)),
  );

  const update = (status) => {
    onboarding.update(status);
    renderCameras(status.cameras);
    thresholdSlider.update(status);
    renderSinks(status.sinks);
    setVisible(sinkList, status.sinks.length);
    setVisible(noSinksText, !status.sinks.length);
    setVisible(legend, status.classes && status.cameras.length);
    setVisible(panels, status.classes || status.sinks.length);
    setText(storeErrorText, `Events are not being stored: ${status.event_store.error}`);
    setVisible(storeErrorText, !status.event_store.is_up);
    setText(providerText, `The model runs on ${status.provider}.`);
  };
  const element = createElement(
    "div.page",
    createPageHeader("Live", "Click an object to enroll it.", legend),
    storeErrorText,
    createElement("div.live-layout", onboarding.element, cameraList),
    panels,
  );
  return { title: "Live", section: "live", element, update };
}

function createSinkRow({ name }) {
  const statusBadge = createElement("span.status-badge");
  const countsText = createElement("small.muted");
  const update = ({ is_up: isUp, sent, queued, lost }) => {
    setAttribute(statusBadge, "data-healthy", isUp);
    setText(statusBadge, isUp ? "up" : "down");
    setText(countsText, `${formatNumber(sent)} sent · ${formatNumber(queued)} queued · ${formatNumber(lost)} lost`);
  };
  const details = createElement("div.grow", createElement("p", name), countsText);
  return { element: createElement("li.row", details, statusBadge), update };
}
