// Keeps a control that changes what is served from being pressed by accident.

import { action } from "./dom.js";

const SETTLING_MS = 600; // longer than the gap in a double click
const places = new WeakMap();
const timers = new WeakMap();

/** Whether the pointer has come to such a control, so that nothing may move just now. */
export const isAiming = () => document.querySelector(".aimed") !== null;

/** An `action` that takes no click just after it has appeared or moved. */
export function steadyAction(...parameters) {
  const button = action(...parameters);
  button.classList.add("steady");
  button.addEventListener("pointermove", ({ pointerType }) =>
    button.classList.toggle("aimed", pointerType === "mouse"),
  );
  for (const type of ["pointerleave", "click"]) button.addEventListener(type, () => button.classList.remove("aimed"));
  return button;
}

function look(isTheUsersDoing) {
  for (const button of document.querySelectorAll(".steady")) {
    const { left, top } = button.getBoundingClientRect();
    if (places.get(button) !== `${left} ${top}` && !isTheUsersDoing) {
      button.classList.add("settling");
      clearTimeout(timers.get(button));
      timers.set(
        button,
        setTimeout(() => button.classList.remove("settling"), SETTLING_MS),
      );
    }
    places.set(button, `${left} ${top}`);
  }
}

new MutationObserver(() => look(false)).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["hidden"],
});
for (const type of ["scroll", "resize"]) addEventListener(type, () => look(true));

// The second click of a double click goes nowhere, whatever the first has put under the pointer.
let wasSteady = false;
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2) wasSteady = event.target.closest(".steady") !== null;
    else if (wasSteady) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);
