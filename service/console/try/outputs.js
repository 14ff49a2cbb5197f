// Ways to show a reply. Each takes outputs of `{ name, spec, shape, text, rows }`, where `rows` is only the first few.

import { bars } from "../charts.js";
import { h, note } from "../dom.js";
import { clipped, number, sum } from "../format.js";
import { exact, isRecord, parse } from "../json.js";
import { table } from "../table.js";

const MOST_BARS = 32;
const LARGEST_SHOWN = 5;
const LARGEST_IN_A_CELL = 3;
const MOST_COMPARED = 16;
const MOST_COLUMNS = 12;

function inAWorker(job) {
  const worker = new Worker(new URL("summary.js", import.meta.url), { type: "module" });
  worker.postMessage(job);
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data));
    worker.onerror = () => reject(new Error("The reply can't be read."));
  }).finally(() => worker.terminate());
}

export function csvOf(reply, specs, { decimal }) {
  const classes = Object.fromEntries(specs.map((spec) => [spec.name, spec.classes?.map(exact)]));
  return inAWorker({ reply, csv: { classes, decimal } });
}

export async function readReply(reply, specs, mostRows = 100) {
  const summary = await inAWorker({ reply, mostRows });
  const whole = (output) => ({
    ...output,
    rows: parse(output.rows),
    spec: specs.find(({ name }) => name === output.name),
  });
  return { ...summary, outputs: summary.outputs.map(whole) };
}

export const named = (outputs, wanted) => outputs.find(({ name }) => name === wanted);
export const firstOf = (shown, all, what) => shown < all && note(`The first ${shown} of ${all} ${what}.`);

/** Bars for one row, if its values are probabilities. For logits or labels, a bar's length would mean nothing. */
function probabilities(row, spec) {
  if (!spec?.dtype.includes("float") || !(Array.isArray(row) || isRecord(row))) return null;
  const items = Object.entries(row).map(([key, size]) => ({
    label: exact(Array.isArray(row) ? (spec.classes?.[key] ?? key) : key),
    size,
  }));
  if (items.length < 2 || !items.every(({ size }) => typeof size === "number" && size >= 0 && size <= 1)) return null;
  if (!spec.classes && Math.abs(sum(items, ({ size }) => size) - 1) > 1e-3) return null;
  if (items.length <= MOST_BARS) return bars(items);
  const largest = items.sort((one, other) => other.size - one.size).slice(0, LARGEST_SHOWN);
  return [bars(largest), note(`The ${LARGEST_SHOWN} largest of ${items.length}.`)];
}

export function tensors(outputs) {
  return outputs.map(({ name, spec, shape, text, rows }) =>
    h(
      "div",
      { class: "stack output" },
      h("h3", {}, name, " ", h("code", { class: "quiet" }, `${spec?.dtype ?? ""} [${shape.join(", ")}]`)),
      (shape[0] === 1 && probabilities(rows?.[0], spec)) || h("pre", { tabindex: 0 }, text),
    ),
  );
}

export function labels(outputs, { text: subjects, labels: classes }) {
  const [label, scores] = [named(outputs, "label"), named(outputs, "scores")];
  const one = (text, row) =>
    h(
      "div",
      { class: "stack output" },
      h("h3", {}, text, " ", h("span", { class: "quiet" }, clipped(subjects[row], 200))),
      probabilities(scores.rows?.[row], { ...scores.spec, classes: classes ?? scores.spec.classes }) ||
        h("pre", {}, JSON.stringify(scores.rows?.[row] ?? [])),
    );
  return [label.rows.map(one), firstOf(label.rows.length, subjects.length, "texts")];
}

export function ranking(outputs, { text: texts }) {
  const scored = named(outputs, "score").rows.map((score, row) => ({ score, text: texts[row] }));
  const columns = [
    { title: "Score", number: true, cell: ({ score }) => String(score) },
    { title: "Text", cell: ({ text }) => h("p", { class: "prose" }, clipped(text, 300)) },
  ];
  scored.sort((one, other) => other.score - one.score);
  return table(columns, scored);
}

export function similarities(outputs, { text: texts }) {
  const vectors = named(outputs, "embedding").rows.slice(0, MOST_COMPARED);
  const dot = (one, other) => one.reduce((total, value, at) => total + value * other[at], 0);
  const cell = (one, other) => {
    const cosine = dot(one, other) / Math.sqrt(dot(one, one) * dot(other, other));
    const background = `color-mix(in srgb, var(--accent) ${Math.max(0, 45 * cosine || 0)}%, transparent)`;
    return h("span", { class: "cosine", style: { background } }, cosine.toFixed(2));
  };
  const columns = [
    { title: "Text", cell: (row) => h("p", { class: "prose" }, `${row + 1}. ${clipped(texts[row], 60)}`) },
    ...vectors.map((other, at) => ({ title: String(at + 1), number: true, cell: (row) => cell(vectors[row], other) })),
  ];
  return [
    h("h3", {}, "Cosine similarity"),
    table(columns, [...vectors.keys()]),
    firstOf(vectors.length, texts.length, "texts"),
    tensors(outputs),
  ];
}

/** A line for each row, if there are several and every output has them. `numbers` are the rows' own. */
export function rowByRow(outputs, { numbers } = {}) {
  const count = outputs[0]?.shape[0];
  const fits = ({ shape, rows }) => rows && shape[0] === count && shape[1] !== 0;
  if (!(count > 1 && outputs.every(fits))) return tensors(outputs);
  const text = (value) => {
    const shown = clipped(typeof value === "string" ? value : JSON.stringify(value), 200);
    return h("p", { class: /^-?[\d.e-]{1,26}$/.test(shown) ? "cell unbroken" : "cell" }, shown);
  };

  function columnsOf({ name, spec, shape, rows }) {
    const classOf = (at) => exact(spec?.classes?.[at] ?? at);
    const largest = (row) =>
      [...row.entries()]
        .sort(([, one], [, other]) => other - one)
        .slice(0, LARGEST_IN_A_CELL)
        .map(([at, value]) => `${classOf(at)}: ${number(value)}`)
        .join(", ");
    if (shape[1] <= MOST_COLUMNS) {
      return rows[0].map((_, at) => ({ title: `${name} ${classOf(at)}`, cell: (row) => text(rows[row][at]) }));
    }
    if (shape[1] && spec?.classes) return [{ title: `${name}, the largest`, cell: (row) => text(largest(rows[row])) }];
    return [{ title: name, cell: (row) => text(rows[row]) }];
  }

  const shown = [...outputs[0].rows.keys()];
  const columns = [
    ...(numbers ? [{ title: "Row", cell: (row) => String(numbers[row]) }] : []),
    ...outputs.flatMap(columnsOf),
  ];
  return [table(columns, shown, { wraps: true }), firstOf(shown.length, count, "rows")];
}
