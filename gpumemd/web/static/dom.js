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

/** Changes only what differs, so that focus, selected text and a click under way survive a refresh. */
export function patch(parent, ...children) {
  const fragment = document.createDocumentFragment();
  fragment.append(...flatten(children));
  patchChildren(parent, fragment);
}

function patchChildren(shown, wanted) {
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  after.forEach((node, i) => (before[i] ? patchNode(before[i], node) : shown.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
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
