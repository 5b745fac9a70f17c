// Helpers for building the page. Text is never inserted as HTML, because phrases and instructions come from the dataset.

export const $ = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** Sets an element's text only if it differs, so that a selection lasts and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showMessage(text, isError = false) {
  $("message").textContent = text;
  $("message").className = isError ? "error" : "";
}

/** Calls `action` when `button` is clicked, but not for the second click of a double click, which would undo the first. */
export function onClick(button, action) {
  button.onclick = (event) => event.detail > 1 || action();
}

/** Shows one child of `list` for each item. A child lives as long as its key, so it keeps its focus and its picture. */
export function renderItems(list, items, { key, create, update }) {
  const wanted = new Set(items.map(key));
  const existing = new Map();
  for (const child of [...list.children]) {
    if (wanted.has(child.dataset.key)) existing.set(child.dataset.key, child);
    else child.remove();
  }
  let next = list.firstElementChild;
  for (const item of items) {
    const child = existing.get(key(item)) ?? create(item);
    child.dataset.key = key(item);
    update(child, item);
    if (child === next) next = next.nextElementSibling;
    else list.insertBefore(child, next);
  }
}

/** Runs `change`. If that moves, hides or removes the focused element, the focus goes back to it or to `fallback()`. */
export function keepingFocus(change, fallback) {
  const focused = document.activeElement;
  change();
  if (focused === document.body || (document.activeElement === focused && focused.checkVisibility())) return;
  if (document.activeElement !== focused && document.activeElement !== document.body) return;
  (focused.checkVisibility() ? focused : fallback())?.focus({ preventScroll: true });
}

/** Marks the chosen button of a list. When the choice changes, it takes the list's focus and may scroll into view. */
export function markCurrent(list, key, scrolls = true) {
  const chosen = [...list.children].find((child) => child.dataset.key === key)?.firstElementChild;
  const earlier = list.querySelector('[aria-current="true"]');
  if (chosen === earlier) return;
  earlier?.removeAttribute("aria-current");
  chosen?.setAttribute("aria-current", "true");
  if (scrolls) chosen?.scrollIntoView({ block: "nearest" });
  if (list.contains(document.activeElement)) chosen?.focus({ preventScroll: true });
}
