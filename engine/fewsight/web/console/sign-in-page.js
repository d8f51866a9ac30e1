// The sign-in page. It exchanges the daemon's token for a session cookie, and does not store the token.

import { sendRequest } from "./api.js";
import { createElement, createField } from "./dom.js";
import { createForm, createSubmitButton } from "./forms.js";

export function createSignInPage(onSignedIn) {
  const tokenInput = createElement("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
  });
  const signIn = async () => {
    const token = tokenInput.value.trim();
    const invalidTokenError = new Error("Invalid token.");
    if (/[^ -~]/.test(token)) throw invalidTokenError; // An HTTP header value must be printable ASCII.
    try {
      await sendRequest("POST", "session", { headers: { Authorization: `Bearer ${token}` } });
    } catch (error) {
      throw error.status === 401 ? invalidTokenError : error;
    }
    onSignedIn();
  };
  const element = createElement(
    "section.card.padded.stack.sign-in",
    createElement("h1", "Sign in"),
    createElement(
      "p.muted",
      "This daemon requires a token: the value of ",
      createElement("code", "FEWSIGHT_TOKEN"),
      " in its environment.",
    ),
    createForm(createField("Token", tokenInput), createSubmitButton("Sign in"), signIn).element,
  );
  return { title: "Sign in", element, update() {} };
}
