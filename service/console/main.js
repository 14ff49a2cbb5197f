// Shows the view that the address names. A view is `async (route) => elements`, and lives until `route.signal` aborts.

import { card, errorLine, h, note, show } from "./dom.js";
import { keepReading, live, read } from "./live.js";
import { compareView } from "./views/compare.js";
import { memoryView } from "./views/memory.js";
import { modelView } from "./views/model.js";
import { modelsView } from "./views/models.js";
import { traceView } from "./views/trace.js";

const VIEWS = [
  [/^$/, modelsView],
  [/^memory$/, memoryView],
  [/^models\/([^/]+)(?:\/(try|traces|train))?$/, modelView],
  [/^traces\/([^/]+)$/, traceView],
  [/^traces\/([^/]+)\/compare\/([^/]+)$/, compareView],
];
const main = document.querySelector("main");
let current = null;

async function build(signal) {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [pattern, view] = VIEWS.find(([candidate]) => candidate.test(path)) ?? [];
  if (!view) throw new Error("There is no such view.");
  if (!live.history.length) await read();
  const parts = pattern
    .exec(path)
    .slice(1)
    .map((part = "") => decodeURIComponent(part));
  return view({ parts, query: Object.fromEntries(new URLSearchParams(query)), signal });
}

async function navigate(event) {
  current?.abort();
  const { signal } = (current = new AbortController());
  const section = location.hash === "#/memory" ? "#/memory" : "#/";
  for (const item of document.querySelectorAll("header nav a")) {
    item.ariaCurrent = item.getAttribute("href") === section ? "page" : null;
  }
  const waiting = setTimeout(() => signal.aborted || show(main, note("Loading…")), 300);
  const content = await build(signal).catch((error) =>
    card(
      "This view can't be shown",
      errorLine(error.message),
      h("p", {}, h("button", { onclick: navigate }, "Try again")),
    ),
  );
  clearTimeout(waiting);
  if (signal.aborted) return;
  show(main, content);
  document.title = [main.querySelector("h1")?.textContent, "modelpool"].filter(Boolean).join(" · ");
  if (event) main.focus({ preventScroll: true });
}

addEventListener("hashchange", navigate);
navigate();
keepReading();
