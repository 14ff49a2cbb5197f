// Releasing a version: push it, compare it on live traffic, and promote it or roll it back.

import { address, get, hasKey, link, post, request } from "../api.js";
import { actions, card, errorLine, facts, h, note, show, state, tiles } from "../dom.js";
import { filePicker, numberField, uploader } from "../fields.js";
import { duration, number } from "../format.js";
import { exact } from "../json.js";
import { read, versionsOf } from "../live.js";
import { draft, follow, panel } from "../state.js";
import { steadyAction } from "../steady.js";
import { table } from "../table.js";

const inPercent = (share) => String(Number((100 * share).toPrecision(12)));
const isBelow = (one, other) => one != null && other != null && BigInt(one) < BigInt(other);
const newestFirst = (one, other) => (isBelow(one.version, other.version) ? 1 : -1);

/**
 * Promotes a candidate, or starts its canary. `query.from` is the default that the user saw.
 * If its changes would break callers, it lists them and asks.
 */
export async function letAnswer(name, version, how, query) {
  const send = (force) => post(address(["models", name, "versions", version, how], { ...query, force }));
  try {
    await send();
  } catch (error) {
    if (error.status !== 409 || !error.message.includes("force=true")) throw error;
    const { candidates } = await get(address(["models", name, "candidates"]));
    const list = (candidates.find((one) => one.version === version)?.changes ?? []).map((change) => `• ${change}`);
    if (!confirm(`Version ${version} would break the default's callers:\n\n${list.join("\n")}\n\nGo ahead?`))
      throw error;
    await send(true);
  }
}

export function releases({ name, signal }) {
  const [held, errorLines] = [draft(["releases", name]), new Map()];
  const errorsOf = (place) => errorLines.get(place) ?? errorLines.set(place, errorLine()).get(place);
  let changes = { of: null, byVersion: {} };

  /** A button that changes the model's versions, and says at `place` if that fails. With a `warning`, it asks first. */
  const change = (place, label, route, { warning, method = "POST", query, answers, ...attributes } = {}) => {
    const work = async () => {
      if (warning && !confirm(warning)) return;
      for (const line of errorLines.values()) show(line);
      if (answers) await letAnswer(name, ...route.slice(1), query());
      else await request(address(["models", name, ...route], query?.()), { method });
      await read();
    };
    return steadyAction(label, errorsOf(place), work, attributes);
  };

  // The error of a version that has gone meanwhile stays, at the top.
  const versions = panel((rows, served) => [
    [...errorLines].filter(([at]) => at !== "trial" && !rows.some((row) => row.version === at)).map(([, line]) => line),
    rows.map((row) => versionCard(row, served, errorsOf(row.version), (...rest) => change(row.version, ...rest))),
  ]);
  const [trialHead, figures, history] = [panel(trialTitle), panel(comparison), panel(historyCard)];
  const trial = card(null, trialHead, errorsOf("trial"), figures);
  const push = panel((refusal) => pushCard(name, held, refusal));
  trial.hidden = true;

  function trialTitle(version, mode, share, stateName) {
    const [verb, rest] = [mode === "shadow" ? "shadow" : "answer", `${inPercent(share)}% of requests`];
    const title = `Version ${version} ${stateName === "running" ? `${verb}s` : `is set to ${verb}`} ${rest}`;
    const end = change("trial", "End the trial", ["versions", version, mode], { query: () => ({ share: 0 }) });
    return actions(h("h2", {}, title), state(stateName), end);
  }

  function take(release) {
    const onTrial = release.trial && {
      version: exact(release.trial.version),
      mode: release.trial.mode,
      share: release.trial.share,
    };
    // Whether a candidate is loaded changes by itself, and must not take the focus from its card.
    const lasting = ({ version, candidate, state }) => ({
      name,
      version,
      candidate,
      failed: state === "failed",
      changes: candidate && changes.byVersion[version],
      trial: onTrial?.version === version && onTrial,
    });
    const rows = [
      ...Map.groupBy(
        versionsOf(name).filter((row) => row.version),
        (row) => row.version,
      ).values(),
    ].map(([row]) => lasting(row));
    versions.update(rows.sort(newestFirst), {
      version: release.default,
      earlier: !release.refusal && release.others.findLast((one) => isBelow(one, release.default)),
      onTrial: onTrial?.version,
    });
    trial.hidden = !onTrial;
    if (onTrial) {
      trialHead.update(onTrial.version, onTrial.mode, onTrial.share, release.trial.state);
      figures.update(release.trial);
    }
    push.update(release.refusal);
    history.update(release.others, release.withdrawn);
  }

  /** Only an admin may ask for the candidates' changes, and finding them loads each candidate once. */
  async function load(options) {
    const release = await get(address(["models", name, "release"]), options);
    const of = JSON.stringify([release.default, release.candidates, hasKey()]);
    if (of !== changes.of) {
      changes = { of, byVersion: {} };
      const { byVersion } = changes;
      const keep = ({ candidates }) =>
        Object.assign(byVersion, Object.fromEntries(candidates.map((one) => [one.version, one.changes])));
      if (hasKey() && release.candidates.length) {
        get(address(["models", name, "candidates"]), { signal, background: true }).then(keep, () => {});
      }
    }
    return release;
  }

  return [follow(signal, load, take), versions, trial, push, history];
}

