// HTTP client for the daemon's API. Every failure is an ApiError with a message for display.

const POLL_TIMEOUT_MS = 5000;

/** `status` is the HTTP status code, or 0 if there was no response. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return the response body: parsed if it is JSON, otherwise a Blob. */
export async function sendRequest(method, path, { json, ...options } = {}) {
  if (json) Object.assign(options, { body: JSON.stringify(json), headers: { "Content-Type": "application/json" } });
  let response, content;
  try {
    response = await fetch(`api/${path}`, { method, ...options });
    content = await (response.headers.get("Content-Type")?.includes("json") ? response.text() : response.blob());
  } catch {
    throw new ApiError("The daemon is not responding.", 0);
  }
  if (typeof content === "string") content = content && JSON.parse(content);
  if (response.ok) return content;
  throw new ApiError(content.error ?? `The daemon responded with status ${response.status}.`, response.status);
}

/** An uncached GET with a timeout, so that polling detects an unresponsive daemon. */
export function pollResource(path) {
  return sendRequest("GET", path, { cache: "no-store", signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
}

export const getClassPath = (label) => `classes/${encodeURIComponent(label)}`;
export const getImageUrl = (path) => `api/photo?${new URLSearchParams({ path })}`;

/** With `cropBox`, the daemon stores only that part of each image. */
export function addImages(label, files, cropBox) {
  const body = new FormData();
  for (const file of files) body.append("photos", file);
  if (cropBox) body.append("box", cropBox.join(","));
  return sendRequest("POST", `${getClassPath(label)}/photos`, { body });
}
