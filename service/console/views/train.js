// Fine-tuning: start a job, follow it, and promote its candidate.

import { address, get, link, post, request } from "../api.js";
import { legend, lineChart } from "../charts.js";
import { action, actions, card, errorLine, facts, h, note, show, state } from "../dom.js";
import { number, percent } from "../format.js";
import { read, watch } from "../live.js";

export async function train({ meta: { name }, route, signal }) {
  const [latest, candidates] = [h("div", { class: "stack" }), h("div", { class: "columns" })];
  let [job, listed] = [null, null];

  async function refresh(options) {
    const [{ jobs }, found] = await Promise.all([
      get("jobs", options),
      get(address(["models", name, "candidates"]), options),
    ]);
    const newest = jobs.filter((one) => one.model === name).find((one, index) => !index && one.state !== "succeeded");
    if (newest?.id !== job?.id) show(latest, (job = newest && jobCard(newest.id))?.element);
    job?.update(newest);
    if (listed === (listed = JSON.stringify(found))) return;
    show(
      candidates,
      found.candidates.map((candidate) => candidateCard(name, candidate)),
    );
  }

  await refresh();
  watch(signal, () => refresh({ background: true }).catch(() => {})); // the banner says when the server is gone
  return [form(route, refresh), latest, candidates];
}

function form(route, refresh) {
  const errors = errorLine();
  const data = h("input", { type: "file", accept: ".npz,.json" });
  const settings = { layers: "Layers", epochs: "Most epochs", learning_rate: "Learning rate" };
  const fields = Object.keys(settings).map((name) =>
    h("input", { type: "number", name, min: 0, step: "any", placeholder: "default" }),
  );

  async function start() {
    if (!data.files.length) throw new Error("Choose a data file first.");
    const chosen = Object.fromEntries(fields.map((field) => [field.name, field.value]));
    await post(route("train", { ...chosen, method: null }), { body: data.files[0] });
    await refresh();
  }

  return card(
    "Train a candidate",
    note(
      "The data is an .npz with each input under its name, and labels or targets. The served version is not changed.",
    ),
    actions(
      h("label", {}, "Data", data),
      fields.map((field) => h("label", {}, settings[field.name], field)),
      action("Train", errors, start, { class: "primary" }),
    ),
    errors,
  );
}

function jobCard(id) {
  const [status, errors, failure] = [h("span"), errorLine(), errorLine()];
  const progress = h("progress", { "aria-label": "Progress" });
  const cancel = action("Cancel", errors, () => request(address(["jobs", id]), { method: "DELETE" }));
  const [chart, draw] = lossChart();
  const update = (job) => {
    show(status, state(job.state), `, ${job.progress.phase} ${job.progress.done} of ${job.progress.total}`);
    if (failure.textContent !== (job.error ?? "")) show(failure, job.error);
    Object.assign(progress, { max: job.progress.total, value: job.progress.done });
    cancel.hidden = progress.hidden = job.state !== "running";
    draw(job.epochs);
  };
  return {
    id,
    update,
    element: card(null, actions(h("h2", {}, "Job"), status, cancel), progress, failure, errors, chart),
  };
}

function candidateCard(name, { version, training }) {
  const errors = errorLine();
  const promote = async () => {
    await post(address(["models", name, "versions", version, "promote"]));
    await read();
    location.hash = link(["models", name]);
  };
  const title = actions(
    h("h2", {}, `Candidate ${version}`),
    h("a", { href: link(["models", name, "try"], { version }) }, "Try this version"),
    action("Promote", errors, promote, { class: "primary" }),
  );
  if (!training) return card(null, title, errors, note("It has no record of its training."));
  const { parent, finished_at, report } = training;
  const [chart, draw] = lossChart();
  const change = (key, format) =>
    report.after[key] == null ? null : `${format(report.before[key])} → ${format(report.after[key])}`;
  draw(report.epochs, report.best_epoch);
  return card(
    null,
    title,
    errors,
    facts([
      ["Warning", report.best_epoch ? null : "No epoch lowered the held-out loss, so the weights are unchanged."],
      ["Held-out accuracy", change("accuracy", percent)],
      ["Held-out loss", change("loss", number)],
      [
        "Trained",
        `from version ${parent} on ${report.training_rows} rows, on ${new Date(finished_at).toLocaleString()}`,
      ],
    ]),
    chart,
  );
}

function lossChart() {
  const [chart, draw] = lineChart("Loss by epoch", String, number);
  const element = h("div", {}, legend(["training loss", "held-out loss"]), chart);
  return [
    element,
    (epochs, kept) => {
      const series = ["training_loss", "held_out_loss"].map((key) => epochs.map((epoch) => [epoch.number, epoch[key]]));
      element.hidden = !epochs.length;
      draw({ series, from: 1, to: Math.max(2, epochs.length), marks: kept ? [[kept, "kept"]] : [] });
    },
  ];
}
