// The one way in which views hold state. What the server knows is followed, and what the user has entered is a draft.
// So any part of the page can be drawn again at any time, and nothing is lost.

import { errorLine, h, note, show } from "./dom.js";
import { live, watch } from "./live.js";
import { isAiming } from "./steady.js";

const PASSING = [0, 401, 429, 503];
const drafts = new Map();

export const everySecond = () => live.readings;
export const once = () => 0;

/**
 * Calls `take(await load(options))` now, again whenever `when()` has changed, and again after a failure that may pass.
 * Returns an element that says why there is nothing to show.
 */
export function follow(signal, load, take, when = everySecond) {
  const status = h("div", { class: "actions status" }, note("Loading…"));
  let [busy, hasAsked, loadedFor] = [false, false, null];

  async function refresh(background) {
    const wanted = JSON.stringify(when());
    if (busy || (background && wanted === loadedFor)) return;
    [busy, hasAsked, loadedFor] = [true, true, wanted];
    try {
      take(await load({ signal, background }));
      show(status);
    } catch (error) {
      if (PASSING.includes(error.status)) loadedFor = null;
      if (error.status !== 0 && !signal.aborted) explain(error.message); // the banner says when the server is gone
    }
    busy = false;
  }

  function explain(message) {
    if (status.firstChild?.textContent === message) return;
    show(status, errorLine(message), h("button", { onclick: () => refresh(false) }, "Try again"));
  }

  watch(signal, () => refresh(hasAsked));
  return status;
}

/** An element whose `update(...values)` draws it, unless it shows those already, or the user is about to click. */
export function panel(draw, attributes = { class: "stack" }) {
  const element = h("div", attributes);
  let shown = null;
  element.update = (...values) => {
    if (isAiming()) return;
    const wanted = JSON.stringify(values);
    if (wanted !== shown) show(element, draw(...values));
    shown = wanted;
  };
  return element;
}

/** The same object for the same `key`, until the page is closed. */
export function draft(key, start = {}) {
  const name = JSON.stringify(key);
  if (!drafts.has(name)) drafts.set(name, start);
  return drafts.get(name);
}

/** An input, a select or a textarea, whose value is `held[name]`. */
export function bound(element, held, name) {
  element.value = held[name] ?? "";
  element.addEventListener("input", () => {
    held[name] = element.value;
  });
  return element;
}
