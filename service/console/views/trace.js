import { address, get, link, request } from "../api.js";
import { legend } from "../charts.js";
import { action, actions, card, download, errorLine, facts, h, note, show, tiles } from "../dom.js";
import { clipped, clock, duration, percent } from "../format.js";
import { operatorTable, timeOf } from "../operators.js";
import { follow, once } from "../state.js";
import { HELP, nameOf, timeline, unitsOf } from "../timeline.js";
import { Viewport } from "../viewport.js";

export const lengthOf = (trace) => Math.max(...trace.stages.map((stage) => stage.end_us));
export const describe = (trace) => `Version ${trace.version}, ${trace.method}, at ${clock(trace.started_at)}`;

/** Shows `draw(...traces)`, for the traces that the address names. */
export function withTraces({ parts, signal }, draw) {
  const content = h("div", { class: "stack" });
  const load = (options) => Promise.all(parts.map((id) => get(address(["traces", id]), options)));
  return [follow(signal, load, (traces) => show(content, draw(...traces)), once), content];
}

export const traceView = (route) => withTraces(route, oneTrace);

function oneTrace(trace) {
  const { id } = trace;
  const [errors, details] = [errorLine(), detailsCard()];
  const [viewport, units] = [new Viewport(lengthOf(trace)), unitsOf(trace)];
  const [canvas, select] = timeline(trace, viewport, units, (span) => showDetails(details, span));
  const { inTurn, beside = [] } = Object.groupBy(trace.stages, ({ track }) => (track ? "beside" : "inTurn"));
  const timesOf = (stages) => stages.map((stage) => [stage.name, duration(timeOf(stage))]);
  const forPerfetto = async () => {
    download(`trace-${id}.json`, await request(address(["traces", id], { format: "chrome" })));
  };
  const fromTable = (operator) => {
    select(operator);
    viewport.reveal(operator);
  };
  return [
    actions(
      h("h1", {}, "Trace of ", h("a", { href: link(["models", trace.model, "traces"]) }, trace.model)),
      note(describe(trace)),
      action("Download for Perfetto", errors, forPerfetto),
    ),
    errors,
    tiles([["total", duration(lengthOf(trace))], ...timesOf(inTurn)]),
    beside.length > 0 && card("In parallel with those", tiles(timesOf(beside))),
    card(
      null,
      actions(h("h2", {}, "Timeline"), legend(units), viewport.buttons()),
      canvas,
      note(HELP, trace.timing === "estimated" && " The engine gives only durations, so the starts are estimated."),
    ),
    h(
      "div",
      { class: "with-side" },
      card("Operators", note(coverage(trace)), operatorTable(trace.operators, fromTable)),
      details,
    ),
  ];
}

/** What was timed operator by operator, and what only as a whole. */
function coverage({ stages, operators, remarks }) {
  const holds = (stage) => (one) =>
    one.track === stage.track && stage.start_us <= one.start_us && one.start_us < stage.end_us;
  const bare = stages.filter((stage) => !operators.some(holds(stage))).map(({ name }) => name);
  return [...remarks, `These stages are timed only as a whole: ${[...new Set(bare)].join(", ")}.`].join(" ");
}

export const detailsCard = () => showDetails(h("section", { class: "card details", "aria-live": "polite" }), null);

export function showDetails(element, span) {
  if (!span) return show(element, h("h2", {}, "Details"), note("Select a stage or an operator."));
  const text = (value) => clipped(typeof value === "string" ? value : JSON.stringify(value));
  return show(
    element,
    h("h2", {}, nameOf(span)),
    facts([
      ["Time", duration(timeOf(span))],
      ["Start", duration(span.start_us)],
      ["Share", span.estimated_cost && percent(span.estimated_cost)],
      ["Node", span.node_name || null],
      ["Outputs", span.output_names && clipped(span.output_names.join(", "))],
      ["Runs on", span.preferred_compute_unit],
      ["Could run on", span.supported_compute_units?.join(", ")],
      ...Object.entries(span.metadata ?? {}).map(([name, value]) => [name, h("code", {}, text(value))]),
    ]),
  );
}
