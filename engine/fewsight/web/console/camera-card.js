// One camera on the live page: its preview, health and statistics.

import { createButton, createElement, setAttribute, setText, setVisible } from "./dom.js";
import { openEnrollment } from "./enrollment.js";
import { formatCount, formatNumber, getCameraHref } from "./format.js";
import { createViewer } from "./viewer.js";

const STATUS_WARNINGS = {
  silent: "No valid frames are arriving.",
  frozen: "The image has stopped changing.",
  dark: "The image is black. Check the lens and the lighting.",
};
const DUPLICATE_NAME_WARNING = "Two senders use this name. Give each camera a unique name.";

export function createCameraCard({ camera: name }) {
  const updateCaptureButton = () =>
    setAttribute(captureButton, "disabled", !viewer.preview || viewer.element.dataset.status === "silent");
  const viewer = createViewer(name, { onSelect: openEnrollment, onPreview: updateCaptureButton });
  const enrollFromPreview = () => {
    const { objects } = viewer.preview;
    openEnrollment(viewer.preview, objects.length === 1 ? objects[0] : null);
  };
  const captureButton = createButton("Capture image", enrollFromPreview, { ariaLabel: `Capture image from ${name}` });
  const settingsLink = createElement(
    "a.button",
    { href: getCameraHref(name), "aria-label": `Settings of ${name}` },
    "Settings",
  );
  const statusBadge = createElement("span.status-badge");
  const warningText = createElement("p.camera-warning");
  const stationText = createElement("small.muted");
  const [rateText, latencyText, droppedText] = [createElement("dd"), createElement("dd"), createElement("dd")];
  const element = createElement(
    "article.card.camera",
    { "aria-label": name },
    createElement("header.row", createElement("h2.grow", name, " ", stationText), statusBadge),
    createElement("div.viewer-container", viewer.element),
    warningText,
    createElement(
      "dl.stats",
      createStatistic("Frame rate", rateText),
      createStatistic("Latency", latencyText),
      createStatistic("Dropped", droppedText),
    ),
    createElement("footer.row", captureButton, settingsLink),
  );

  const update = (camera) => {
    const isSilent = camera.status === "silent";
    const warnings = [
      STATUS_WARNINGS[camera.status],
      camera.duplicate && DUPLICATE_NAME_WARNING,
      camera.bad && `${formatCount(camera.bad, "invalid frame")} received.`,
    ].filter(Boolean);
    setAttribute(viewer.element, "data-status", camera.status);
    updateCaptureButton();
    setAttribute(statusBadge, "data-healthy", camera.status === "online" && !camera.duplicate);
    setText(statusBadge, camera.duplicate && camera.status === "online" ? "duplicate name" : camera.status);
    setText(stationText, camera.station ? `at ${camera.station}` : "");
    setText(warningText, warnings.join(" "));
    setVisible(warningText, warnings.length);
    setText(rateText, isSilent ? "–" : `${formatNumber(camera.rate)} fps`);
    setText(latencyText, isSilent ? "–" : `${formatNumber(Math.round(camera.lag_ms))} ms`);
    setText(droppedText, formatNumber(camera.dropped));
  };
  return { element, update };
}

function createStatistic(title, valueElement) {
  return createElement("div", createElement("dt", title), valueElement);
}