function versionCard({ name, version, candidate, failed, changes, trial }, served, errors, change) {
  const isDefault = version === served.version;
  const title = candidate ? `Candidate ${version}` : `Version ${version}${isDefault ? ", the default" : ""}`;
  const stored = trial ? { [trial.mode]: inPercent(trial.share) } : {};
  const shares = draft(["shares", name, version, stored], { shadow: "100", canary: "10", ...stored });
  const from = served.version;
  const start = (label, mode) => {
    const field = numberField(`${label} share, %`, shares, mode);
    const answers = mode === "canary";
    const query = () => {
      const share = field.read();
      if (!(share > 0 && share <= 100)) throw new Error(`${label} share: give a percentage above 0, up to 100.`);
      return { share: Number((share / 100).toPrecision(12)), from: answers ? from : null };
    };
    return actions(change(label, ["versions", version, mode], { query, answers }), field);
  };
  const rollBack = {
    warning: `Withdraw version ${version}? Version ${served.earlier} will answer.`,
    query: () => ({ from: version }),
  };
  const warning = isBelow(served.onTrial, version) && `This ends the trial of version ${served.onTrial}. Go ahead?`;
  const isOvertaken = candidate && isBelow(version, served.version);
  const promote = { class: "primary", answers: true, query: () => ({ from }), warning };
  const discard = { method: "DELETE", warning: `Delete the files of candidate ${version}?` };
  return card(
    null,
    actions(
      h("h2", {}, title),
      failed ? state("failed") : h("a", { href: link(["models", name, "try"], { version }) }, "Try this version"),
      candidate && !isOvertaken && change("Promote", ["versions", version, "promote"], promote),
      candidate && change("Discard", ["candidates", version], discard),
    ),
    isOvertaken && note("It can't be promoted, since the default has a higher number. Push it again."),
    // On a line of its own, so that it never takes the place of Promote.
    isDefault &&
      served.earlier && [
        note(`The version before it is ${served.earlier}.`),
        actions(change("Roll back", ["rollback"], rollBack)),
      ],
    candidate && !failed && [start("Shadow", "shadow"), start("Canary", "canary")],
    errors,
    candidate && !hasKey() && note("With the admin key, this shows how it differs from the default."),
    changes?.length > 0 && h("p", { class: "warning" }, `It differs from the default: ${changes.join("; ")}.`),
  );
}

function historyCard(others, withdrawn) {
  const list = (versions) => versions.toReversed().join(", ") || "None";
  return card(
    "Other versions",
    facts([
      ["Released, and not the default", list(others)],
      ["Withdrawn", list(withdrawn)],
    ]),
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
