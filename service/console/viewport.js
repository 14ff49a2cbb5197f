// The stretch of time that one or more timelines show, and the gestures that move it.

import { h } from "./dom.js";

const NARROWEST_US = 1;

export class Viewport extends EventTarget {
  constructor(total) {
    super();
    this.total = Math.max(total, NARROWEST_US);
    this.fit();
  }

  set(start, width) {
    this.width = Math.min(this.total, Math.max(NARROWEST_US, width));
    this.start = Math.min(this.total - this.width, Math.max(0, start));
    this.dispatchEvent(new Event("change"));
  }

  fit() {
    this.set(0, this.total);
  }

  /** `pivot` is the place that stays still, from 0 at the left to 1 at the right. */
  zoom(factor, pivot = 0.5) {
    const width = Math.max(NARROWEST_US, this.width / factor);
    this.set(this.start + pivot * (this.width - width), width);
  }

  pan(widths) {
    this.set(this.start + widths * this.width, this.width);
  }

  /** Centres a span, and zooms until it can be seen. */
  reveal({ start_us, end_us }) {
    const length = end_us - start_us;
    const width = Math.max(1.2 * length, Math.min(this.width, 40 * Math.max(1, length)));
    this.set(start_us + (length - width) / 2, width);
  }

  buttons() {
    return [
      h("button", { "aria-label": "Zoom in", onclick: () => this.zoom(2) }, "+"),
      h("button", { "aria-label": "Zoom out", onclick: () => this.zoom(0.5) }, "−"),
      h("button", { onclick: () => this.fit() }, "Fit"),
    ];
  }

  /** Calls `onClick` for a press that didn't drag. */
  follow(element, onClick) {
    let dragged = 0;
    let lastX = null;
    element.addEventListener(
      "wheel",
      (event) => {
        event.preventDefault();
        this.pan(event.deltaX / element.clientWidth);
        this.zoom(Math.exp(-event.deltaY / 300), event.offsetX / element.clientWidth);
      },
      { passive: false },
    );
    element.addEventListener("pointerdown", (event) => {
      element.setPointerCapture(event.pointerId);
      [dragged, lastX] = [0, event.clientX];
    });
    element.addEventListener("pointermove", (event) => {
      if (!element.hasPointerCapture(event.pointerId)) return;
      this.pan((lastX - event.clientX) / element.clientWidth);
      [dragged, lastX] = [dragged + Math.abs(lastX - event.clientX), event.clientX];
    });
    element.addEventListener("click", (event) => dragged < 4 && onClick(event));
    element.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const key = event.key.toLowerCase();
      if ("w+=".includes(key)) this.zoom(1.5);
      else if ("s-".includes(key)) this.zoom(1 / 1.5);
      else if ("ad".includes(key)) this.pan(key === "a" ? -0.15 : 0.15);
      else if (key === "0") this.fit();
    });
  }
}
