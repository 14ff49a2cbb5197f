// Ways to write a request. A form takes `{ held, example, target, method, task }`, where `held` is its draft and `target`
// takes dropped files. It gives its `elements`, and a `request` that returns the body and how to `present` the reply.
// That may also say how to `explain` an error, how to write a `csv`, and the `mostRows` to read.

import { h, note } from "../dom.js";
import { filePicker } from "../fields.js";
import { pretty } from "../json.js";
import { bound } from "../state.js";
import { JSON_TYPE, typeOf } from "./file-types.js";
import { tensors } from "./outputs.js";
import { tableForm } from "./table-form.js";
import { taskForms } from "./task-forms.js";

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
