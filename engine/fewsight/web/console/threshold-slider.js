// The miss cost slider, which trades the false unknown rate against the missed unknown rate.

import { sendRequest } from "./api.js";
import { createElement, setAttribute, setText, setVisible } from "./dom.js";
import { formatCount, formatPercent } from "./format.js";
import { withErrorNotification } from "./notifications.js";

const MISS_COSTS = [0.05, 0.1, 0.2, 1 / 3, 0.5, 1, 2, 3, 5, 10, 20];

export function createThresholdSlider() {
  const maxIndex = MISS_COSTS.length - 1;
  const slider = createElement("input", { type: "range", min: 0, max: maxIndex, "aria-label": "Miss cost" });
  const descriptionText = createElement("p");
  const thresholdText = createElement("small.muted");
  const overridesText = createElement("small.muted", { hidden: true });
  let pendingCost = null; // Set until the daemon has saved it, so that a status update does not reset the slider.

  const renderCost = (missCost) => {
    const threshold = formatPercent(1 / (1 + missCost));
    setText(descriptionText, describeMissCost(missCost));
    setText(thresholdText, `Unknown above a score of ${threshold}. Miss cost ${Number(missCost.toPrecision(2))}.`);
    setAttribute(slider, "aria-valuetext", describeMissCost(missCost));
  };
  const saveCost = withErrorNotification(async () => {
    try {
      let sentCost;
      // The slider can move again while a request is in flight.
      while (sentCost !== pendingCost) {
        sentCost = pendingCost;
        await sendRequest("PUT", "dial", { json: { miss_cost: sentCost } });
      }
    } finally {
      pendingCost = null;
    }
  });
  const handleInput = () => {
    pendingCost = MISS_COSTS[slider.value];
    renderCost(pendingCost);
  };
  slider.addEventListener("input", handleInput);
  slider.addEventListener("change", () => {
    handleInput();
    saveCost();
  });

  const update = ({ miss_cost: missCost, cameras }) => {
    const overrides = cameras.flatMap(({ camera, miss_cost: cost }) => (cost ? [`${camera} (${cost})`] : []));
    setText(overridesText, `Cameras with their own miss cost: ${overrides.join(", ")}.`);
    setVisible(overridesText, overrides.length);
    if (pendingCost !== null) return;
    const logDistances = MISS_COSTS.map((cost) => Math.abs(Math.log(cost / missCost)));
    slider.value = logDistances.indexOf(Math.min(...logDistances));
    renderCost(missCost);
  };
  const sliderLabels = createElement(
    "div.slider-labels",
    createElement("small", "Fewer false unknowns"),
    createElement("small", "Fewer missed unknowns"),
  );
  const element = createElement(
    "section.card.padded.stack",
    createElement("h2", "Miss cost"),
    createElement("div", slider, sliderLabels),
    createElement("div", descriptionText, thresholdText),
    overridesText,
  );
  return { element, update };
}

function describeMissCost(missCost) {
  if (missCost >= 1) return `A missed unknown costs as much as ${formatCount(missCost, "false unknown")}.`;
  return `A false unknown costs as much as ${formatCount(1 / missCost, "missed unknown")}.`;
}
