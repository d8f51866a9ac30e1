// The settings page of one camera, with its live preview.

import { sendRequest } from "./api.js";
import {
  createElement,
  createEmptyState,
  createPageHeader,
  createRadioGroup,
  setAttribute,
  setVisible,
} from "./dom.js";
import { createForm, createSubmitButton } from "./forms.js";
import { showNotification } from "./notifications.js";
import { createRegionEditor } from "./region-editor.js";
import { createExpectedClassesEditor, createSizeLimitsEditor } from "./rules.js";
import { createViewer } from "./viewer.js";

const BUILTIN_DETECTORS = [
  ["frame", "Full frame", "One object at a time fills the frame."],
  ["objects", "Objects", "Recommended for conveyors, trays and counters. Finds each object, moving or not."],
  ["motion", "Motion", "For the smallest CPUs. Objects move past a fixed camera, and do not touch."],
  ["regions", "Regions", "Fixed areas, such as the slots of a shelf."],
];

export function createCameraPage(name) {
  const notFound = createEmptyState(
    "Camera not found",
    "No camera with this name has sent frames since the daemon started.",
  );
  const header = createPageHeader(name, "Camera settings. They persist across restarts.");
  const element = createElement("div.page", header, notFound);
  let settingsForm = null;
  const update = ({ cameras }) => {
    const camera = cameras.find((candidate) => candidate.camera === name);
    setVisible(notFound, !camera && !settingsForm);
    if (camera && !settingsForm) {
      settingsForm = createSettingsForm(camera);
      element.append(settingsForm.element);
    }
    if (settingsForm) setAttribute(settingsForm.viewerElement, "data-status", camera?.status ?? "silent");
  };
  return { title: name, section: "live", element, update };
}

function createSettingsForm(camera) {
  const regionEditor = createRegionEditor(camera.regions);
  const expectedClassesEditor = createExpectedClassesEditor(camera.expect);
  const sizeLimitsEditor = createSizeLimitsEditor(camera.size_limits);
  const onPreview = (preview) => {
    regionEditor.setFrameSize(preview);
    sizeLimitsEditor.showObjectSizes(preview);
  };
  const viewerElement = createViewer(camera.camera, { onPreview }).element;
  viewerElement.append(regionEditor.overlay);

  let selectedDetector;
  const selectDetector = (detector) => {
    selectedDetector = detector;
    const usesRegions = detector === "regions";
    regionEditor.element.disabled = !usesRegions; // Hidden invalid inputs would otherwise block form submission.
    setVisible(regionEditor.element, usesRegions);
    setVisible(regionEditor.overlay, usesRegions);
  };
  selectDetector(camera.find);
  const isBuiltin = BUILTIN_DETECTORS.some(([detector]) => detector === camera.find);
  const detectorOptions = isBuiltin
    ? BUILTIN_DETECTORS
    : [[camera.find, "Trained detector", camera.find], ...BUILTIN_DETECTORS];

  const getValues = () => ({
    ...(selectedDetector === "regions" ? { regions: regionEditor.getValue() } : { find: selectedDetector }),
    expect: expectedClassesEditor.getValue(),
    size_limits: sizeLimitsEditor.getValue(),
  });
  const initialValues = getValues();
  const saveSettings = async () => {
    // Only edited keys are sent, so that another client's concurrent change to the other keys is not overwritten.
    const isEdited = ([key, value]) => JSON.stringify(value) !== JSON.stringify(initialValues[key]);
    const changes = Object.fromEntries(Object.entries(getValues()).filter(isEdited));
    await sendRequest("PATCH", `cameras?${new URLSearchParams({ camera: camera.camera })}`, { json: changes });
    showNotification(`Saved the settings of “${camera.camera}”.`);
    location.hash = "#/live";
  };

  const detectorSection = createElement(
    "section.card.padded.stack",
    createElement("h2", "Detector"),
    createRadioGroup("Detector", detectorOptions, selectedDetector, selectDetector),
    regionEditor.element,
  );
  const content = createElement(
    "div.settings",
    createElement("div.card.viewer-container", viewerElement),
    createElement("div.stack", detectorSection, expectedClassesEditor.element, sizeLimitsEditor.element),
  );
  const buttons = [createElement("a.button", { href: "#/live" }, "Cancel"), createSubmitButton("Save")];
  return { element: createForm(content, buttons, saveSettings).element, viewerElement };
}
