// A worker that cuts a reply down to what can be shown, or writes it as CSV, since a reply can be hundreds of megabytes.

import { clipped } from "../format.js";
import { isRecord, parse } from "../json.js";
import { asCsv } from "./csv.js";

const WIDEST_ROW = 50_000;
const LONGEST_LINE = 52;

self.onmessage = async ({ data: { reply, mostRows, csv } }) => {
  try {
    const { outputs, ...rest } = parse(await reply.text());
    if (csv) postMessage(new Blob([asCsv(outputs, csv.classes, csv.decimal)], { type: "text/csv" }));
    else postMessage({ ...rest, outputs: Object.entries(outputs).map((output) => summary(output, mostRows)) });
  } catch (error) {
    postMessage({ error: `The reply can't be shown: ${error.message}` });
  }
};

/** `rows` is the first rows of a list or a matrix. It is JSON, since a message can't hold an exact 64-bit integer. */
function summary([name, value], mostRows) {
  const shape = [];
  for (let level = [value]; isRegular(level); level = level[0]) shape.push(level[0].length);
  const hasRows = [1, 2].includes(shape.length) && (shape[1] ?? 0) <= WIDEST_ROW;
  const text = corner(value, shape.filter((size) => size > 1).length > 2 ? 2 : 8);
  return { name, shape, text, rows: JSON.stringify(hasRows ? value.slice(0, mostRows) : null) };
}

const isRegular = (lists) =>
  lists.length > 0 && lists.every((one) => Array.isArray(one) && one.length === lists[0].length);

/** The first few items of each axis. */
function corner(value, rows, indent = " ") {
  if (!Array.isArray(value)) return clipped(JSON.stringify(value), 400);
  const nested = Array.isArray(value[0]) || isRecord(value[0]);
  const items = value.slice(0, nested ? rows : 12).map((item) => corner(item, rows, `${indent} `));
  while (!nested && items.length > 3 && items.join(", ").length > LONGEST_LINE) items.pop();
  if (items.length < value.length) items.push(`… ${value.length - items.length} more`);
  return `[${items.join(nested ? `,\n${indent}` : ", ")}]`;
}
