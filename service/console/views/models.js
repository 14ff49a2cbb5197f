import { link } from "../api.js";
import { sparkline } from "../charts.js";
import { h, note, show, state, tiles } from "../dom.js";
import { bytes, duration, number, sum } from "../format.js";
import { live, recentRates, traffic, value, watch } from "../live.js";
import { panel } from "../state.js";
import { table } from "../table.js";

const USUAL = ["ready", "unloaded"];

export function modelsView({ signal }) {
  const totals = h("div");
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
    { title: "State", cell: ({ rows }) => state(rows[0].state) },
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

  const list = panel(
    (models) => {
      updates = [];
      if (!models.length) return note("No model yet. Copy one into a served folder.");
      return table(columns, models, { wraps: true, below: ({ rows }) => reasons(rows) });
    },
    { class: "card" },
  );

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
    list.update(models);
    for (const update of updates) update();
  });
  return [h("h1", {}, "Models"), totals, list];
}

export function versionLabel(row, index) {
  const remarks = [row.candidate && "candidate", index > 0 && !USUAL.includes(row.state) && row.state].filter(Boolean);
  return remarks.length ? `${row.version} (${remarks.join(", ")})` : row.version;
}

/** What is wrong with a model's versions, or holds them up. Something that they share is said once. */
export function reasons(rows) {
  const lines = rows.flatMap(({ version, error, warning, progress }, index) =>
    [error, warning, progress && `Installing its environment: ${progress}`]
      .filter(Boolean)
      .map((text) => ({ text, version: index > 0 && version, isError: text === error })),
  );
  return [...Map.groupBy(lines, ({ text }) => text).values()].map(([{ text, version, isError }]) =>
    h("p", { class: isError ? "error" : "warning" }, version && `Version ${version}: `, text),
  );
}
