import { link, request } from "../api.js";
import { bars } from "../charts.js";
import { action, actions, card, download, errorLine, h, note, show } from "../dom.js";
import { bytes, duration } from "../format.js";
import { parse, pretty } from "../json.js";
import { curl, python } from "../snippets.js";

const LARGEST_EDITED = 100_000;
const TYPES = { npy: "application/x-npy", npz: "application/x-npz" };

export async function tryIt({ meta, route }) {
  const errors = errorLine();
  const result = card("Outputs", note("Run the model to see its outputs. Ctrl+Enter runs it too."));
  const editor = h("textarea", { "aria-label": "Request body", spellcheck: "false" });
  const attached = h("div", { class: "actions" });
  const snippet = h("pre", { hidden: true, tabindex: 0 });
  const picker = h("input", { type: "file", hidden: true, onchange: () => attach(picker.files[0]) });
  let file = null;

  /** A file is sent as it is, in place of the editor's text. */
  function attach(chosen) {
    file = chosen;
    picker.value = "";
    editor.hidden = Boolean(file);
    show(
      attached,
      file && [
        h("p", {}, "Sending ", h("code", {}, file.name), `, ${bytes(file.size)}`),
        h("button", { onclick: () => attach(null) }, "Use the editor"),
      ],
    );
  }

  async function reset() {
    const example = await (await request(route("example"))).blob();
    const fits = example.size <= LARGEST_EDITED;
    editor.value = fits ? pretty(parse(await example.text())) : '{"inputs": {}}';
    attach(fits ? null : new File([example], "example.json"));
  }

  const type = () => TYPES[file?.name.split(".").at(-1).toLowerCase()] ?? "application/json";

  async function run(trace) {
    const started = performance.now();
    const options = { method: "POST", body: file ?? editor.value, headers: { "Content-Type": type() } };
    show(result, h("h2", {}, "Outputs"));
    const reply = await (await request(route("predict", { trace }), options)).blob();
    const taken = duration(1000 * (performance.now() - started));
    const { version, trace_id, outputs } = await summarise(reply);
    show(
      result,
      actions(
        h("h2", {}, "Outputs"),
        trace_id && h("a", { href: link(["traces", trace_id]) }, "Open the trace"),
        h("button", { onclick: () => download("reply.json", reply) }, "Download"),
      ),
      note(`Version ${version}, ${bytes(reply.size)} in ${taken}`),
      outputs.map((output) =>
        preview(
          output,
          meta.outputs.find(({ name }) => name === output.name),
        ),
      ),
    );
  }

  const copy = (write) => async () => {
    const url = new URL(route("predict"), location.href).href;
    snippet.textContent = write({ url, type: type(), text: editor.value, file: file?.name });
    snippet.hidden = false;
    await navigator.clipboard?.writeText(snippet.textContent); // plain HTTP has none, except on loopback
  };

  const runButton = action("Run", errors, () => run(false), { class: "primary" });
  const input = card(
    null,
    actions(
      h("h2", {}, "Request"),
      h("button", { onclick: () => picker.click() }, "Choose a file"),
      action("Reset", errors, reset),
    ),
    note("Edit the body, or drop a JSON, .npy or .npz file here."),
    [editor, attached, picker, errors],
    actions(
      runButton,
      action("Run with a trace", errors, () => run(true)),
      action("Copy as curl", errors, copy(curl)),
      action("Copy as Python", errors, copy(python)),
    ),
    snippet,
  );
  input.onkeydown = ({ key, ctrlKey, metaKey }) => void (key === "Enter" && (ctrlKey || metaKey) && runButton.click());
  takeDrops(input, attach);
  await reset().catch((error) => show(errors, error.message));
  return h("div", { class: "columns" }, input, result);
}

function takeDrops(element, take) {
  element.ondragover =
    element.ondragleave =
    element.ondrop =
      (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        element.classList.toggle("dropping", event.type === "dragover");
        if (event.type === "drop") take(event.dataTransfer.files[0]);
      };
}

/** In a worker, since a reply can be hundreds of megabytes. */
function summarise(reply) {
  const worker = new Worker(new URL("../summary.js", import.meta.url), { type: "module" });
  worker.postMessage(reply);
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data));
    worker.onerror = () => reject(new Error("The reply can't be read."));
  }).finally(() => worker.terminate());
}

function preview({ name, shape, text, chart, caption }, spec) {
  return h(
    "div",
    { class: "stack output" },
    h("h3", {}, name, " ", h("code", { class: "quiet" }, `${spec?.dtype ?? ""} [${shape.join(", ")}]`)),
    caption && note(caption),
    chart && bars(chart),
    (!chart || caption) && h("pre", { tabindex: 0 }, text),
  );
}
