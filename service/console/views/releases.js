// Releasing a version: push it, compare it on live traffic, and promote it or roll it back.

import { address, get, link, post, request } from "../api.js";
import { action, actions, card, errorLine, facts, h, note, state, tiles } from "../dom.js";
import { filePicker, numberField, uploader } from "../fields.js";
import { duration, number } from "../format.js";
import { read, versionsOf } from "../live.js";
import { draft, follow, panel } from "../state.js";
import { table } from "../table.js";

/** Promotes a candidate, or starts its canary. If its changes would break callers, it lists them and asks. */
export async function letAnswer(name, version, how, query) {
  const send = (force) => post(address(["models", name, "versions", version, how], { ...query, force }));
  try {
    await send();
  } catch (error) {
    if (error.status !== 409) throw error;
    const { candidates } = await get(address(["models", name, "candidates"]));
    const { needs_force, changes } = candidates.find((one) => one.version === version) ?? {};
    if (!needs_force) throw error;
    const list = changes.map((change) => `• ${change}`).join("\n");
    if (!confirm(`Version ${version} would break the default's callers:\n\n${list}\n\nGo ahead?`)) throw error;
    await send(true);
  }
}

export function releases({ name, signal }) {
  const [held, errors] = [draft(["releases", name], { shadow: "100", canary: "10" }), errorLine()];

  /** A button that changes the model's versions. If there is a `warning`, it asks first. */
  const change = (label, route, { warning, method = "POST", query, answers, ...attributes } = {}) => {
    const work = async () => {
      if (warning && !confirm(warning)) return;
      if (answers) await letAnswer(name, ...route.slice(1), query?.());
      else await request(address(["models", name, ...route], query?.()), { method });
      await read();
    };
    return action(label, errors, work, attributes);
  };

  const versions = panel((rows, served) => rows.map((row) => versionCard(row, served, held, change)));
  const [trialHead, figures] = [panel(trialTitle), panel(comparison)];
  const [trial, push] = [card(null, trialHead, figures), panel((refusal) => pushCard(name, held, refusal))];
  trial.hidden = true;

  function trialTitle(version, mode, share) {
    const title = `Version ${version} ${mode === "shadow" ? "shadows" : "answers"} ${number(100 * share)}% of requests`;
    const end = change("End the trial", ["versions", version, mode], { query: () => ({ share: 0 }) });
    return actions(h("h2", {}, title), end);
  }

  function take(release) {
    trial.hidden = !release.trial;
    if (release.trial) {
      trialHead.update(release.trial.version, release.trial.mode, release.trial.share);
      figures.update(release.trial);
    }
    const rows = versionsOf(name).filter((row) => row.version);
    // Whether a candidate is loaded changes by itself, and must not take the focus from its card.
    const lasting = rows.map(({ version, candidate, state }) => ({
      name,
      version,
      candidate,
      failed: state === "failed",
    }));
    versions.update(lasting, { version: release.default, canChange: !release.refusal });
    push.update(release.refusal);
  }

  const load = (options) => get(address(["models", name, "release"]), options);
  return [follow(signal, load, take), errors, trial, versions, push];
}

function versionCard({ name, version, candidate, failed }, served, held, change) {
  const isDefault = version === served.version;
  const title = candidate ? `Candidate ${version}` : `Version ${version}${isDefault ? ", the default" : ""}`;
  const trial = (label, mode) => {
    const field = numberField(`${label} share, %`, held, mode);
    const query = () => {
      const share = field.read();
      if (!(share > 0 && share <= 100)) throw new Error(`${label} share: give a percentage above 0, up to 100.`);
      return { share: share / 100 };
    };
    return actions(change(label, ["versions", version, mode], { query, answers: mode === "canary" }), field);
  };
  const rollBack = {
    warning: `Withdraw version ${version}? If there is an earlier one, it will answer.`,
    query: () => ({ from: version }),
  };
  const discard = { method: "DELETE", warning: `Delete the files of candidate ${version}?` };
  return card(
    null,
    actions(
      h("h2", {}, title),
      failed ? state("failed") : h("a", { href: link(["models", name, "try"], { version }) }, "Try this version"),
      isDefault && served.canChange && change("Roll back", ["rollback"], rollBack),
      candidate && change("Promote", ["versions", version, "promote"], { class: "primary", answers: true }),
      candidate && change("Discard", ["candidates", version], discard),
    ),
    candidate && !failed && [trial("Shadow", "shadow"), trial("Canary", "canary")],
  );
}

function comparison({ mode, outputs, worst, error, latency_ms, ...counts }) {
  const shown = mode === "shadow" ? ["compared", "differed", "failed", "skipped"] : ["answered", "failed"];
  const latency = (side) =>
    latency_ms[side] && `p50 ${duration(1000 * latency_ms[side].p50)}, p99 ${duration(1000 * latency_ms[side].p99)}`;
  const figure = (title, key) => ({ title, number: true, cell: ([, output]) => number(output[key]) });
  const changed = ([, { labels, labels_changed }]) => (labels == null ? "–" : `${labels_changed} of ${labels}`);
  const columns = [
    { title: "Output", cell: ([name]) => name },
    { title: "Differed", number: true, cell: ([, { differed }]) => String(differed) },
    figure("Largest difference", "largest_difference"),
    figure("Mean difference", "mean_difference"),
    { title: "Labels changed", number: true, cell: changed },
    { title: "Least cosine", number: true, cell: ([, { least_cosine }]) => least_cosine?.toFixed(6) ?? "–" },
  ];
  return [
    tiles(shown.map((key) => [key, String(counts[key])])),
    error && errorLine(`The candidate's last failure: ${error}`),
    Object.keys(outputs).length > 0 && table(columns, Object.entries(outputs), { wraps: true }),
    facts([
      ["The default's runs", latency("default")],
      ["The candidate's runs", latency("candidate")],
      ["The default's failures", String(counts.default_failed)],
      ["Requests that differed most", worst.length ? h("code", {}, worst.join(", ")) : null],
    ]),
    note(mode === "canary" && "A canary's answers are not compared. ", "The figures are this replica's."),
  ];
}

function pushCard(name, held, refusal) {
  if (refusal) return card("No version can be pushed here", h("p", {}, refusal));
  const element = card();
  const filename = () => (/\.tar$/i.test(held.file.name) ? null : held.file.name);
  const route = () => address(["models", name, "versions"], { filename: filename() });
  const picker = filePicker("Choose a model", held, element);
  const done = ({ version }) => {
    picker.choose(null);
    return `The last push made version ${version}.`;
  };
  element.append(
    h("h2", {}, "Push a version"),
    note("Drop a model's file here, or a .tar of its folder. It answers no caller until you let it."),
    picker,
    ...uploader("Push", held, route, { checking: "Giving it a trial run…", done }),
  );
  return element;
}
