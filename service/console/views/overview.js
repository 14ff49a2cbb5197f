import { get } from "../api.js";
import { stackedBar } from "../charts.js";
import { card, facts, h, note, show, tiles } from "../dom.js";
import { bytes, clipped, duration, number, sum } from "../format.js";
import { exact } from "../json.js";
import { traffic, value, watch } from "../live.js";
import { operatorTable } from "../operators.js";
import { follow, once } from "../state.js";
import { table } from "../table.js";
import { wiring } from "../wiring.js";

export function overview({ meta, route, signal }) {
  const [now, plan] = [h("div"), h("div", { class: "stack" })];
  watch(signal, () => {
    const { rate, latency, queued, batch } = traffic(meta.name);
    const sessions = value("sessions", meta.name);
    show(
      now,
      tiles([
        ["Requests a second", number(rate)],
        ["Mean latency", duration(latency)],
        ["Queue", number(queued)],
        ["Mean batch", number(batch)],
        ...(meta.keeps_state || sessions ? [["Open sessions", String(sessions ?? 0)]] : []),
      ]),
    );
  });
  const loadPlan = (options) => get(route("plan"), options);
  const drawPlan = ({ operators }) => show(plan, operatorTable(operators));
  const properties = Object.entries(meta.properties).map(([name, text]) => [name, clipped(text)]);
  return [
    now,
    meta.task_refusal && h("p", { class: "warning" }, `It takes only tensors, since ${meta.task_refusal}`),
    meta.steps && card("Wiring", wiring(meta)),
    h(
      "div",
      { class: "columns" },
      card("Inputs and outputs", signature(meta), names(meta)),
      !meta.steps && card("How it runs", running(meta)),
      meta.environment && card("Environment", environment(meta.environment)),
      meta.task && card(`Task: ${meta.task}`, facts(Object.entries(meta.decided).map(decision))),
      Object.keys(meta.load.phases_ms).length > 0 && card("Load", loading(meta.load)),
      card("Properties", properties.length ? facts(properties) : note("The file has no metadata.")),
    ),
    !meta.steps && card("Plan", follow(signal, loadPlan, drawPlan, once), plan),
  ];
}

function typeOf({ kind, dtype, stored_type, unused }) {
  if (unused) return "not used";
  if (stored_type) return `${stored_type}, sent as ${dtype}`;
  return kind === "tensor" ? dtype : `${kind} of ${dtype}`;
}

function environment({ python, packages, from }) {
  const pins = Object.entries(packages).map((pin) => pin.join(" "));
  return facts([
    ["Python", python],
    ["Asked for by", from],
    ["Packages", h("p", { class: "names", tabindex: 0 }, pins.join(", "))],
  ]);
}

function signature({ inputs, outputs }) {
  const shape = (spec) =>
    spec.shape ? `[${spec.shape.map((size, axis) => spec.axes?.[axis] ?? size).join(", ")}]` : "any";
  const columns = [
    {
      title: "Role",
      cell: ({ role, optional }) => h("span", { class: "quiet" }, optional ? `optional ${role}` : role),
    },
    { title: "Name", cell: ({ name }) => name },
    { title: "Type", cell: typeOf },
    { title: "Shape", cell: (spec) => h("code", {}, shape(spec)) },
  ];
  const withRole = (specs, role) => specs.map((spec) => ({ ...spec, role }));
  return table(columns, [...withRole(inputs, "input"), ...withRole(outputs, "output")], { wraps: true });
}

const decision = ([name, { value: chosen, source }]) => [
  name,
  [clipped(JSON.stringify(chosen), 200), h("span", { class: "quiet" }, ` (${source})`)],
];

/** Classes, a matrix's columns and a column's categories, whichever method has them. */
function names({ methods }) {
  const specs = Object.values(methods).flatMap(({ inputs, outputs }) => [...inputs, ...outputs]);
  const list = (all) => all && h("p", { class: "names", tabindex: 0 }, all.map(exact).join(", "));
  const pairs = specs.flatMap(({ name, classes, columns, categories }) => [
    [`Categories of ${name}`, list(categories)],
    [`Classes of ${name}`, list(classes)],
    [`Columns of ${name}`, list(columns)],
  ]);
  return facts([...new Map(pairs.filter(([, shown]) => shown))]);
}

function liveError({ live_error, checks, tolerance }) {
  const measured = checks ? `${live_error.toPrecision(2)} in ${checks} checks` : "No request has been checked yet";
  return `${measured}; the tolerance is ${tolerance}`;
}

function running({ engine, handler, methods, pool, load, memory }) {
  return facts([
    ["Engine", `${engine}, ${load.precision}`],
    ["Methods", Object.keys(methods).join(", ")],
    ["Handler", handler?.join(", ")],
    ["Clones", `${pool.clones}${pool.isolated ? ", in worker processes" : ""}`],
    ["Threads a run", pool.threads],
    ["One run", pool.cost_ms && duration(1000 * pool.cost_ms)],
    ["Batching", [h("strong", {}, pool.batching ? "On" : "Off"), `: ${pool.batching_reason}`]],
    ["Weights", `${bytes(memory.weights_bytes)}, ${pool.shared_weights ? "shared by the clones" : "in each clone"}`],
    ["Tuning", load.tuning],
    ["Live error", load.accuracy && liveError(load.accuracy)],
  ]);
}

function loading({ phases_ms, verification }) {
  const phases = Object.entries(phases_ms).map(([name, ms]) => [`${name} ${duration(1000 * ms)}`, 1000 * ms]);
  return [note(`${duration(sum(phases, ([, time]) => time))}, with ${verification} verification`), stackedBar(phases)];
}
