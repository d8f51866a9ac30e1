// Toast notifications that report the result of a user action.

import { createButton, createElement } from "./dom.js";
import { requestRefresh } from "./polling.js";

const DISMISS_TIMEOUT_MS = 10_000;
const container = document.querySelector("#notifications");

/** Replace the current notification. An error has no timeout: it stays until it is replaced or closed. */
export function showNotification(text, { onUndo, isError = false } = {}) {
  const closeNotification = () => {
    if (notification.contains(document.activeElement)) document.querySelector("h1")?.focus({ preventScroll: true });
    notification.remove();
  };
  const handleUndo = () => {
    closeNotification();
    onUndo();
  };
  const notification = createElement(
    isError ? "div.notification.error" : "div.notification",
    createElement("span", text),
    onUndo && createButton("Undo", handleUndo),
    createButton("×", closeNotification, { ariaLabel: "Close notification" }),
  );
  const handleTimeout = () => {
    if (notification.matches(":hover, :focus-within")) setTimeout(handleTimeout, DISMISS_TIMEOUT_MS);
    else notification.remove();
  };
  container.replaceChildren(notification);
  if (!isError) setTimeout(handleTimeout, DISMISS_TIMEOUT_MS);
}

export const showErrorNotification = (message) => showNotification(message, { isError: true });

/** Wrap an async `handler`: ignore calls while it runs, pass its error message to `onError`, then refresh the page. */
export function withErrorNotification(handler, onError = showErrorNotification) {
  let isRunning = false;
  return async (...args) => {
    if (isRunning) return;
    isRunning = true;
    try {
      await handler(...args);
    } catch (error) {
      onError(error.message);
    }
    isRunning = false;
    requestRefresh();
  };
}
