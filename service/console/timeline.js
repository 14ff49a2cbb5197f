// Draws a trace's stages and operators on a canvas.

import { colour, ticks } from "./charts.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { timeOf, unitOf } from "./operators.js";

const [RULER, LANE, GAP] = [22, 36, 4];
const SHADES = [66, 76, 58, 83, 71, 62];

export const HELP = "Scroll or W and S to zoom, drag or A and D to pan, ← and → to step through operators.";
export const nameOf = (span) => span.operator_name ?? span.name;
export const unitsOf = (...traces) => [...new Set(traces.flatMap((trace) => trace.operators.map(unitOf)))];

/** Returns the canvas, and a function that selects a stage or an operator. */
export function timeline(trace, viewport, units, onSelect) {
  const boxes = layOut(trace, units);
  const height = RULER + (1 + boxes.reduce((most, box) => Math.max(most, box.lane), 1)) * (LANE + GAP);
  const canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": `Timeline. ${HELP}`,
    style: { height: `${height}px` },
  });
  const x = (time) => ((time - viewport.start) / viewport.width) * canvas.clientWidth;
  let selected = null;
  let frame = 0;

  function redraw() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => paint(canvas, boxes, viewport, selected));
  }

  function select(span) {
    selected = span;
    onSelect(span);
    redraw();
  }

  function spanAt({ offsetX, offsetY }) {
    const lane = Math.floor((offsetY - RULER) / (LANE + GAP));
    const slack = viewport.width / canvas.clientWidth;
    const time = viewport.start + offsetX * slack;
    const within = (margin) => (box) =>
      box.lane === lane && box.span.start_us - margin <= time && time <= box.span.end_us + margin;
    return (boxes.find(within(0)) ?? boxes.find(within(2 * slack)))?.span ?? null;
  }

  canvas.onpointermove = (event) => {
    const span = spanAt(event);
    canvas.title = span ? `${nameOf(span)}, ${duration(timeOf(span))}` : "";
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const next = step && !event.altKey && trace.operators[trace.operators.indexOf(selected) + step];
    if (!next) return;
    event.preventDefault();
    select(next);
    if (x(next.start_us) < 0 || x(next.end_us) > canvas.clientWidth) viewport.reveal(next);
  };
  viewport.follow(canvas, (event) => select(spanAt(event)));
  viewport.addEventListener("change", redraw);
  new ResizeObserver(redraw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  return [canvas, select];
}

/** Each track has a lane for its stages, and one below for its operators. The hue is the unit, and the shade the type. */
function layOut(trace, units) {
  const inOrder = (spans) => spans.toSorted((one, other) => one.start_us - other.start_us);
  const stage = (span, index) => ({ span, lane: 2 * span.track, fill: index % 2 ? "#9aa4b2" : "#c3cad4" });
  const shades = new Map();
  const operator = (span) => {
    if (!shades.has(span.operator_name)) shades.set(span.operator_name, SHADES[shades.size % SHADES.length]);
    return {
      span,
      lane: 2 * span.track + 1,
      fill: colour(units.indexOf(unitOf(span)), shades.get(span.operator_name)),
    };
  };
  return [...inOrder(trace.stages).map(stage), ...inOrder(trace.operators).map(operator)];
}

function paint(canvas, boxes, viewport, selected) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  if (!width) return;
  const theme = getComputedStyle(canvas);
  const pen = Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio }).getContext(
    "2d",
  );
  const x = (time) => ((time - viewport.start) / viewport.width) * width;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${theme.fontFamily}`;
  const [divisor, unit] = viewport.total < 1000 ? [1, "µs"] : [1000, "ms"];
  for (const time of ticks(viewport.start, viewport.start + viewport.width, Math.max(2, width / 90))) {
    pen.fillStyle = theme.getPropertyValue("--line");
    pen.fillRect(x(time), 0, 1, height);
    pen.fillStyle = theme.getPropertyValue("--quiet");
    pen.fillText(`${Number((time / divisor).toPrecision(10))} ${unit}`, x(time) + 4, 12);
  }
  const paintedTo = [];
  let outline = null;
  for (const { span, lane, fill } of boxes) {
    const [left, right] = [Math.max(0, x(span.start_us)), Math.min(width, x(span.end_us))];
    if (right < left) continue;
    const area = [left, RULER + lane * (LANE + GAP), Math.max(1, right - left - (right - left > 4)), LANE];
    if (span === selected) outline = area;
    if (right < paintedTo[lane]) continue; // many operators in one pixel cost one rectangle
    paintedTo[lane] = left + area[2];
    pen.fillStyle = fill;
    pen.fillRect(...area);
    if (area[2] > 30) label(pen, area, span);
  }
  Object.assign(pen, { strokeStyle: theme.color, lineWidth: 2 });
  if (outline) pen.strokeRect(...outline);
}

function label(pen, [left, top, width], span) {
  const fits = (text) => pen.measureText(text).width < width - 6;
  const [whole, time] = [nameOf(span), duration(timeOf(span))];
  let name = whole;
  for (let length = Math.min(whole.length, 80); length && !fits(name); length--) name = `${whole.slice(0, length)}…`;
  pen.fillStyle = "#0f1217";
  pen.fillText(name, left + 4, top + 15);
  if (fits(time)) pen.fillText(time, left + 4, top + 29);
}
