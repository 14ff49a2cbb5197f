// The frame around one model's views: its name, version, method and tabs. It follows the server's versions.

import { address, get, link } from "../api.js";
import { actions, errorLine, h, note, show, state } from "../dom.js";
import { live, value, versionsOf, watch } from "../live.js";
import { follow, panel } from "../state.js";
import { reasons, versionLabel } from "./models.js";
import { overview } from "./overview.js";
import { releases } from "./releases.js";
import { traces } from "./traces.js";
import { train } from "./train.js";
import { tryIt } from "./try.js";

const TABS = {
  "": { title: "Overview", view: overview, isOfOneVersion: true },
  try: { title: "Try it", view: tryIt, isOfOneVersion: true },
  traces: { title: "Traces", view: traces },
  releases: { title: "Releases", view: releases },
  train: { title: "Fine-tune", view: train },
};

export function modelView({ parts: [name, tab], query: asked, signal }) {
  const { view, isOfOneVersion } = TABS[tab];
  let methods = [];

  /** What the address asks for, less a version that has gone. */
  const query = () => ({
    version: versionsOf(name).find((row) => row.version === asked.version)?.version,
    method: asked.method,
  });
  const tabLink = (to, changes) => link(["models", name, to].filter(Boolean), { ...query(), ...changes });

  const head = panel((rows, methodNames) => {
    const shown = rows.find((row) => row.version === asked.version) ?? rows[0];
    const versions = rows.filter((row) => row.version).map((row, index) => [row.version, versionLabel(row, index)]);
    const methodOptions = [["", "default"], ...methodNames.map((one) => [one, one])];
    const toVersion = (to) => tabLink(tab, { version: to });
    const versionOptions = [["", `default: ${rows[0]?.version}`], ...versions];
    const tabs = Object.entries(TABS).map(([to, { title }]) =>
      h("a", { href: tabLink(to), "aria-current": to === tab && "page" }, title),
    );
    return [
      actions(
        h("h1", {}, name),
        shown && state(shown.state),
        (isOfOneVersion || tab === "traces") &&
          versions.length > 0 &&
          chooser("Version", versionOptions, query().version ?? "", toVersion),
        methodNames.length > 1 &&
          chooser("Method", methodOptions, asked.method ?? "", (to) => tabLink(tab, { method: to })),
      ),
      shown && asked.version && !query().version && note(`Version ${asked.version} is no longer served.`),
      reasons(rows),
      h("nav", { "aria-label": "Model" }, tabs),
    ];
  });
  const drawHead = () => head.update(versionsOf(name), methods);
  drawHead();
  watch(signal, drawHead);
  const route = (last, more) => address(["models", name, last], { ...query(), ...more });
  if (!isOfOneVersion) return [head, view({ name, route, signal })];

  const content = oneVersion(name, query, signal, (meta, viewSignal) => {
    methods = Object.keys(meta.methods);
    drawHead();
    return view({ meta, query: query(), route, signal: viewSignal });
  });
  return [head, content];
}

/** Draws the view anew when another version answers, or the same one has been loaded again. */
function oneVersion(name, query, signal, draw) {
  const content = h("div", { class: "stack" });
  const row = () => versionsOf(name).find(({ version }) => version === query().version) ?? versionsOf(name)[0];
  let [life, drawn] = [null, null];

  // Not on an eviction, since asking for the metadata would load the model again.
  const changes = () => [row()?.version, row()?.state === "failed", value("loads_total", name), live.outages];
  const loadMeta = (options) => get(address(["models", name, "meta"], query()), options);

  /** A pipeline whose member has failed it is still loaded, and has its wiring to show. */
  function load(options) {
    if (row()?.state !== "failed") return loadMeta(options);
    return row().engine === "pipeline" ? loadMeta(options).catch(() => null) : null;
  }

  function take(meta) {
    const wanted = JSON.stringify(
      meta && [meta.version, meta.environment, meta.methods, meta.steps, meta.load, query()],
    );
    if (wanted === drawn) return;
    drawn = wanted;
    life?.abort();
    life = new AbortController();
    const failed = errorLine("This version can't answer until that is mended.");
    show(content, meta ? draw(meta, AbortSignal.any([signal, life.signal])) : failed);
  }

  return [follow(signal, load, take, changes), content];
}

function chooser(label, options, chosen, linkTo) {
  const onchange = ({ target }) => location.assign(linkTo(target.value));
  const items = options.map(([option, text]) => h("option", { value: option, selected: option === chosen }, text));
  return h("label", {}, label, h("select", { onchange }, items));
}
