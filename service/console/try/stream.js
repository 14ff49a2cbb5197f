// Shows a stream's results as they come.

import { link, request } from "../api.js";
import { actions, h, note, show } from "../dom.js";
import { clipped, counted, duration } from "../format.js";
import { parse } from "../json.js";

const MOST_SHOWN = 200;

/** Fills `card` until the stream ends, or `stopping` aborts. Generated text is joined, and other results are listed. */
export async function showStream(card, path, options, stopping) {
  const stop = h("button", { onclick: () => stopping.abort() }, "Stop");
  const [head, status] = [actions(h("h2", {}, "Outputs"), stop), note("Running…")];
  const [text, list] = [h("p", { class: "marked" }), h("div", { class: "stack" })];
  const started = performance.now();
  let [unread, count, first, end] = ["", 0, null, null];

  function take({ outputs, version }) {
    first ??= duration(1000 * (performance.now() - started));
    const isText = outputs.finish_reason && outputs.completion_tokens && outputs.text;
    count = isText ? outputs.completion_tokens[0] : count + 1;
    show(status, `Version ${version}, ${counted(count, isText ? "token" : "result")}, the first in ${first}`);
    if (isText && outputs.finish_reason[0] === "length") status.append("; cut at the most tokens");
    if (isText) return text.append(outputs.text[0]);
    list.append(h("pre", {}, clipped(JSON.stringify(outputs))));
    if (list.childElementCount > MOST_SHOWN) list.firstChild.remove();
  }

  function onText(piece) {
    const events = (unread + piece).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = parse(event.slice(event.indexOf("data: ") + 6));
      if (event.startsWith("event: ")) end = data;
      else take(data);
    }
  }

  show(card, head, status, text, list);
  try {
    await request(path, { ...options, signal: stopping.signal, onText });
  } catch (error) {
    if (!stopping.signal.aborted) throw error;
  } finally {
    stop.remove();
    if (!count) show(status, "No results");
  }
  if (stopping.signal.aborted) return status.append("; stopped");
  if (!end || end.error) throw new Error(end?.error ?? "The stream was cut off before its end.");
  if (end.trace_id) head.append(h("a", { href: link(["traces", end.trace_id]) }, "Open the trace"));
}
