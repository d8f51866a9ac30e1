// Setup steps, shown while the daemon has no camera or no class.

import { createButton, createElement, setAttribute, setText, setVisible } from "./dom.js";
import { showNotification } from "./notifications.js";

const DEFAULT_ENDPOINT = "sub+bind:tcp://127.0.0.1:5555";

export function createOnboarding() {
  const commandText = createElement("code");
  const copyCommand = async () => {
    getSelection().selectAllChildren(commandText);
    try {
      await navigator.clipboard.writeText(commandText.textContent);
      showNotification("Copied the command.");
    } catch {
      // The Clipboard API needs a secure context: HTTPS or localhost.
      showNotification("The command is selected; copy it manually.");
    }
  };
  const title = createElement("h2");
  const instructionsText = createElement("p.muted");
  const commandBlock = createElement("div.command", commandText, createButton("Copy", copyCommand));
  const instructions = createElement("div.stack", instructionsText, commandBlock);
  const connectStep = createStep("Connect a camera", instructions);
  const enrollStep = createStep(
    "Enroll an object",
    createElement(
      "p.muted",
      "Put the object in front of the camera and click it in the live preview. If you already have images, ",
      createElement("a", { href: "#/gallery" }, "add them to the gallery"),
      ". For a conveyor or a tray, first select the Objects detector in the camera's settings, " +
        "or start the daemon with ",
      createElement("code", "--find objects"),
      ".",
    ),
  );
  const recognizeStep = createStep(
    "Check the predictions",
    createElement(
      "p.muted",
      "Enrolled objects are recognized immediately. Any other object is flagged as unknown and listed under Unknowns.",
    ),
  );
  const stepList = createElement("ol", connectStep, enrollStep, recognizeStep);
  const element = createElement("section.card.padded.onboarding", { hidden: true }, title, stepList);

  const update = ({ cameras, classes: classCount, sources: endpoints }) => {
    const hasCamera = cameras.some(({ received }) => received);
    setVisible(element, !hasCamera || !classCount);
    setText(title, classCount ? "Waiting for a camera" : "Enroll your first object");
    setAttribute(connectStep, "data-completed", hasCamera);
    setAttribute(connectStep, "aria-current", !hasCamera && "step");
    setAttribute(enrollStep, "aria-current", hasCamera && "step");
    setVisible(instructions, !hasCamera);
    for (const step of [enrollStep, recognizeStep]) setVisible(step, !classCount);
    const endpoint = selectPublishEndpoint(endpoints);
    setVisible(commandBlock, endpoint);
    if (endpoint) {
      setText(instructionsText, formatInstructions(endpoint));
      setText(commandText, formatPublishCommand(endpoint));
    } else {
      setText(instructionsText, `This daemon accepts only imagezmq cameras, at ${endpoints.join(", ")}.`);
    }
  };
  return { element, update };
}

function createStep(title, content) {
  return createElement("li", createElement("div", createElement("h3", title), content));
}

/** Return undefined if every endpoint is imagezmq, which `fewsight publish` cannot send to. */
function selectPublishEndpoint(endpoints) {
  if (endpoints.includes(DEFAULT_ENDPOINT)) return DEFAULT_ENDPOINT;
  return endpoints.find((endpoint) => !endpoint.startsWith("imagezmq"));
}

function formatPublishCommand(endpoint) {
  // A sender cannot connect to a wildcard bind address; the host that served this page is reachable.
  const address = endpoint.replace(/(?<=bind:tcp:\/\/)(0\.0\.0\.0|\*|\[::\])/, location.hostname);
  const quotedAddress = /^[\w+:/.-]+$/.test(address) ? address : `'${address.replaceAll("'", "'\\''")}'`;
  return `fewsight publish 0 --camera webcam${endpoint === DEFAULT_ENDPOINT ? "" : ` --to ${quotedAddress}`}`;
}

function formatInstructions(endpoint) {
  const isLocal = /:\/\/(127\.|localhost|\[::1\])|ipc:/.test(endpoint);
  const host = isLocal ? "the daemon's host" : "the camera's host, with --key FILE if the daemon uses keys";
  return `Run this in a terminal on ${host}. 0 is the first webcam; an RTSP URL, a video or a directory also works.`;
}
