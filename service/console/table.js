import { h, show } from "./dom.js";

const PAGE = 100;

/**
 * A column is `{ title, cell, number, sortBy }`, and can be sorted if it has `sortBy`.
 * Rows are drawn a page at a time, so that a long table costs no more than a short one.
 * With `wraps`, a narrow window shows each row as a block, in place of scrolling sideways.
 * `below` gives a row's elements that take the table's whole width.
 * A table that is drawn again keeps the user's sort and length, if it is given the same `held`.
 */
export function table(columns, rows, { sortedBy = null, wraps = false, below = () => [], held = {} } = {}) {
  let { descending = true, shown = PAGE } = held;
  sortedBy = columns.find(({ title }) => title === held.sortedBy) ?? sortedBy;
  const body = h("tbody");
  const more = h("button", { onclick: showMore });
  const kind = (column) => ({ class: column.number && "number" });
  const heads = columns.map((column) => {
    const sorter = column.sortBy && h("button", { class: "plain", onclick: () => sort(column) }, column.title);
    return h("th", { scope: "col", ...kind(column) }, sorter || column.title);
  });

  function showMore() {
    shown *= 2;
    draw();
  }

  function sort(column) {
    descending = column === sortedBy ? !descending : Boolean(column.number);
    sortedBy = column;
    draw();
  }

  function order(one, other) {
    const [a, b] = [sortedBy.sortBy(one), sortedBy.sortBy(other)];
    return (descending ? -1 : 1) * ((a > b) - (a < b));
  }

  function draw() {
    Object.assign(held, { descending, shown, sortedBy: sortedBy?.title });
    const page = (sortedBy ? rows.toSorted(order) : rows).slice(0, shown);
    const cell = (column, row) => h("td", { ...kind(column), "data-title": column.title }, column.cell(row));
    const wide = (elements) =>
      elements.length > 0 && h("tr", { class: "below" }, h("td", { colspan: columns.length }, elements));
    const line = (row) => [
      h(
        "tr",
        {},
        columns.map((column) => cell(column, row)),
      ),
      wide(below(row)),
    ];
    show(body, page.map(line));
    heads.forEach((head, index) => {
      head.ariaSort = columns[index] === sortedBy ? (descending ? "descending" : "ascending") : null;
    });
    more.hidden = shown >= rows.length;
    more.textContent = `Show more (${page.length} of ${rows.length})`;
  }

  draw();
  const head = h("thead", {}, h("tr", {}, heads));
  return h("div", { class: "scroll" }, h("table", { class: wraps && "wraps" }, head, body), more);
}
