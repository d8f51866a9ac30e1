// Display formatting for labels, numbers, times and predictions, and links to pages.

export const EMPTY_LABEL = "_empty";
export const REJECT_LABEL = "_unknown";
export const RESERVED_LABELS = new Map([
  [EMPTY_LABEL, "Empty scene"],
  [REJECT_LABEL, "Rejected objects"],
]);

const VIOLATION_LABELS = { "other label": "not expected", "too small": "too small", "too large": "too large" };
const TIME_FORMAT = new Intl.DateTimeFormat([], { timeStyle: "medium" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
const NUMBER_FORMAT = new Intl.NumberFormat([], { maximumFractionDigits: 1 });

export const formatLabel = (label) => RESERVED_LABELS.get(label) ?? label;
export const formatNumber = (value) => NUMBER_FORMAT.format(value);
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;
export const formatPercent = (fraction) => `${Math.round(100 * Math.max(0, Math.min(1, fraction)))}%`;
export const getClassHref = (label) => `#/class/${encodeURIComponent(label)}`;
export const getCameraHref = (name) => `#/camera/${encodeURIComponent(name)}`;

/** Add the initial capital and final period that the daemon's error messages omit. */
export const formatError = (message) => message.replace(/^./, (initial) => initial.toUpperCase()).replace(/\.?$/, ".");

/** The date is omitted if it is today. */
export function formatTime(unixTime) {
  const date = new Date(unixTime * 1000);
  return (date.toDateString() === new Date().toDateString() ? TIME_FORMAT : DATE_TIME_FORMAT).format(date);
}

/** Return the display `text` of an object or event, and the `kind` that selects its style. */
export function describePrediction({ label, unexpected, because: violation, ambiguous, candidates }) {
  if (label === null) return { kind: "unknown", text: "Unknown" };
  if (unexpected) return { kind: "unexpected", text: `${label}, ${VIOLATION_LABELS[violation]}` };
  if (!ambiguous) return { kind: "known", text: label };
  const runnerUp = candidates.find((candidate) => candidate.label !== label);
  return { kind: "ambiguous", text: runnerUp ? `${label} or ${runnerUp.label}` : label };
}
