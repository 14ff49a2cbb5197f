// Reads /models and /metrics once a second, and keeps the last minutes for every view.

import { get, request } from "./api.js";
import { h, show } from "./dom.js";

const KEPT_MS = 300_000;
const RATE_WINDOW = 3;
const SAMPLE = /^modelpool_(\w+)(?:\{(.*)\})? (\S+)$/gm;
const MODEL = /(?:^|,)model="((?:[^"\\]|\\.)*)"/;
const events = new EventTarget();

let hasMissedSome = false;

export const live = { models: [], history: [], readings: 0, outages: 0 };

/** The default version comes first. */
export const versionsOf = (name) => live.models.filter((row) => row.name === name && row.state !== "unloading");

/** Calls `update` with the latest reading, and with each later one until `signal` aborts. */
export function watch(signal, update) {
  events.addEventListener("reading", () => update(), { signal });
  if (live.readings) update();
}

export async function read(options) {
  const [{ models }, metrics] = await Promise.all([get("models", options), request("metrics", options)]);
  const totals = totalsOf(await metrics.text());
  const reading = { time: Date.now(), totals, followsAGap: hasMissedSome };
  hasMissedSome = false;
  live.models = models;
  live.history = [...live.history.filter(({ time }) => reading.time - time < KEPT_MS), reading];
  live.readings++;
  events.dispatchEvent(new Event("reading"));
}

export async function keepReading() {
  const banner = document.querySelector("#gone");
  let hasDeclined = false; // to give a key, and so isn't asked again each second
  const askAgain = () => {
    hasDeclined = false;
  };
  const keyButton = h("button", { onclick: askAgain }, "Enter a key");
  for (; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    hasMissedSome ||= document.hidden;
    if (document.hidden) continue;
    try {
      await read({ background: hasDeclined, timeout: 10_000 });
      [banner.hidden, hasDeclined] = [true, false];
    } catch (error) {
      [hasMissedSome, hasDeclined] = [true, error.status === 401];
      live.outages++;
      if (banner.firstChild?.textContent !== error.message) {
        show(banner, error.message, " ", hasDeclined ? keyButton : "Trying again…");
      }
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

export const value = (metric, model = "", reading = live.history.at(-1)) => reading?.totals.get(`${metric} ${model}`);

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
