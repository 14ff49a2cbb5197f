// Reads /models and /metrics once a second, and keeps the last minutes for every view.

import { get, request, UnreachableError } from "./api.js";

const KEPT = 300;
const RATE_WINDOW = 3;
const SAMPLE = /^modelpool_(\w+)(?:\{(.*)\})? (\S+)$/gm;
const MODEL = /(?:^|,)model="((?:[^"\\]|\\.)*)"/;
const events = new EventTarget();

export const live = { models: [], history: [] };

/** Calls `update` now, and after each reading until `signal` aborts. */
export function watch(signal, update) {
  events.addEventListener("reading", () => update(), { signal });
  update();
}

export async function read(options) {
  const [{ models }, metrics] = await Promise.all([get("models", options), request("metrics", options)]);
  const reading = { time: Date.now(), totals: totalsOf(await metrics.text()) };
  live.models = models;
  live.history = [...live.history.slice(1 - KEPT), reading];
  events.dispatchEvent(new Event("reading"));
}

export async function keepReading() {
  const banner = document.querySelector("#gone");
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden || !live.history.length) continue;
    try {
      await read({ background: true, signal: AbortSignal.timeout(5000) });
      banner.hidden = true;
    } catch (error) {
      banner.textContent = error instanceof UnreachableError ? `${error.message} Trying again…` : error.message;
      banner.hidden = false;
    }
  }
}

/** Each metric for each model, summed over its other labels. */
function totalsOf(text) {
  const totals = new Map();
  for (const [, metric, labels = "", value] of text.matchAll(SAMPLE)) {
    if (metric.endsWith("_bucket")) continue;
    const key = `${metric} ${MODEL.exec(labels)?.[1].replace(/\\(.)/g, "$1") ?? ""}`;
    totals.set(key, (totals.get(key) ?? 0) + Number(value));
  }
  return totals;
}

export const value = (metric, model = "", reading = live.history.at(-1)) => reading.totals.get(`${metric} ${model}`);

/** A model's traffic over the few seconds that end `ago` readings back. */
export function traffic(model, ago = 0) {
  const now = live.history.at(-1 - ago);
  const before = live.history.at(-1 - ago - RATE_WINDOW) ?? live.history[0];
  // A counter starts again with a new version or a restart.
  const rise = (metric) => Math.max(0, value(metric, model, now) - (value(metric, model, before) ?? 0));
  const requests = rise("request_duration_seconds_count");
  return {
    rate: (1000 * requests) / (now.time - before.time),
    latency: (1e6 * rise("request_duration_seconds_sum")) / requests,
    batch: rise("batch_size_sum") / rise("batch_size_count"),
    queued: value("queue_depth", model, now),
  };
}

export function recentRates(model, count = 40) {
  const length = Math.min(count, live.history.length - 1);
  return Array.from({ length }, (_, index) => traffic(model, length - 1 - index).rate || 0);
}
