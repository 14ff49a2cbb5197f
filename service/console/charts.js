import { h, show, svg } from "./dom.js";
import { percent } from "./format.js";

const HUES = [217, 28, 152, 285, 350, 187, 52];
const LABEL_WIDTH = 50;

export const colour = (index, lightness = 58) => `hsl(${HUES[index % HUES.length]} 72% ${lightness}%)`;

export function legend(labels) {
  const entry = (label, index) => h("span", {}, h("i", { style: { background: colour(index) } }), label);
  return h("div", { class: "legend" }, labels.map(entry));
}

/** Round numbers from `low` to `high`: about `count` of them. */
export function ticks(low, high, count) {
  const rough = (high - low) / count || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step || 0);
}

export const share = (part) => [
  percent(part),
  h("span", { class: "share" }, h("i", { style: { width: `${100 * (part ?? 0)}%` } })),
];

/** Parts are `[label, size]`. */
export function stackedBar(parts) {
  const piece = ([title, size], index) =>
    h("i", { title, style: { flex: `${size} 0 1px`, background: colour(index) } });
  return [h("div", { class: "stacked" }, parts.map(piece)), legend(parts.map(([label]) => label))];
}

/** Items are `{ label, size }`, with sizes from 0 to 1. */
export function bars(items) {
  const row = ({ label, size }) => [
    h("span", { class: "quiet" }, label),
    h("div", {}, h("i", { style: { width: `${100 * size}%` } })),
    h("code", {}, String(size)),
  ];
  return h("div", { class: "bars" }, items.map(row));
}

export function sparkline(values) {
  const most = Math.max(1, ...values);
  const points = values.map((value, index) => [90 - 2.25 * (values.length - 1 - index), 19 - (18 * value) / most]);
  return svg("svg", { class: "sparkline", "aria-hidden": "true" }, svg("polyline", { points: points.join(" ") }));
}

/**
 * Returns the element, and a function that draws `series` of `[x, y]` points, and `marks` of `[x, label]`.
 * A line breaks at a point whose y is null.
 */
export function lineChart(label, formatX, formatY) {
  const drawing = svg("svg", { role: "img", "aria-label": label });
  const element = h("div", { class: "chart" }, drawing);
  let latest = null;

  function draw(data) {
    latest = data;
    if (!data || !element.clientWidth) return;
    const { series, from, to, marks = [] } = data;
    const [left, right, top, bottom] = [66, element.clientWidth - 20, 18, 238];
    const most = series.flat().reduce((largest, [, y]) => Math.max(largest, y ?? 0), 0) || 1;
    const x = (value) => left + ((right - left) * (value - from)) / (to - from);
    const y = (value) => bottom - (bottom - top) * (value / most);
    const text = (at, words, anchor) => svg("text", { x: at[0], y: at[1], "text-anchor": anchor }, words);
    const line = (points, index) => {
      const ends = points.length === 1 ? [...points, ...points] : points; // which is drawn as a dot
      const path = ends.map((point) => [x(point[0]), y(point[1])]).join(" ");
      return svg("polyline", { points: path, style: { stroke: colour(index) } });
    };
    const steps = ticks(from, to, Math.min(to - from, (right - left) / 70));
    show(
      drawing,
      ticks(0, most, 5).map((at) => [
        svg("line", { x1: left, x2: right, y1: y(at), y2: y(at) }),
        text([left - 8, y(at) + 4], formatY(at), "end"),
      ]),
      steps.map((at) => text([x(at), bottom + 17], formatX(at), "middle")),
      marks.map(([at, words], index) => [
        svg("line", { class: "mark", x1: x(at), x2: x(at), y1: top - 4, y2: bottom }),
        // Of marks that are close together, only the last is labelled.
        x(marks[index + 1]?.[0] ?? Infinity) - x(at) > LABEL_WIDTH && text([x(at), top - 8], words, "middle"),
      ]),
      series.map((points, index) => unbroken(points).map((part) => line(part, index))),
    );
  }

  new ResizeObserver(() => draw(latest)).observe(element);
  return [element, draw];
}

function unbroken(points) {
  const parts = [[]];
  for (const point of points) {
    if (point[1] == null) parts.push([]);
    else parts.at(-1).push(point);
  }
  return parts.filter((part) => part.length);
}
