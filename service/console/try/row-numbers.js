// The server counts a table's rows from 0. A spreadsheet counts from 1, with the title, the header and blank lines.

const RECORD = /((?:"[^"]*"|[^\r\n])*)(?:\r\n?|\n|$)/g;
const HEADER_SEARCH_LINES = 20;
const folded = (name) => name.normalize().replaceAll('"', "").trim().toLowerCase().replace(/\s+/g, "_");

/** A spreadsheet's number for each of the first `count` rows. With no CSV, the header is taken to be row 1. */
export async function rowNumbers(csv, columns, count) {
  if (!csv) return Array.from({ length: count }, (_, index) => index + 2);
  const records = [];
  let filled = 0;
  for (const [, record] of (await csv.text()).matchAll(RECORD)) {
    records.push(record);
    if (record.trim() && ++filled > count + HEADER_SEARCH_LINES) break;
  }
  const names = new Set(columns.map(({ name }) => folded(name)));
  const matches = records
    .slice(0, HEADER_SEARCH_LINES)
    .map((record) => record.split(/[,;\t]/).filter((cell) => names.has(folded(cell))).length);
  const header = matches.indexOf(Math.max(...matches));
  return records.flatMap((record, at) => (at > header && record.trim() ? [at + 1] : [])).slice(0, count);
}
