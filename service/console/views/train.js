// Fine-tuning: start a job, follow it, and promote its candidate.

import { address, get, link, request } from "../api.js";
import { legend, lineChart } from "../charts.js";
import { actions, card, errorLine, facts, h, note, show, state } from "../dom.js";
import { filePicker, numberField, uploader } from "../fields.js";
import { number, percent } from "../format.js";
import { exact } from "../json.js";
import { read, versionsOf } from "../live.js";
import { bound, draft, follow, panel } from "../state.js";
import { steadyAction } from "../steady.js";
import { letAnswer } from "./releases.js";

const SETTINGS = { layers: "Layers", epochs: "Most epochs", learning_rate: "Learning rate" };

export function train({ name, signal }) {
  const start = panel((refusal, bases) => (refusal ? needs(refusal) : form(name, bases)));
  const [jobHead, jobNews] = [panel(jobTitle), panel(jobProgress)];
  const job = card(null, jobHead, jobNews);
  const trained = panel((all, from) => all.map((one) => candidateCard(name, from, one)), { class: "columns" });
  job.hidden = true;

  function take([{ jobs }, { candidates, refusal }]) {
    const usable = versionsOf(name).filter((row) => row.version && row.state !== "failed");
    start.update(
      refusal,
      usable.map(({ version, candidate }) => ({ version, candidate })),
    );
    const newest = jobs.find((one) => one.model === name);
    job.hidden = !newest || candidates.some(({ version }) => version === newest.version); // which has a card of its own
    if (newest) {
      jobHead.update(newest.id, newest.state, newest.parent, newest.settings);
      jobNews.update(newest);
    }
    trained.update(
      candidates.filter((one) => one.training),
      versionsOf(name)[0]?.version,
    );
  }

  const load = (options) => Promise.all([get("jobs", options), get(address(["models", name, "candidates"]), options)]);
  return [follow(signal, load, take), start, job, trained];
}

const needs = (refusal) =>
  card(
    "This model can't be fine-tuned here",
    note(
      "Fine-tuning needs an ONNX, circle or TFLite model, served from a writable folder as NAME/VERSION/model.onnx.",
    ),
    h("p", {}, refusal),
  );

function form(name, bases) {
  const [held, element] = [draft(["train", name]), card()];
  const isGone = !bases.some(({ version }) => version === held.base);
  if (isGone && held.base) held.remark = `Version ${held.base} is no longer served, so check what to start from.`;
  if (isGone) held.base = bases[0]?.version;
  const options = bases.map(({ version, candidate }) =>
    h("option", { value: version }, `${candidate ? "candidate" : "version"} ${version}`),
  );
  const fields = Object.entries(SETTINGS).map(([key, label]) => [key, numberField(label, held, key, "default")]);
  const route = () => {
    held.remark = null;
    const settings = Object.fromEntries(fields.map(([key, field]) => [key, field.read()]));
    return address(["models", name, "train"], { ...settings, version: held.base });
  };
  return show(
    element,
    h("h2", {}, "Train a candidate"),
    note("Drop an .npz with each input under its name, and labels or targets. The served version is not changed."),
    filePicker("Choose the data", held, element, { accept: ".npz,.json" }),
    actions(
      h("label", {}, "Start from", bound(h("select", {}, options), held, "base")),
      fields.map(([, field]) => field),
    ),
    h("p", { class: "warning" }, held.remark),
    uploader("Train", held, route, { checking: "Checking the data…", stopsChecking: true }),
  );
}

const origin = (parent, settings) => [
  ["Started from", `version ${parent}`],
  ...Object.entries(SETTINGS).map(([key, label]) => [label, exact(settings[key])]),
];

function jobTitle(id, stateName, parent, settings) {
  const errors = errorLine();
  const cancel = () => request(address(["jobs", id]), { method: "DELETE" }).then(() => read());
  return [
    actions(h("h2", {}, "Job"), state(stateName), stateName === "running" && steadyAction("Cancel", errors, cancel)),
    errors,
    facts(origin(parent, settings)),
  ];
}

function jobProgress({ state: stateName, progress: { phase, done, total }, error, epochs, version }) {
  const words = phase === "features" ? `Running the frozen layers: row ${done}` : `Training: epoch ${done}`;
  const bar = h("progress", { "aria-label": "Progress", max: total, value: done });
  return [
    stateName === "running" && [note(`${words} of ${total}`), bar],
    errorLine(error),
    version && note(`It made version ${version}.`),
    lossChart(epochs),
  ];
}

function candidateCard(name, from, { version, changes, training: { parent, settings, finished_at, report } }) {
  const errors = errorLine();
  const promote = async () => {
    await letAnswer(name, version, "promote", { from });
    await read();
    location.hash = link(["models", name]);
  };
  const change = (key, format) =>
    report.after[key] == null ? null : `${format(report.before[key])} → ${format(report.after[key])}`;
  return card(
    null,
    actions(
      h("h2", {}, `Candidate ${version}`),
      h("a", { href: link(["models", name, "try"], { version }) }, "Try this version"),
      steadyAction("Promote", errors, promote, { class: "primary" }),
    ),
    errors,
    facts([
      ["Warning", report.best_epoch ? null : "No epoch lowered the held-out loss, so the weights are unchanged."],
      ["Changes", changes.join("; ") || null],
      ["Held-out accuracy", change("accuracy", percent)],
      ["Held-out loss", change("loss", number)],
      ...origin(parent, settings),
      ["Trained", `on ${report.training_rows} rows, on ${new Date(finished_at).toLocaleString()}`],
    ]),
    lossChart(report.epochs, report.best_epoch),
  );
}

function lossChart(epochs, kept) {
  if (!epochs.length) return null;
  const [chart, draw] = lineChart("Loss by epoch", String, number);
  const series = ["training_loss", "held_out_loss"].map((key) => epochs.map((epoch) => [epoch.number, epoch[key]]));
  draw({ series, from: 1, to: Math.max(2, epochs.length), marks: kept ? [[kept, "kept"]] : [] });
  return h("div", {}, legend(["training loss", "held-out loss"]), chart);
}
