// Tables of a plan's or a trace's operators.

import { share } from "./charts.js";
import { actions, h, note, show } from "./dom.js";
import { counted, duration, sum } from "./format.js";
import { table } from "./table.js";

export const timeOf = (span) => span.end_us - span.start_us;
export const unitOf = (operator) => operator.preferred_compute_unit ?? "unknown";

export function byType(operators) {
  return [...Map.groupBy(operators, (operator) => operator.operator_name)].map(([type, members]) => ({
    type,
    count: members.length,
    units: [...new Set(members.map(unitOf))].join(", "),
    time: sum(members, timeOf),
    cost: members[0].estimated_cost == null ? null : sum(members, (operator) => operator.estimated_cost),
    operator: members.reduce((slowest, one) => (timeOf(one) > timeOf(slowest) ? one : slowest)),
  }));
}

/** `select` is for a trace, whose operators have times. A type stands for its slowest operator. */
export function operatorTable(operators, select) {
  const plain = (title, key, more) => ({ title, cell: (row) => row[key], sortBy: (row) => row[key], ...more });
  const selectable = (row) => h("button", { class: "plain", onclick: () => select(row.operator) }, row.type);
  const type = plain("Operator", "type", select && { cell: selectable });
  const time = select && plain("Time", "time", { number: true, cell: (row) => duration(row.time) });
  const cost = plain("Share", "cost", { number: true, cell: (row) => share(row.cost) });
  const unit = plain("Unit", "units");
  const grouped = h("input", { type: "checkbox", checked: true, onchange: draw });
  const holder = h("div");

  function draw() {
    const [rows, columns] = grouped.checked
      ? [byType(operators), [type, plain("Count", "count", { number: true }), unit, time, cost]]
      : [operators.map(single), [plain("#", "order"), type, plain("Node", "node"), unit, time, cost]];
    show(holder, table(columns.filter(Boolean), rows, { sortedBy: grouped.checked || select ? cost : null }));
  }

  draw();
  return [actions(h("label", {}, grouped, "Group by type"), note(counted(operators.length, "operator"))), holder];
}

const single = (operator, index) => ({
  order: index + 1,
  type: operator.operator_name,
  node: operator.node_name || operator.output_names?.join(", ") || "",
  units: unitOf(operator),
  time: timeOf(operator),
  cost: operator.estimated_cost,
  operator,
});
