// Shows a reply in the place that it is about: spans in their text, and boxes on their photograph.

import { h, note } from "../dom.js";
import { table } from "../table.js";
import { firstOf, named } from "./outputs.js";

/** The server counts characters, where a JavaScript string counts two for some. */
function marked(text, spans) {
  const characters = [...text];
  const piece = (start, end) => characters.slice(start, end).join("");
  let done = 0;
  const parts = spans.map(({ start, end, label, score }) => {
    const from = Math.max(start, done);
    const before = piece(done, from);
    done = Math.max(end, done);
    return [
      before,
      h("mark", { title: `Score ${score.toFixed(3)}` }, piece(from, end), label && h("small", {}, label)),
    ];
  });
  return h("p", { class: "prose output marked" }, parts, piece(done));
}

export function entities(outputs, { text }) {
  const { rows } = named(outputs, "entities");
  return [rows.map((spans, row) => marked(text[row], spans)), firstOf(rows.length, text.length, "texts")];
}

export function answer(outputs, { context }) {
  const [text, score, start, end] = ["answer", "score", "start", "end"].map((name) => named(outputs, name).rows[0]);
  return [
    h("h3", {}, text, " ", h("span", { class: "quiet" }, score.toFixed(3))),
    marked(context[0], [{ start, end, score }]),
  ];
}

export function transcript(outputs) {
  const [text] = named(outputs, "text").rows;
  return text ? h("p", { class: "prose output" }, text) : note("No words were heard.");
}

export function boxes(outputs, { address }) {
  const [objects] = named(outputs, "objects").rows;
  const image = h("img", { class: "photo", src: address, alt: "" });
  const frame = h("div", { class: "boxes" }, image);
  image.onload = () => {
    const [across, down] = [image.naturalWidth, image.naturalHeight].map((side) => (size) => `${(100 * size) / side}%`);
    for (const { label, box } of objects) {
      const [left, top, right, bottom] = box;
      const style = { left: across(left), top: down(top), width: across(right - left), height: down(bottom - top) };
      frame.append(h("div", { style }, h("small", {}, label)));
    }
  };
  const columns = [
    { title: "Label", cell: ({ label }) => label },
    { title: "Score", number: true, cell: ({ score }) => score.toFixed(3) },
    { title: "Left, top, right, bottom", cell: ({ box }) => box.map(Math.round).join(", ") },
  ];
  return [frame, objects.length ? table(columns, objects) : note("No object is over the threshold.")];
}
