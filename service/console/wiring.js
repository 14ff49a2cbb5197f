// Draws a pipeline from top to bottom: its inputs, its steps in the order that they can run, and its outputs.

import { link } from "./api.js";
import { h, svg } from "./dom.js";

const [LEAST_WIDTH, HEIGHT, GAP, DOWN, LETTER] = [110, 42, 14, 96, 8.5];

export function wiring({ inputs, outputs, steps }) {
  const nodes = inputs.map(({ name }) => ({ title: name, kind: "input", depth: 0, gives: [name], wires: [] }));
  const wire = (value) => ({ value, from: nodes.findLast((node) => node.gives.includes(value)) });
  const wires = (values) => [...new Set(values)].map(wire).filter(({ from }) => from);
  for (const step of inOrder(steps)) {
    const own = wires(Object.values(step.inputs));
    const depth = 1 + Math.max(0, ...own.map(({ from }) => from.depth));
    const kind = `${step.model}${step.version ? `, version ${step.version}` : ""}: ${step.method}`;
    nodes.push({
      title: step.name,
      kind,
      model: step.model,
      version: step.version,
      depth,
      gives: Object.values(step.outputs),
      wires: own,
    });
  }
  const last = 1 + Math.max(...nodes.map(({ depth }) => depth));
  nodes.push(...outputs.map(({ name }) => ({ title: name, kind: "output", depth: last, wires: wires([name]) })));

  const rows = [...Map.groupBy(nodes, ({ depth }) => depth).values()];
  for (const node of nodes)
    node.width = Math.max(LEAST_WIDTH, LETTER * node.title.length + 16, 7 * node.kind.length + 16);
  const width = 20 + Math.max(...rows.map(widthOf));
  for (const row of rows) {
    for (const [at, node] of row.entries()) {
      const left = (width - widthOf(row) + GAP) / 2 + widthOf(row.slice(0, at));
      Object.assign(node, { x: left + node.width / 2, y: 1 + DOWN * node.depth });
    }
  }
  const height = DOWN * last + HEIGHT + 2;
  const size = { viewBox: `0 0 ${width} ${height}`, style: { maxWidth: `${width}px`, minWidth: `${0.75 * width}px` } };
  const joins = nodes.map((node) => lines(node, rows, width / 2));
  const drawing = svg("svg", { ...size, class: "wiring", "aria-label": "Wiring" }, joins, nodes.map(box));
  return h("div", { class: "scroll" }, drawing);
}

const widthOf = (row) => row.reduce((total, { width }) => total + width + GAP, 0);

/** Each step after those that it waits for. */
function inOrder(steps) {
  const placed = new Set();
  const place = (step) => {
    if (placed.has(step)) return;
    for (const other of steps) if (step.after.includes(other.name)) place(other);
    placed.add(step);
  };
  steps.forEach(place);
  return placed;
}

function lines(node, rows, middle) {
  return [...Map.groupBy(node.wires, ({ from }) => from)].map(([from, wires]) => {
    const curve = (x, y, toX, toY) => `C${x},${y + 30} ${toX},${toY - 30} ${toX},${toY}`;
    const [top, between] = [from.y + HEIGHT, rows.filter(([{ depth }]) => from.depth < depth && depth < node.depth)];
    // A wire that passes other steps goes down the side, or it would seem to join them.
    const aside = Math.max(...between.map(widthOf)) / 2 + 4;
    const x = between.length ? middle + (from.x + node.x < 2 * middle ? -aside : aside) : node.x;
    const rest = between.length ? `V${node.y - DOWN + HEIGHT} ${curve(x, node.y - DOWN + HEIGHT, node.x, node.y)}` : "";
    const values = wires.map(({ value }) => value).join(", ");
    return [
      svg("path", { d: `M${from.x},${top} ${curve(from.x, top, x, from.y + DOWN)} ${rest}` }),
      from.model && node.model && svg("text", { x: (from.x + x) / 2, y: top + 31 }, values),
    ];
  });
}

function box({ title, kind, model, version, x, y, width }) {
  return svg(
    model ? "a" : "g",
    { class: model && "step", href: model && link(["models", model], { version }) },
    svg("rect", { x: x - width / 2, y, width, height: HEIGHT, rx: model ? 6 : HEIGHT / 2 }),
    svg("text", { x, y: y + 18, class: "name" }, title),
    svg("text", { x, y: y + 33 }, kind),
  );
}
