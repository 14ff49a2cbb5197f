// Controls that several views have. Each keeps its value in a draft.

import { post } from "./api.js";
import { action, actions, errorLine, h, show } from "./dom.js";
import { bytes } from "./format.js";
import { read } from "./live.js";
import { bound } from "./state.js";

/** It is a text field, since a browser's number field reads 0,01 as 1. Its `read` gives null if it is empty. */
export function numberField(label, held, name, placeholder) {
  const input = bound(h("input", { class: "short", inputmode: "decimal", placeholder }), held, name);
  const field = h("label", {}, label, input);
  field.read = () => {
    const text = input.value.trim();
    if (!text) return null;
    if (/^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text)) return Number(text);
    throw new Error(`${label}: "${text}" is not a number. Use digits and a decimal point, as in 0.01.`);
  };
  return field;
}

/** Options are `[value, text]`. */
export function choiceField(label, held, name, options) {
  held[name] ??= options[0][0];
  const items = options.map(([value, text]) => h("option", { value }, text));
  return h("label", {}, label, bound(h("select", {}, items), held, name));
}

/** Keeps a file that is chosen, or dropped on `target`, as `held.file`. */
export function filePicker(label, held, target, { accept, onchange } = {}) {
  const input = h("input", { type: "file", accept, hidden: true, "aria-label": label });
  const element = actions();

  function choose(file) {
    if (file !== held.file) element.dispatchEvent(new Event("input", { bubbles: true }));
    held.file = file;
    input.value = ""; // or the same file could not be chosen again
    show(
      element,
      input,
      h("button", { onclick: () => input.click() }, label),
      file && h("p", {}, h("code", {}, file.name), `, ${bytes(file.size)}`),
      file && h("button", { onclick: () => choose(null) }, "Remove"),
    );
    onchange?.(file);
  }

  function drag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    target.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") choose(event.dataTransfer.files[0]);
  }

  input.onchange = () => choose(input.files[0]);
  Object.assign(target, { ondragover: drag, ondragleave: drag, ondrop: drag });
  choose(held.file);
  return Object.assign(element, { choose });
}

/**
 * A button that posts `held.file` to `route()`, with its progress and Cancel. The upload goes on while another view is
 * open. `checking` says what the server does once it has the file. Unless `stopsChecking`, Cancel then goes away.
 */
export function uploader(label, held, route, { checking, stopsChecking, done }) {
  held.upload ??= { errors: errorLine(), progress: h("div", { class: "stack" }), isBusy: false };
  const { upload } = held;

  async function start() {
    if (upload.isBusy) return;
    if (!held.file) throw new Error("Choose a file first.");
    const [path, cancelling, words] = [route(), new AbortController(), h("span", { role: "status" })];
    const bar = h("progress", { "aria-label": "Upload" });
    const cancel = h("button", { onclick: () => cancelling.abort(new Error("Cancelled.")) }, "Cancel");
    const onProgress = (sent, total) => {
      const isSent = sent >= total;
      show(words, isSent ? checking : `Uploading: ${bytes(sent)} of ${bytes(total)}`);
      if (isSent) bar.removeAttribute("value");
      else bar.value = sent / total;
      cancel.hidden = isSent && !stopsChecking;
    };
    onProgress(0, held.file.size);
    show(upload.progress, actions(words, cancel), bar);
    upload.isBusy = true;
    try {
      const options = { body: held.file, type: "application/octet-stream", signal: cancelling.signal, onProgress };
      const reply = await post(path, options);
      show(upload.progress, done && h("p", { role: "status" }, done(reply)));
    } catch (error) {
      show(upload.progress);
      throw error;
    } finally {
      upload.isBusy = false;
    }
    await read();
  }

  return [actions(action(label, upload.errors, start, { class: "primary" })), upload.progress, upload.errors];
}
