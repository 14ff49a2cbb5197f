import { address, get, link, post, request } from "../api.js";
import { action, actions, card, errorLine, h, note, show } from "../dom.js";
import { clock, duration } from "../format.js";
import { read } from "../live.js";
import { draft, follow, panel } from "../state.js";
import { table } from "../table.js";

export function traces({ name, route, signal }) {
  const [held, errors, hint] = [draft(["traces", name], { ticked: [] }), errorLine(), note()];
  const compare = h("button", { disabled: true }, "Compare two");
  let ticks = [];

  /** The earlier of the two is A, whichever was ticked first. */
  function mark() {
    const chosen = ticks
      .filter(({ trace }) => held.ticked.includes(trace.id))
      .sort((one, other) => Date.parse(one.trace.started_at) - Date.parse(other.trace.started_at));
    for (const tick of ticks) {
      tick.box.checked = chosen.includes(tick);
      tick.box.disabled = chosen.length === 2 && !tick.box.checked;
      show(tick.letter, chosen.length === 2 && ["A, earlier", "B, later"][chosen.indexOf(tick)]);
    }
    compare.disabled = chosen.length !== 2;
    compare.onclick = () => location.assign(link(["traces", chosen[0].trace.id, "compare", chosen[1].trace.id]));
  }

  function tickFor(trace) {
    const onchange = () => {
      held.ticked = ticks.filter(({ box }) => box.checked).map((tick) => tick.trace.id);
      show(hint);
      mark();
    };
    const box = h("input", {
      type: "checkbox",
      "aria-label": `Choose the trace of ${clock(trace.started_at)}`,
      onchange,
    });
    return { trace, box, letter: h("strong") };
  }

  const list = panel((found) => {
    const kept = held.ticked.filter((id) => found.some((trace) => trace.id === id));
    if (kept.length < held.ticked.length)
      show(hint, "A trace that you ticked has gone, since only the newest are kept.");
    held.ticked = kept;
    ticks = found.map(tickFor).reverse();
    mark();
    return found.length
      ? table(COLUMNS, ticks.toReversed(), { held })
      : note('None yet. Trace the example, or send "trace": true.');
  });

  async function traceExample() {
    const { session } = (await get(route("meta"))).keeps_state ? await post(route("sessions", { method: null })) : {};
    await request(route("predict", { trace: true, session }), {
      method: "POST",
      body: await request(route("example")),
    });
    if (session) await request(address(["models", name, "sessions", session]), { method: "DELETE" });
    await read();
  }

  const load = (options) => get(route("traces", { version: null, method: null }), options);
  return card(
    null,
    actions(h("h2", {}, "Traces"), action("Trace the example", errors, traceExample, { class: "primary" }), compare),
    [errors, hint, follow(signal, load, (reply) => list.update(reply.traces)), list],
  );
}

const COLUMNS = [
  { title: "Compare", cell: ({ box, letter }) => h("span", { class: "actions" }, box, letter) },
  {
    title: "Started",
    cell: ({ trace }) => h("a", { href: link(["traces", trace.id]) }, clock(trace.started_at)),
    sortBy: ({ trace }) => trace.started_at,
  },
  { title: "Version", cell: ({ trace }) => trace.version },
  { title: "Method", cell: ({ trace }) => trace.method },
  { title: "Costliest", cell: ({ trace }) => trace.costliest_operator },
  { title: "Operators", number: true, cell: ({ trace }) => trace.operator_count },
  {
    title: "Time",
    number: true,
    cell: ({ trace }) => duration(trace.duration_us),
    sortBy: ({ trace }) => trace.duration_us,
  },
];
