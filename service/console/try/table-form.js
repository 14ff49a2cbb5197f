// The form for a model that takes a table: one row that is typed, or a file. `forms.js` says what a form is.

import { actions, h, note } from "../dom.js";
import { choiceField, filePicker } from "../fields.js";
import { exact, pretty } from "../json.js";
import { bound } from "../state.js";
import { CSV_TYPE, JSON_TYPE, typeOf } from "./file-types.js";
import { rowByRow, tensors } from "./outputs.js";
import { rowNumbers } from "./row-numbers.js";

const MARKS = [
  ["", "as the numbers show"],
  [".", "point"],
  [",", "comma"],
];
const EXTRA = [
  ["", "are an error"],
  ["keep", "are kept"],
  ["ignore", "are ignored"],
];
const EMPTY = [
  ["", "a missing value"],
  ["text", "an empty text"],
];

/** The server's advice names options of its API. */
const inOurWords = (message) =>
  message
    .replace(/add decimal=\. or decimal=, to the query.*/, "choose the decimal mark")
    .replace('name it in "keep"', "name it in “Columns to keep”, or choose what to do with other columns");

export function tableForm({ held, example, target, method: { inputs } }) {
  const columns = inputs.flatMap((spec) =>
    (spec.columns ?? [spec.name]).map((name, at) => {
      const first = example.inputs?.[spec.name]?.[0];
      return { ...spec, name, sample: spec.columns ? first?.[at] : first };
    }),
  );
  held.cells ??= Object.create(null);
  for (const { name, sample } of columns) held.cells[name] ??= sample == null ? sample : exact(sample);

  function cell({ name, dtype, stored_type, categories }, at) {
    const list = categories && `categories-${at}`;
    const input = bound(h("input", { placeholder: stored_type ?? dtype, list }), held.cells, name);
    const options = categories?.map((one) => h("option", { value: exact(one) }));
    return h("label", { class: "stack" }, name, input, list && h("datalist", { id: list }, options));
  }

  const hasText = columns.some(({ dtype, nullable }) => dtype === "string" && nullable);
  const empty = hasText && actions(choiceField("An empty text cell is", held, "empty", EMPTY));
  const row = h("div", { class: "stack" }, h("div", { class: "cells" }, columns.map(cell)), empty);
  const ofAFile = actions(
    h("label", {}, "Columns to keep", bound(h("input", { placeholder: "id" }), held, "keep")),
    choiceField("Other columns", held, "extra", EXTRA),
  );
  const onchange = (file) => {
    row.hidden = Boolean(file);
    ofAFile.hidden = !file;
  };

  function fileRequest({ file, keep = "", extra, decimal }) {
    const query = { keep: keep.split(",").map((name) => name.trim()), extra_columns: extra, decimal };
    const type = typeOf(file, CSV_TYPE);
    const numbers = (count) => rowNumbers(type === CSV_TYPE && file, columns, count);
    async function explain(message) {
      const [, index] = /^row (\d+)/.exec(message) ?? [];
      return inOurWords(index ? message.replace(index, (await numbers(Number(index) + 1)).at(-1)) : message);
    }
    return {
      file,
      type,
      query,
      explain,
      csv: { decimal },
      present: async (outputs) => rowByRow(outputs, { numbers: await numbers(100) }),
    };
  }

  function request() {
    if (held.file) return fileRequest(held);
    const cells = columns.map((column) => [column.name, typed(held.cells[column.name], column, held)]);
    const text = pretty({ dataframe_records: [Object.fromEntries(cells.filter(([, value]) => value !== undefined))] });
    const explain = (message) =>
      message.replace(/^row 0, /, "").replace(/got "-?\d+,\d+"$/, "$&; set the decimal mark to comma");
    return { text, type: JSON_TYPE, explain, csv: { decimal: held.decimal }, present: tensors };
  }

  const picker = filePicker("Choose a table", held, target, { accept: ".csv,.tsv,.parquet", onchange });
  const mark = actions(choiceField("Decimal mark", held, "decimal", MARKS));
  return {
    elements: [note("Fill in a row, or drop a CSV or Parquet file here."), row, picker, ofAFile, mark],
    request,
  };
}

/** A number goes with the digits that were typed. Anything else goes as text, for the server to take or refuse. */
function typed(text, { dtype, optional, nullable }, { decimal, empty }) {
  if (!text && dtype === "string" && (empty || !(nullable || optional))) return "";
  if (!text) return optional ? undefined : null;
  if (dtype === "string" || (decimal === "," && text.includes("."))) return text;
  const plain = text
    .trim()
    .toLowerCase()
    .replace(decimal || ".", ".")
    .replace(/^(-?)0*(?=\d)/, "$1")
    .replace(/^(-?)\./, (_, sign) => `${sign}0.`);
  return /^(true|false|-?\d+(\.\d+)?(e[+-]?\d+)?)$/.test(plain) ? JSON.rawJSON(plain) : text;
}
