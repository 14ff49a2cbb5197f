// Calls the public API, and asks for a key when the server wants one.

import { parse } from "./json.js";

const KEY = `modelpool key for ${location.pathname}`;
let asking = null;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export class UnreachableError extends Error {}

/** A relative address: `address(["models", name], { version })`. It also serves for the page's own views. */
export function address(parts, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parts.map(encodeURIComponent).join("/") + (search.size ? `?${search}` : "");
}

export const link = (parts, query) => `#/${address(parts, query)}`;
export const get = async (path, options) => parse(await (await request(path, options)).text());
export const post = (path, options) => get(path, { method: "POST", ...options });

/** Throws the server's own sentence. A `background` request never opens the dialog. */
export async function request(path, { background, ...options } = {}) {
  for (;;) {
    const reply = await send(path, options);
    if (reply.ok) return reply;
    const { error } = await reply.json().catch(() => ({}));
    if (!error) throw new UnreachableError(`The server isn't answering: a proxy gave status ${reply.status}.`);
    const wantsKey = reply.status === 401 || (reply.status === 403 && hasKey());
    if (background || !wantsKey || !(await askForKey(error))) throw new Error(error);
  }
}

async function send(path, options) {
  const headers = { ...options.headers };
  // A header holds bytes, not characters.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await fetch(path, { ...options, headers });
  } catch {
    throw new UnreachableError("The server isn't answering.");
  }
}

function askForKey(reason) {
  asking ??= new Promise((resolve) => {
    const dialog = document.querySelector("dialog");
    const form = dialog.querySelector("form");
    dialog.querySelector("#key-reason").textContent = hasKey() ? reason : "It is kept until you close this tab.";
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) sessionStorage.setItem(KEY, form.elements.key.value.trim());
      form.reset();
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}
