import { h, show } from "./dom.js";

const PAGE = 100;

/**
 * A column is `{ title, cell, number, sortBy }`, and can be sorted if it has `sortBy`.
 * Rows are drawn a page at a time, so that a long table costs no more than a short one.
 * With `wraps`, a narrow window shows each row as a block, in place of scrolling sideways.
 */
export function table(columns, rows, { sortedBy = null, wraps = false } = {}) {
  let descending = true;
  let shown = PAGE;
  const body = h("tbody");
  const more = h("button", { onclick: () => draw((shown *= 2)) });
  const kind = (column) => ({ class: column.number && "number" });
  const heads = columns.map((column) => {
    const sorter = column.sortBy && h("button", { class: "plain", onclick: () => sort(column) }, column.title);
    return h("th", { scope: "col", ...kind(column) }, sorter || column.title);
  });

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
    const page = (sortedBy ? rows.toSorted(order) : rows).slice(0, shown);
    const cell = (column, row) => h("td", { ...kind(column), "data-title": column.title }, column.cell(row));
    show(
      body,
      page.map((row) =>
        h(
          "tr",
          {},
          columns.map((column) => cell(column, row)),
        ),
      ),
    );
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
