// Client-side pagination of long lists.

import { createButton, createElement, createListRenderer, setText, setVisible } from "./dom.js";
import { formatNumber } from "./format.js";

const PAGE_SIZE = 48;

/** Takes the parameters of `createListRenderer`, and adds a "Show more" button below `container`. */
export function createPaginatedList(container, getKey, createComponent) {
  const renderItems = createListRenderer(container, getKey, createComponent);
  let items = [];
  let limit = PAGE_SIZE;
  const render = (newItems) => {
    items = newItems;
    renderItems(items.slice(0, limit));
    setText(showMoreButton, `Show more (${formatNumber(items.length - limit)} remaining)`);
    setVisible(showMoreButton, items.length > limit);
  };
  const showMoreButton = createButton("", () => {
    limit += PAGE_SIZE;
    render(items);
    container.children[limit - PAGE_SIZE].querySelector("a, button")?.focus();
  });
  render(items);
  return { element: createElement("div.stack", container, showMoreButton), render };
}
