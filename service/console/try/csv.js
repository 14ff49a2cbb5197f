// A reply's outputs as CSV, with a column for each class, as the server itself writes them.

import { exact, isRecord } from "../json.js";

const A_FORMULA = /^(?![-+]?[\d.,]+(?:e[-+]?\d+)?$)(\s*[-=+@]|[\t\r])/i;

/** With a decimal comma, semicolons separate the cells, as spreadsheets then expect. */
export function asCsv(outputs, classes, decimal) {
  const columns = Object.entries(outputs).flatMap(([name, rows]) => {
    if (!Array.isArray(rows) || rows.length !== Object.values(outputs)[0].length) {
      throw new Error(`"${name}" doesn't have a value for each row.`);
    }
    const keys = keysOf(rows);
    if (!keys) return [[name, ...rows]];
    return keys.map((key) => [
      `${name}_${isRecord(rows[0]) ? key : (classes[name]?.[key] ?? key)}`,
      ...rows.map((row) => row[key]),
    ]);
  });

  function cell(value) {
    if (typeof value === "number") return String(value).replace(".", decimal || ".");
    if (JSON.isRawJSON(value)) return exact(value);
    const text = typeof value === "string" ? value : value === null ? "" : JSON.stringify(value);
    const safe = A_FORMULA.test(text) ? `'${text}` : text; // or a spreadsheet would run it
    return /[",;\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  }

  const line = (_, row) => columns.map((column) => cell(column[row])).join(decimal === "," ? ";" : ",");
  return `\ufeff${columns[0].map(line).join("\r\n")}\r\n`;
}

/** The places of a row's several values, if every row has the same. */
function keysOf(rows) {
  const keys = (row) => (Array.isArray(row) || isRecord(row) ? Object.keys(row) : []);
  const first = keys(rows[0]);
  return first.length && rows.every((row) => String(keys(row)) === String(first)) ? first : null;
}
