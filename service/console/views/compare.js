import { link } from "../api.js";
import { legend } from "../charts.js";
import { actions, card, h, note } from "../dom.js";
import { duration, sum } from "../format.js";
import { byType, timeOf } from "../operators.js";
import { table } from "../table.js";
import { HELP, timeline, unitsOf } from "../timeline.js";
import { Viewport } from "../viewport.js";
import { describe, detailsCard, lengthOf, showDetails, withTraces } from "./trace.js";

export const compareView = (route) => withTraces(route, twoTraces);

function twoTraces(...traces) {
  const [viewport, units] = [new Viewport(Math.max(...traces.map(lengthOf))), unitsOf(...traces)];
  const details = detailsCard();
  const timelines = traces.map((trace, index) => [
    actions(h("a", { href: link(["traces", trace.id]) }, `${"AB"[index]}: ${trace.model}`), note(describe(trace))),
    timeline(trace, viewport, units, (span) => showDetails(details, span))[0],
  ]);
  const stages = traces.map((trace) => [
    ["total", lengthOf(trace)],
    ...trace.stages.map((one) => [one.name, timeOf(one)]),
  ]);
  const types = traces.map((trace) => byType(trace.operators).map(({ type, time }) => [type, time]));
  return [
    h("h1", {}, "Two traces"),
    note("B − A is how much longer B took than A."),
    card(null, actions(h("h2", {}, "On one scale"), legend(units), viewport.buttons()), timelines, note(HELP)),
    h(
      "div",
      { class: "with-side" },
      h(
        "div",
        { class: "stack" },
        card("Stages", sideBySide("Stage", stages)),
        card("Operators", sideBySide("Type", types, true)),
      ),
      details,
    ),
  ];
}

/** Each side is a list of `[name, microseconds]`. */
function sideBySide(title, sides, largestChangeFirst = false) {
  const totals = (side) =>
    [...Map.groupBy(side, ([name]) => name)].map(([name, all]) => [name, sum(all, ([, time]) => time)]);
  const [a, b] = sides.map((side) => new Map(totals(side)));
  const change = (name) => (b.get(name) ?? 0) - (a.get(name) ?? 0);
  const timeIn = (side, label) => ({
    title: label,
    number: true,
    cell: (name) => duration(side.get(name)),
    sortBy: (name) => side.get(name) ?? 0,
  });
  const difference = {
    title: "B − A",
    number: true,
    cell: (name) =>
      h("span", { class: change(name) > 0 ? "bad" : "good" }, change(name) > 0 && "+", duration(change(name))),
    sortBy: (name) => Math.abs(change(name)),
  };
  const columns = [{ title, cell: String, sortBy: String }, timeIn(a, "A"), timeIn(b, "B"), difference];
  return table(columns, [...new Set([...a.keys(), ...b.keys()])], { sortedBy: largestChangeFirst ? difference : null });
}
