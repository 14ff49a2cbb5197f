// A worker that turns a reply into a few lines and bars for each output.

import { clipped } from "./format.js";
import { isRecord, parse } from "./json.js";

const MOST_BARS = 32;
const LARGEST_SHOWN = 5;
const LONGEST_LINE = 52;

onmessage = async ({ data }) => {
  try {
    const { version, trace_id, outputs } = parse(await data.text());
    postMessage({ version, trace_id, outputs: Object.entries(outputs).map(summary) });
  } catch (error) {
    postMessage({ error: `The reply can't be shown: ${error.message}` });
  }
};

function summary([name, value]) {
  const shape = [];
  for (let level = value; Array.isArray(level); level = level[0]) shape.push(level.length);
  return { name, shape, text: corner(value, shape.filter((size) => size > 1).length > 2 ? 2 : 8), ...chartOf(value) };
}

/** The first few items of each axis. */
function corner(value, rows, indent = " ") {
  if (!Array.isArray(value)) return clipped(JSON.stringify(value), 400);
  const nested = Array.isArray(value[0]) || isRecord(value[0]);
  const items = value.slice(0, nested ? rows : 12).map((item) => corner(item, rows, `${indent} `));
  while (!nested && items.length > 3 && items.join(", ").length > LONGEST_LINE) items.pop();
  if (items.length < value.length) items.push(`… ${value.length - items.length} more`);
  return `[${items.join(nested ? `,\n${indent}` : ", ")}]`;
}

function chartOf(value) {
  while (Array.isArray(value) && value.length === 1) [value] = value;
  if (!Array.isArray(value) && !isRecord(value)) return {};
  const numbers = Object.values(value);
  if (numbers.length < 2 || !numbers.every((item) => typeof item === "number" || JSON.isRawJSON(item))) return {};
  const items = Object.keys(value).map((label, index) => [label, numbers[index]]);
  const size = (item) => Number(item.rawJSON ?? item);
  const bar = ([label, item]) => ({ label, size: size(item), text: JSON.stringify(item) });
  if (items.length <= MOST_BARS) return { chart: items.map(bar) };
  const largest = items.sort((one, other) => size(other[1]) - size(one[1])).slice(0, LARGEST_SHOWN);
  return { chart: largest.map(bar), caption: `The ${LARGEST_SHOWN} largest` };
}
