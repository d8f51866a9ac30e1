// The list of warnings from the daemon's gallery audit.

import { getImageUrl, sendRequest } from "./api.js";
import { createElement, createListRenderer, createThumbnail, setText, setVisible } from "./dom.js";
import { formatCount, formatLabel, getClassHref } from "./format.js";

const MAX_LISTED_WARNINGS = 100;
const MAX_CLASS_LINKS = 3;
const MAX_AUTO_EXPAND_WARNINGS = 3;
const CACHE_TTL_MS = 30_000; // A directory that fails to load adds a warning without changing the gallery version.

let pendingRequest = null;

/** With `label`, only the warnings about that class are listed. */
export function createWarningList(label) {
  const list = createElement("ul.list");
  const summary = createElement("summary");
  const element = createElement("details.card.warnings", { hidden: true }, summary, list);
  const renderRows = createListRenderer(list, ({ text }) => text, (warning) => createWarningRow(warning, label));
  let lastCacheKey = null;
  let lastFetchTime = 0;

  const renderWarnings = (allWarnings) => {
    const warnings = allWarnings.filter(({ labels }) => !label || labels.includes(label));
    if (element.hidden) element.open = warnings.length <= MAX_AUTO_EXPAND_WARNINGS;
    const suffix = warnings.length > MAX_LISTED_WARNINGS ? ` (showing the first ${MAX_LISTED_WARNINGS})` : "";
    renderRows(warnings.slice(0, MAX_LISTED_WARNINGS));
    setText(summary, formatCount(warnings.length, "warning") + suffix);
    setVisible(element, warnings.length);
  };
  // The audit of a large gallery is slow, so the request is not awaited and does not block polling.
  const update = ({ gallery_version: galleryVersion, miss_cost: missCost }) => {
    const cacheKey = `${galleryVersion} ${missCost}`;
    if (pendingRequest || (cacheKey === lastCacheKey && performance.now() - lastFetchTime < CACHE_TTL_MS)) return;
    lastCacheKey = cacheKey;
    lastFetchTime = performance.now();
    pendingRequest = sendRequest("GET", "warnings")
      .catch((error) => [{ labels: label ? [label] : [], text: `The gallery audit failed: ${error.message}` }])
      .then(renderWarnings)
      .finally(() => (pendingRequest = null));
  };
  return { element, update };
}

function createWarningRow({ text, labels, photo: imagePath }, currentLabel) {
  const links = labels
    .filter((label) => label !== currentLabel)
    .slice(0, MAX_CLASS_LINKS)
    .map((label) => createElement("a", { href: getClassHref(label) }, `Open ${formatLabel(label)}`));
  const details = createElement("div.grow", createElement("p", text), createElement("small.row", links));
  return { element: createElement("li.row", imagePath && createThumbnail(getImageUrl(imagePath)), details) };
}
