// Builds elements. A string child always becomes a text node, so nothing that a model says is ever markup.

function fill(element, { style, ...attributes }, children) {
  Object.assign(element.style, style); // the policy forbids style attributes, but not this
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const card = (title, ...children) => h("section", { class: "card" }, title && h("h2", {}, title), children);
export const actions = (...children) => h("div", { class: "actions" }, children);
export const note = (...children) => h("p", { class: "quiet" }, children);
export const state = (name) => h("span", { class: `state ${name}` }, name);
export const errorLine = (text) => h("p", { class: "error", role: "alert" }, text);

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return h(
    "dl",
    {},
    known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

export function tiles(pairs) {
  const tile = ([name, value]) => h("div", { class: "card" }, note(name), h("strong", {}, value));
  return h("div", { class: "tiles" }, pairs.map(tile));
}

/** A button that is busy while `work` runs, keeps the focus, and puts a failure in `errors`. */
export function action(label, errors, work, attributes = {}) {
  const button = h("button", { type: "button", ...attributes, onclick }, label);
  async function onclick() {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    show(errors);
    try {
      await work();
    } catch (error) {
      show(errors, error.message);
    }
    button.ariaDisabled = "false";
  }
  return button;
}

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
