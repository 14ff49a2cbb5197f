// Calls the public API, and asks for a key when the server wants one.

import { parse } from "./json.js";

const KEY = `modelpool key for ${location.pathname}`;
const WHERE = "If the server made its own admin key, the command “modelpool key” prints it.";
let asking = null;

/** The link that the server prints on a terminal ends in `#key=...`. It is taken out of the address and the history. */
export function takeKeyFromAddress() {
  const [, key] = /^#key=([\w-]+)$/.exec(location.hash) ?? [];
  if (!key) return;
  sessionStorage.setItem(KEY, key);
  history.replaceState(null, "", "#/");
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** The server's own sentence and status. The status is 0 if the server gave no answer. */
export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** A relative address: `address(["models", name], { version })`. It also serves for the page's own views. */
export function address(parts, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const search = new URLSearchParams(pairs.filter(([, value]) => value || value === 0));
  return parts.map(encodeURIComponent).join("/") + (search.size ? `?${search}` : "");
}

export const link = (parts, query) => `#/${address(parts, query)}`;
export const get = async (path, options) => parse(await (await request(path, options)).text());
export const post = (path, options) => get(path, { method: "POST", ...options });

/**
 * The reply's body, as a Blob. A `background` request never opens the key's dialog.
 * With `onText`, it asks for server-sent events, and passes on each piece of them as it comes.
 */
export async function request(path, { background, ...options } = {}) {
  if (options.body instanceof File) await checkUnchanged(options.body, options.signal);
  let key = sessionStorage.getItem(KEY);
  for (let isNew = false; ; isNew = true) {
    const { status, response } = await send(path, key, options);
    if (!status) throw new ServerError("The server isn't answering.");
    const wantsKey = status === 401 || (status === 403 && key !== null);
    if (isNew && !wantsKey) sessionStorage.setItem(KEY, key); // so a mistyped key never replaces one that works
    if (status < 300) return response;
    const { error } = await new Response(response).json().catch(() => ({}));
    if (!error) throw new ServerError(`The server isn't answering: a proxy gave status ${status}.`);
    if (background || !wantsKey) throw new ServerError(error, status);
    const refusal = status === 401 ? `That key is wrong. ${WHERE}` : error;
    key = await askForKey(key === null ? `It is kept until you close this tab. ${WHERE}` : refusal);
    if (key === null) throw new ServerError(error, status);
  }
}

/** By XMLHttpRequest, since fetch reports no progress of an upload. */
function send(path, key, { method = "GET", body, type, signal, timeout = 0, onProgress, onText }) {
  signal?.throwIfAborted();
  const call = new XMLHttpRequest();
  const abort = () => call.abort();
  call.open(method, path);
  Object.assign(call, { responseType: onText ? "text" : "blob", timeout });
  if (onText) {
    let read = 0;
    call.setRequestHeader("Accept", "text/event-stream");
    call.onprogress = call.onload = () => {
      if (call.status === 200) onText(call.response.slice(read));
      read = call.response.length;
    };
  }
  // A header holds bytes, not characters.
  if (key) call.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  if (type) call.setRequestHeader("Content-Type", type);
  if (onProgress) call.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
  signal?.addEventListener("abort", abort);
  return new Promise((resolve, reject) => {
    call.onloadend = () => (signal?.aborted ? reject(signal.reason) : resolve(call));
    call.send(body);
  }).finally(() => signal?.removeEventListener("abort", abort));
}

/** If a file is saved again, Chromium fails as if the server were gone, and Firefox sends only as much as it once held. */
async function checkUnchanged(file, signal) {
  let size = 0;
  const write = (chunk) => {
    size += chunk.length;
  };
  const isRead = await file
    .stream()
    .pipeTo(new WritableStream({ write }), { signal })
    .then(
      () => true,
      () => false,
    );
  signal?.throwIfAborted();
  if (!isRead || size !== file.size)
    throw new Error(`${file.name} has been changed or moved since you chose it. Choose it again.`);
}

/** Gives null if the user declines. */
function askForKey(reason) {
  asking ??= new Promise((resolve) => {
    const dialog = document.querySelector("dialog");
    const form = dialog.querySelector("form");
    dialog.querySelector("#key-reason").textContent = reason;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use" ? form.elements.key.value.trim() : null;
      form.reset();
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}
