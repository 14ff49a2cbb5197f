import { address, link, post, request } from "../api.js";
import { action, actions, card, download, errorLine, h, note, show } from "../dom.js";
import { bytes, clipped, duration } from "../format.js";
import { parse } from "../json.js";
import { draft, follow, once } from "../state.js";
import { formsFor, jsonForm } from "../try/forms.js";
import { csvOf, readReply } from "../try/outputs.js";
import { copyText, curl, python } from "../try/snippets.js";
import { showStream } from "../try/stream.js";

const LARGEST_EDITED = 100_000;

export function tryIt({ meta, query, route, signal }) {
  const name = query.method;
  const method = meta.methods[name] ?? meta;
  const held = draft(["try", meta.name, name], { forms: {}, runs: 0, errors: errorLine() });
  const holder = h("div", { class: "columns" });

  async function loadExample(options) {
    const body = await request(route("example", { method: name }), options);
    if (body.size <= LARGEST_EDITED) return parse(await body.text());
    const from = new URL(route("example", { method: name }), location.href).href;
    return { file: Object.assign(new File([body], "The example"), { from }) };
  }

  function take(example) {
    const task = method.inputs[0]?.name === meta.inputs[0]?.name && meta.task; // a task is the default method
    held.result ??= card("Outputs", note("Run the model to see its outputs. Ctrl+Enter runs it too."));
    const routeFor = (more) => route("predict", { method: name, ...more });
    show(holder, requestCard({ example, method, task, meta }, held, routeFor), held.result);
  }

  return [follow(signal, loadExample, take, once), holder];
}

function requestCard(model, held, routeFor) {
  const forms = [...formsFor(model.method, model.task), ["JSON", jsonForm]];
  const [element, errors, snippet] = [card(), held.errors, h("div", { class: "stack" })];
  let form = null;

  function open(title) {
    if (held.chosen !== title || !held.forms[title]) markAsOld();
    held.chosen = title;
    held.forms[title] ??= {};
    element.ondrop = element.ondragover = null;
    form = new Map(forms).get(title)({ ...model, held: held.forms[title], target: element });
    const tab = ([other]) =>
      h("button", { "aria-pressed": String(other === title), onclick: () => open(other) }, other);
    const reset = () => {
      delete held.forms[title];
      open(title);
    };
    const head = actions(h("h2", {}, "Request"), forms.length > 1 && forms.map(tab), action("Reset", errors, reset));
    const hadFocus = element.contains(document.activeElement);
    show(element, head, form.elements, show(errors), buttons, show(snippet));
    if (hadFocus) head.querySelector('[aria-pressed="true"], button:only-of-type').focus();
  }

  /** A model that keeps state is tried in one session, until the user asks for another. */
  async function session() {
    const { name, version } = model.meta;
    if (!model.method.keeps_state) return null;
    if (held.session?.version !== version)
      held.session = await post(address(["models", name, "sessions"], { version }));
    return held.session.session;
  }

  async function forget() {
    const [old, { name }] = [held.session, model.meta];
    held.session = null;
    show(held.result, h("h2", {}, "Outputs"), note("The next run starts with no state."));
    if (old) await request(address(["models", name, "sessions", old.session]), { method: "DELETE" }).catch(() => {});
  }

  /** The outputs stay in sight, but must not be taken for those of what the form now holds. */
  function markAsOld() {
    if (!held.runs || held.result.classList.contains("old")) return;
    held.result.classList.add("old");
    held.result.prepend(h("p", { class: "warning" }, "The inputs have changed since this run."));
  }

  async function run(trace) {
    const [number, waiting, outputs] = [++held.runs, note("Running…"), h("div", { class: "stack" })];
    held.stopping?.abort();
    held.result.classList.remove("old");
    show(held.result, show(outputs, h("h2", {}, "Outputs")));
    const [{ file, text, type, query, ...showing }, started] = [form.request(), performance.now()];
    const path = routeFor({ trace, session: await session(), ...query });
    const options = { method: "POST", body: file ?? text, type };
    if (model.method.streams) {
      held.stopping = new AbortController();
      return showStream(outputs, path, options, held.stopping).catch(failWith(showing));
    }
    outputs.append(waiting);
    try {
      await showReply(outputs, await request(path, options), performance.now() - started, showing);
    } catch (error) {
      waiting.remove();
      if (number === held.runs) await failWith(showing)(error);
    }
  }

  const failWith = (showing) => async (error) => {
    if (!held.session || !/^unknown session|session has ended/.test(error.message)) {
      throw new Error((await showing.explain?.(error.message)) ?? error.message);
    }
    held.session = null;
    throw new Error(
      `${error.status === 404 ? "The session has ended" : error.message}. The next run starts with no state.`,
    );
  };

  async function showReply(place, reply, milliseconds, { present, mostRows, csv }) {
    const { version, trace_id, outputs, truncated, members } = await readReply(reply, model.method.outputs, mostRows);
    const used = Object.entries(members ?? {}).map(([name, own]) => `, ${name} ${own}`);
    const failures = errorLine();
    const saveCsv = async () => download("results.csv", await csvOf(reply, model.method.outputs, csv));
    show(
      place,
      actions(
        h("h2", {}, "Outputs"),
        trace_id && h("a", { href: link(["traces", trace_id]) }, "Open the trace"),
        h("button", { onclick: () => download("reply.json", reply) }, "Download"),
        csv && action("Download as CSV", failures, saveCsv),
      ),
      failures,
      note(`Version ${version}`, used, `, ${bytes(reply.size)} in ${duration(1000 * milliseconds)}`),
      truncated && note(`These texts were cut to the model's length: ${truncated.map((row) => row + 1).join(", ")}.`),
      await present(outputs),
    );
  }

  function copyButton(language, write) {
    const label = `Copy as ${language}`;
    const button = action(label, errors, async () => {
      const { file, query, ...body } = form.request();
      const code = write({
        ...body,
        file,
        from: file?.from,
        url: new URL(routeFor({ session: await session(), ...query }), location.href).href,
      });
      const place = file && !file.from && note(`Run it in the folder that holds ${file.name}.`);
      show(snippet, place, h("pre", { tabindex: 0 }, clipped(code, 20_000)));
      await copyText(code);
      show(button, "Copied");
      setTimeout(() => show(button, label), 2000);
    });
    return button;
  }

  const runButton = action("Run", errors, () => run(false), { class: "primary" });
  const traceButton = action("Run with a trace", errors, () => run(true));
  const anew = model.method.keeps_state && action("New session", errors, forget);
  const buttons = actions(runButton, traceButton, anew, copyButton("curl", curl), copyButton("Python", python));
  element.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) runButton.click();
  };
  element.addEventListener("input", () => {
    show(snippet);
    markAsOld();
  });
  open(new Map(forms).has(held.chosen) ? held.chosen : forms[0][0]);
  return element;
}
