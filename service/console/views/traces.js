import { get, link, request } from "../api.js";
import { action, actions, card, errorLine, h, note, show } from "../dom.js";
import { clock, duration } from "../format.js";
import { table } from "../table.js";

export async function traces({ route }) {
  const [errors, list] = [errorLine(), h("div")];
  const chosen = new Set();
  const compare = h("button", { disabled: true }, "Compare two");
  compare.onclick = () => (location.hash = link(["traces", [...chosen][0], "compare", [...chosen][1]]));

  function checkbox({ id, started_at }) {
    const onchange = ({ target }) => {
      chosen[target.checked ? "add" : "delete"](id);
      compare.disabled = chosen.size !== 2;
    };
    return h("input", {
      type: "checkbox",
      "aria-label": `Choose the trace of ${clock(started_at)}`,
      checked: chosen.has(id),
      onchange,
    });
  }

  const columns = [
    { title: "Choose", cell: checkbox },
    {
      title: "Started",
      cell: (one) => h("a", { href: link(["traces", one.id]) }, clock(one.started_at)),
      sortBy: (one) => one.started_at,
    },
    { title: "Version", cell: (one) => one.version },
    { title: "Method", cell: (one) => one.method },
    { title: "Costliest", cell: (one) => one.costliest_operator },
    { title: "Operators", number: true, cell: (one) => one.operator_count },
    { title: "Time", number: true, cell: (one) => duration(one.duration_us), sortBy: (one) => one.duration_us },
  ];

  async function refresh() {
    const found = (await get(route("traces", { version: null }))).traces;
    show(list, found.length ? table(columns, found) : note('None yet. Trace the example, or send "trace": true.'));
  }

  async function traceExample() {
    const body = await (await request(route("example"))).blob();
    await (await request(route("predict", { trace: true }), { method: "POST", body })).blob();
    await refresh();
  }

  await refresh();
  const buttons = [
    action("Trace the example", errors, traceExample, { class: "primary" }),
    compare,
    action("Refresh", errors, refresh),
  ];
  return card(null, actions(h("h2", {}, "Traces"), buttons), errors, list);
}
