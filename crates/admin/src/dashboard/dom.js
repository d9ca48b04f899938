"use strict";
// Makes elements, and brings the page in line with them. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);
const known = (value) => value !== null && value !== undefined;
// Handlers and `draw` are properties, so that `patch` can pass them on.
const PROPERTIES = ["onclick", "onchange", "onsubmit", "draw"];

function setAttribute(node, name, value) {
  // The page's policy forbids a style attribute, but not the style object.
  if (name === "style") node.style.cssText = value;
  else node.setAttribute(name, value === true ? "" : value);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (PROPERTIES.includes(name)) node[name] = value;
    else if (known(value) && value !== false) setAttribute(node, name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => known(child) && child !== false));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const keyOf = (node) => node?.dataset?.key;

// Changes only what differs, so that a selection, the focus and typed text outlast each refresh.
// An element with a `data-key` keeps its node wherever it moves among its siblings.
function patch(parent, ...content) {
  const wanted = [...fill(document.createDocumentFragment(), {}, content).childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of Array.from(parent.children).filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const key = keyOf(node);
    const old = key ? keyed.get(key) : !keyOf(next) && next?.nodeName === node.nodeName && next;
    keyed.delete(key);
    if (key && old) while (!keyOf(next)) next = removeAndStep(next);
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old || node, next);
    if (old) update(old, node);
  }
  while (next) next = removeAndStep(next);
}

function removeAndStep(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(old, node) {
  if (old instanceof Text) return updateText(old, node.data);
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  for (const name of PROPERTIES) old[name] = node[name];
  // A chart is drawn later, once its width is known.
  if (!node.draw) patch(old, ...node.childNodes);
}

// A selection survives in the start and the end that stay the same.
function updateText(old, text) {
  const shorter = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < shorter && old.data[start] === text[start]) start++;
  while (start + end < shorter && old.data.at(-1 - end) === text.at(-1 - end)) end++;
  if (old.data !== text) old.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}
