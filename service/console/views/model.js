// The frame around one model's views: its name, version, method and tabs.

import { address, get, link } from "../api.js";
import { actions, card, errorLine, h, state } from "../dom.js";
import { live, read } from "../live.js";
import { versionLabel } from "./models.js";
import { overview } from "./overview.js";
import { traces } from "./traces.js";
import { train } from "./train.js";
import { tryIt } from "./try.js";

const TABS = {
  "": ["Overview", overview],
  try: ["Try it", tryIt],
  traces: ["Traces", traces],
  train: ["Fine-tune", train],
};

export async function modelView({ parts: [name, tab], query: { version, method }, signal }) {
  const query = { version, method };
  const tabLink = (to, changes) => link(["models", name, to].filter(Boolean), { ...query, ...changes });
  const route = (last, more) => address(["models", name, last], { ...query, ...more });
  let meta = null;
  let content;
  try {
    meta = await get(route("meta"));
    content = await TABS[tab][1]({ meta, route, signal });
  } catch (error) {
    content = card(null, errorLine(error.message));
  }
  await read(); // asking for the metadata may have loaded the model
  const rows = live.models.filter((row) => row.name === name);
  const shown = rows.find((row) => row.version === (meta?.version ?? version)) ?? rows[0];
  const versions = rows.map((row, index) => [row.version, versionLabel(row, index)]).filter(([number]) => number);
  const methods = Object.keys(meta?.methods ?? {}).map((one) => [one, one]);
  const tabs = Object.entries(TABS).map(([to, [title]]) =>
    h("a", { href: tabLink(to), "aria-current": to === tab && "page" }, title),
  );
  return [
    actions(
      h("h1", {}, name),
      shown && state(shown.state),
      versions.length > 0 && chooser("Version", versions, shown.version, (to) => tabLink(tab, { version: to })),
      methods.length > 1 &&
        chooser("Method", [["", "default"], ...methods], method ?? "", (to) => tabLink(tab, { method: to })),
    ),
    h("nav", { "aria-label": "Model" }, tabs),
    content,
  ];
}

function chooser(label, options, chosen, linkTo) {
  const onchange = ({ target }) => (location.hash = linkTo(target.value));
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label", {}, label, h("select", { onchange }, items));
}
