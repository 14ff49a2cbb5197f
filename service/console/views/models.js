import { link } from "../api.js";
import { sparkline } from "../charts.js";
import { card, h, note, show, state, tiles } from "../dom.js";
import { bytes, duration, number, sum } from "../format.js";
import { live, recentRates, traffic, value, watch } from "../live.js";
import { table } from "../table.js";

const USUAL = ["ready", "unloaded"];

export function modelsView({ signal }) {
  const [totals, list] = [h("div"), card()];
  let listed = null;
  let updates = [];

  /** A cell that changes in place, so that a link in its row keeps the focus. */
  const changing = (content) => (model) => {
    const cell = h("span");
    const update = () => show(cell, content(model.name));
    updates.push(update);
    return update();
  };
  const columns = [
    { title: "Model", cell: ({ name }) => h("a", { href: link(["models", name]) }, name) },
    { title: "State", cell: ({ rows }) => [state(rows[0].state), rows.map(reason)] },
    {
      title: "Versions",
      cell: ({ rows }) =>
        rows
          .filter((row) => row.version)
          .map(versionLabel)
          .join(", "),
    },
    { title: "Engine", cell: ({ rows }) => rows[0].engine },
    { title: "Weights", number: true, cell: changing((name) => bytes(value("weights_bytes", name))) },
    { title: "Traffic", cell: changing((name) => sparkline(recentRates(name))) },
    { title: "Requests/s", number: true, cell: changing((name) => number(traffic(name).rate)) },
    { title: "Mean latency", number: true, cell: changing((name) => duration(traffic(name).latency)) },
    { title: "Queue", number: true, cell: changing((name) => number(traffic(name).queued)) },
    { title: "Batch", number: true, cell: changing((name) => number(traffic(name).batch)) },
  ];

  watch(signal, () => {
    const models = [...Map.groupBy(live.models, (row) => row.name)].map(([name, rows]) => ({ name, rows }));
    const ready = models.filter(({ rows }) => rows[0].state === "ready").length;
    show(
      totals,
      tiles([
        ["Ready", `${ready} of ${models.length}`],
        ["Requests a second", number(sum(models, ({ name }) => traffic(name).rate || 0))],
        ["Server memory", bytes(value("resident_bytes"))],
      ]),
    );
    if (listed === (listed = JSON.stringify(live.models))) return updates.forEach((update) => update());
    updates = [];
    show(
      list,
      models.length ? table(columns, models, { wraps: true }) : note("No model yet. Copy one into a served folder."),
    );
  });
  return [h("h1", {}, "Models"), totals, list];
}

export function versionLabel(row, index) {
  const remarks = [row.candidate && "candidate", index > 0 && !USUAL.includes(row.state) && row.state].filter(Boolean);
  return remarks.length ? `${row.version} (${remarks.join(", ")})` : row.version;
}

const reason = (row, index) =>
  (row.error || row.warning) &&
  h("p", { class: "error" }, index > 0 && `Version ${row.version}: `, row.error || row.warning);
