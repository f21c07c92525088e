// Builds elements, and brings what is on the page up to date with them.

const SVG = "http://www.w3.org/2000/svg";

/** Strings become text nodes, never markup. Absent attributes and children are left out. */
export function el(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

const isPresent = (value) => value !== undefined && value !== null && value !== false;
const flatten = (children) => children.flat(Infinity).filter(isPresent);

function fill(element, attributes, children) {
  for (const name in attributes) {
    if (isPresent(attributes[name])) setAttribute(element, name, attributes[name]);
  }
  element.append(...flatten(children));
  return element;
}

function setAttribute(element, name, value) {
  // The content security policy forbids the style attribute, but not the CSSOM.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * Changes only what differs, so that focus, selected text and a click under way survive a refresh.
 * An element with a `data-key` stays the one for that key, wherever it moves.
 */
export function patch(parent, ...children) {
  const [fragment, focused] = [document.createDocumentFragment(), document.activeElement];
  fragment.append(...flatten(children));
  patchChildren(parent, fragment);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // A move takes it away.
}

function patchChildren(shown, wanted) {
  const [before, after] = [shown, wanted].map(({ childNodes }) => byKey(childNodes));
  for (const [key, node] of before) if (!after.has(key)) node.remove();
  let next = shown.firstChild;
  for (const [key, node] of after) {
    const kept = before.get(key);
    if (kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
    if (kept) patchNode(kept, node);
  }
}

/** Nodes with no key of their own, or with one that is taken, are known by their order. */
function byKey(nodes) {
  const keyed = new Map();
  let position = 0;
  for (const node of nodes) {
    const key = node.dataset?.key;
    keyed.set(key === undefined || keyed.has(key) ? position++ : key, node);
  }
  return keyed;
}

function patchNode(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown.nodeName !== wanted.nodeName || !(shown instanceof Element)) return shown.replaceWith(wanted);
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) setAttribute(shown, name, value);
  }
  patchChildren(shown, wanted);
}

/** One listener for all of `parent`'s buttons that match, since `patch` carries no listeners over. */
export function onPress(parent, selector, react) {
  parent.addEventListener("click", (event) => {
    const button = event.target.closest(selector);
    if (button) react(button.value);
  });
}

/** For a group of buttons of which one is pressed at a time. */
export function onChoice(group, react) {
  onPress(group, "button", (value) => {
    for (const button of group.children) button.setAttribute("aria-pressed", button.value === value);
    react(value);
  });
}
