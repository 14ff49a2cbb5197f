// Ways to write a request. A form takes `{ held, example, target, method, task }`, where `held` is its draft and `target`
// takes dropped files. It gives its `elements`, and a `request` that returns the body and how to `present` the reply.

import { actions, h, note } from "../dom.js";
import { filePicker } from "../fields.js";
import { pretty } from "../json.js";
import { bound } from "../state.js";
import { rowByRow, tensors } from "./outputs.js";
import { taskForms } from "./task-forms.js";

const JSON_TYPE = "application/json";
const TYPES = {
  npy: "application/x-npy",
  npz: "application/x-npz",
  csv: "text/csv",
  tsv: "text/csv",
  parquet: "application/vnd.apache.parquet",
  ...Object.fromEntries(["jpg", "jpeg", "png", "webp"].map((suffix) => [suffix, "image/*"])),
};
const typeOf = (file, otherwise) => TYPES[file.name.split(".").at(-1).toLowerCase()] ?? otherwise;

/** The forms that suit a method better than JSON does, each with its title. */
export function formsFor({ inputs }, task) {
  const isColumn = ({ kind, dtype, shape }) => kind === "tensor" && dtype !== "bytes" && String(shape) === "-1";
  const forTheTask = taskForms(inputs, task);
  if (forTheTask.length) return forTheTask;
  if (inputs.length === 1 && inputs[0].columns) return [["Table", tableForm]];
  const isTable = inputs.every(isColumn) && (inputs.length > 1 || inputs[0]?.nullable || inputs[0]?.dtype === "string");
  return isTable ? [["Table", tableForm]] : [];
}

export function jsonForm({ held, example, target }) {
  const start = example.inputs ? pretty({ inputs: example.inputs }) : '{"inputs": {}}';
  const editor = h("textarea", { "aria-label": "Request body", spellcheck: "false" });
  const isUntouched = held.text === held.start && held.file === held.startFile;
  if (isUntouched) Object.assign(held, { start, text: start, startFile: example.file, file: example.file });
  const onchange = (file) => {
    editor.hidden = Boolean(file);
  };
  return {
    elements: [
      note("Edit the body, or drop a JSON, .npy or .npz file here."),
      bound(editor, held, "text"),
      filePicker("Choose a file", held, target, { onchange }),
    ],
    request: ({ file, text } = held) => ({
      ...(file ? { file, type: typeOf(file, JSON_TYPE) } : { text, type: JSON_TYPE }),
      present: tensors,
    }),
  };
}

function tableForm({ held, example, target, method: { inputs } }) {
  const columns = inputs.flatMap((spec) =>
    (spec.columns ?? [spec.name]).map((name, at) => {
      const first = example.inputs?.[spec.name]?.[0];
      return { ...spec, name, sample: spec.columns ? first?.[at] : first };
    }),
  );
  const asText = (value) => (typeof value === "string" || value == null ? value : JSON.stringify(value));
  held.cells ??= Object.create(null);
  for (const { name, sample } of columns) held.cells[name] ??= asText(sample);
  const cell = ({ name, dtype }) =>
    h("label", { class: "stack" }, name, bound(h("input", { placeholder: dtype }), held.cells, name));
  const row = h("div", { class: "cells" }, columns.map(cell));
  const keep = h("label", {}, "Columns to keep", bound(h("input", { placeholder: "id" }), held, "keep"));
  const onchange = (file) => {
    row.hidden = Boolean(file);
    keep.hidden = !file;
  };

  function request({ file } = held) {
    const kept = (held.keep ?? "").split(",").map((name) => name.trim());
    if (file) return { file, type: typeOf(file, TYPES.csv), query: { keep: kept }, present: rowByRow };
    const record = Object.fromEntries(
      columns
        .map((column) => [column.name, typed(held.cells[column.name], column)])
        .filter(([, value]) => value !== undefined),
    );
    return { text: pretty({ dataframe_records: [record] }), type: JSON_TYPE, present: tensors };
  }

  const picker = filePicker("Choose a table", held, target, { accept: ".csv,.tsv,.parquet", onchange });
  return {
    elements: [note("Fill in a row, or drop a CSV or Parquet file here."), row, picker, actions(keep)],
    request,
  };
}

/** A number goes with the digits that were typed. Anything else goes as text, for the server to take or refuse. */
function typed(text, { dtype, optional, nullable }) {
  if (!text && optional) return undefined;
  if (!text) return dtype === "string" && !nullable ? "" : null;
  const plain = text
    .trim()
    .toLowerCase()
    .replace(/^(-?)0*(?=\d)/, "$1")
    .replace(/^(-?)\./, (_, sign) => `${sign}0.`);
  const isLiteral = /^(true|false|-?\d+(\.\d+)?(e[+-]?\d+)?)$/.test(plain);
  return dtype !== "string" && isLiteral ? JSON.rawJSON(plain) : text;
}
