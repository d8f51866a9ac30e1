// Forms with inline error messages, on a page or in a modal dialog.

import { createButton, createElement } from "./dom.js";
import { withErrorNotification } from "./notifications.js";

export const createSubmitButton = (text) => createElement("button.primary", text);

/** `onSubmit` returns a promise. If it rejects, the error message is shown in the form. */
export function createForm(content, buttons, onSubmit) {
  const errorText = createElement("p.form-error", { role: "alert" });
  const element = createElement("form.stack", content, errorText, createElement("div.row.end", buttons));
  const setError = (message) => (errorText.textContent = message);
  const submitForm = withErrorNotification(async () => {
    setError("");
    element.setAttribute("aria-busy", "true");
    await onSubmit().finally(() => element.removeAttribute("aria-busy"));
  }, setError);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    submitForm();
  });
  return { element, setError };
}

/** The dialog closes when `onSubmit` resolves, and the browser then restores the previous focus. */
export function openDialog({ title, content, submitButton, onSubmit, isWide = false }) {
  const closeDialog = () => dialog.close();
  const buttons = [createButton("Cancel", closeDialog), submitButton];
  const { element, setError } = createForm(content, buttons, () => onSubmit().then(closeDialog));
  const selector = isWide ? "dialog.wide" : "dialog";
  const dialog = createElement(selector, { "aria-label": title }, createElement("h2", title), element);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return { dialog, setError };
}
