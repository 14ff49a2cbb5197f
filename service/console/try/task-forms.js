// The forms for texts, photographs and recordings. `forms.js` says what a form is.

import { h, note, show } from "../dom.js";
import { filePicker } from "../fields.js";
import { pretty } from "../json.js";
import { bound } from "../state.js";
import { answer, boxes, entities, transcript } from "./marked.js";
import { labels, ranking, rowByRow, similarities } from "./outputs.js";

const CATS = "The cat sat on the mat.\nA kitten slept on a rug.\nStocks fell on Monday.";
const lines = (text) => text.split("\n").filter((line) => line.trim());
const TEXTS = { name: "text", title: "Texts, one on each line", start: CATS, read: lines, isLong: true };
const QUERY = { name: "query", title: "Query", start: "Where did the cat sit?" };
const LABELS = { name: "labels", title: "Labels, one on each line", start: "pets\nfinance", read: lines, isLong: true };
const MESSAGE = {
  name: "messages",
  title: "Message",
  start: "Name three colours.",
  read: (content) => [{ role: "user", content }],
  isLong: true,
};

/** For each text task: its fields, and how its reply is shown. */
const TEXT_TASKS = {
  "text-generation": [[MESSAGE]],
  embeddings: [[TEXTS], similarities],
  "multimodal-embeddings": [[TEXTS], similarities],
  rerank: [[QUERY, TEXTS], ranking],
  "text-classification": [[TEXTS], labels],
  "zero-shot-classification": [[TEXTS, LABELS], labels],
  "token-classification": [[{ ...TEXTS, start: "Marie Curie left Warsaw for Paris." }], entities],
  "question-answering": [
    [
      { ...QUERY, name: "question", title: "Question" },
      { name: "context", title: "Context", start: CATS, isLong: true },
    ],
    answer,
  ],
};
const PHOTOGRAPH = {
  noun: "photograph",
  type: "image/*",
  formats: "JPEG, PNG or WebP",
  preview: (src, onerror) => h("img", { class: "photo", src, alt: "", onerror }),
};
const RECORDING = {
  noun: "recording",
  type: "audio/*",
  formats: "WAV, FLAC, MP3 or Ogg",
  preview: (src, onerror) => h("audio", { src, controls: true, onerror }),
};
const FILE_TASKS = {
  "image-classification": (outputs, { file }) => labels(outputs, { text: [file.name] }),
  "object-detection": boxes,
  "speech-to-text": transcript,
};

export function taskForms(inputs, task) {
  const files = inputs.filter(({ dtype }) => dtype === "bytes");
  const takesAFile = files.length === 1 && inputs.every((spec) => spec.optional || spec === files[0]);
  const [title, kind] = files[0]?.name === "audio" ? ["Recording", RECORDING] : ["Photograph", PHOTOGRAPH];
  return [task in TEXT_TASKS && ["Text", textForm], takesAFile && [title, (model) => fileForm(model, kind)]].filter(
    Boolean,
  );
}

function textForm({ held, task }) {
  const [fields, present] = TEXT_TASKS[task];

  function request() {
    const inputs = Object.fromEntries(fields.map(({ name, read = (text) => [text] }) => [name, read(held[name])]));
    if (Object.values(inputs).some((texts) => !texts.length)) throw new Error("Type a text first.");
    const mostRows = present === ranking ? Infinity : undefined; // since the best may be any of them
    return {
      text: pretty({ inputs }),
      type: "application/json",
      mostRows,
      present: (outputs) => present(outputs, inputs),
    };
  }

  function field({ name, title, start, isLong }) {
    held[name] ??= start;
    return h(
      "label",
      { class: "stack" },
      title,
      bound(isLong ? h("textarea", { class: "prose" }) : h("input"), held, name),
    );
  }

  return { elements: fields.map(field), request };
}

function fileForm({ held, target, task }, { noun, type, formats, preview }) {
  const place = h("div");
  const onchange = (file) => {
    URL.revokeObjectURL(held.address);
    held.address = file && URL.createObjectURL(file);
    show(place, file && preview(held.address, () => show(place)));
  };

  function request({ file, address } = held) {
    if (!file) throw new Error(`Choose a ${noun} first.`);
    return { file, type, present: (outputs) => (FILE_TASKS[task] ?? rowByRow)(outputs, { file, address }) };
  }

  const picker = filePicker(`Choose a ${noun}`, held, target, { accept: type, onchange });
  return { elements: [note(`Drop a ${formats} file here.`), place, picker], request };
}
