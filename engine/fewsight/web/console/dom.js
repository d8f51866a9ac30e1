// DOM construction and minimal updates. Strings are always inserted as text, never parsed as HTML.

/** `createElement("a.button", {href, onclick}, "text", child)`. Attributes are optional; falsy children are skipped. */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  if (classNames.length) element.className = classNames.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else setAttribute(element, name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function createButton(text, onclick, { variant, ariaLabel } = {}) {
  const selector = variant ? `button.${variant}` : "button";
  return createElement(selector, { type: "button", onclick, "aria-label": ariaLabel }, text);
}

export function createField(labelText, control) {
  return createElement("label.field", createElement("span", labelText), control);
}

export function createPageHeader(title, subtitle, ...actions) {
  return createElement(
    "div.page-header",
    createElement("div", createElement("h1", { tabindex: -1 }, title), createElement("p.muted", subtitle)),
    createElement("div.row", actions),
  );
}

export function createEmptyState(title, text) {
  return createElement("div.empty-state", { hidden: true }, createElement("h2", title), createElement("p", text));
}

/** An image that fails to load, such as a deleted one, leaves a blank tile. */
export function createThumbnail(src, alt = "") {
  const image = createElement("img", { loading: "lazy", src, alt, onerror: (event) => event.target.remove() });
  return createElement("span.thumbnail", image);
}

/** Each of `options` is `[value, title, description]`; the description is optional. */
export function createRadioGroup(name, options, selectedValue, onSelect) {
  const createOption = ([value, title, description]) => {
    const onchange = () => onSelect(value);
    return createElement(
      "label.radio-option",
      createElement("input", { type: "radio", name, value, checked: value === selectedValue, onchange }),
      createElement("span", createElement("strong", title), description && createElement("small", description)),
    );
  };
  return createElement("div.radio-group", { role: "radiogroup", "aria-label": name }, options.map(createOption));
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** `true` sets an empty attribute; `false`, `null` and `undefined` remove it. */
export function setAttribute(element, name, value) {
  if (value === false || value === null || value === undefined) return element.removeAttribute(name);
  const text = value === true ? "" : String(value);
  if (element.getAttribute(name) !== text) element.setAttribute(name, text);
}

export const setVisible = (element, isVisible) => setAttribute(element, "hidden", !isVisible);

/**
 * Return a function that renders an array of items into `container`, reusing the elements of unchanged keys.
 * `createComponent(item)` returns `{element, update}`; `update` is optional.
 * If the focused item is removed, focus moves to its neighbor.
 */
export function createListRenderer(container, getKey, createComponent) {
  let components = new Map();
  container.tabIndex = -1;
  return (items) => {
    const focusedElement = document.activeElement;
    const focusedIndex = [...container.children].findIndex((child) => child.contains(focusedElement));
    const previousComponents = components;
    components = new Map(
      items.map((item) => [getKey(item), previousComponents.get(getKey(item)) ?? createComponent(item)]),
    );
    for (const [key, { element }] of previousComponents) if (!components.has(key)) element.remove();
    let cursor = container.firstElementChild;
    for (const { element } of components.values()) {
      if (element === cursor) cursor = cursor.nextElementSibling;
      else container.insertBefore(element, cursor);
    }
    for (const item of items) components.get(getKey(item)).update?.(item);
    if (focusedIndex < 0 || document.activeElement === focusedElement) return;
    const neighbor = container.children[Math.min(focusedIndex, components.size - 1)];
    const fallbackTarget = neighbor?.querySelector("a, button") ?? neighbor ?? container;
    (focusedElement.isConnected ? focusedElement : fallbackTarget).focus({ preventScroll: true });
  };
}
