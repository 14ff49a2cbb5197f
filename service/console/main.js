// Shows the view that the address names. A view is `(route) => elements`, and lives until `route.signal` aborts.

import { takeKeyFromAddress } from "./api.js";
import { card, errorLine, show } from "./dom.js";
import { keepReading } from "./live.js";
import { compareView } from "./views/compare.js";
import { memoryView } from "./views/memory.js";
import { modelView } from "./views/model.js";
import { modelsView } from "./views/models.js";
import { traceView } from "./views/trace.js";

const VIEWS = [
  [/^$/, modelsView],
  [/^memory$/, memoryView],
  [/^models\/([^/]+)(?:\/(try|traces|releases|train))?$/, modelView],
  [/^traces\/([^/]+)$/, traceView],
  [/^traces\/([^/]+)\/compare\/([^/]+)$/, compareView],
];
const main = document.querySelector("main");
let current = null;

function build(signal) {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [pattern, view] = VIEWS.find(([candidate]) => candidate.test(path)) ?? [];
  if (!view || /%(?![\da-f]{2})/i.test(path)) return card(null, errorLine("There is no such view."));
  const [, ...parts] = pattern.exec(path).map((part = "") => decodeURIComponent(part));
  return view({ parts, query: Object.fromEntries(new URLSearchParams(query)), signal });
}

function navigate(event) {
  takeKeyFromAddress();
  current?.abort();
  current = new AbortController();
  const section = location.hash === "#/memory" ? "#/memory" : "#/";
  for (const item of document.querySelectorAll("header nav a")) {
    item.ariaCurrent = item.getAttribute("href") === section ? "page" : null;
  }
  show(main, build(current.signal));
  document.title = [main.querySelector("h1")?.textContent, "modelpool"].filter(Boolean).join(" · ");
  if (event) main.focus({ preventScroll: true });
}

// A file that is dropped beside its target would replace the page, and the drafts with it.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
addEventListener("hashchange", navigate);
navigate();
keepReading();
