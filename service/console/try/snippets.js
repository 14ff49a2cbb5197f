// A request as code. Its body is `text`, a `file` of the user's, or what the address `from` gives.
// The code names the key's variable, and never holds the key.

import { hasKey } from "../api.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const keyRemark = () => (hasKey() ? "# It reads your key from the variable MODELPOOL_API_KEY.\n" : "");
const pythonText = JSON.stringify;

export const curl = (request) => keyRemark() + curlCommand(request);

function curlCommand({ url, type, text, file, from }) {
  const key = hasKey() ? ' --header "Authorization: Bearer $MODELPOOL_API_KEY"' : "";
  const call = (address) => `curl --silent --show-error${key} ${shellWord(address)}`;
  const post = `${call(url)} \\\n  --header ${shellWord(`Content-Type: ${type}`)} --data-binary`;
  if (from) return `${call(from)} |\n${post} @-`;
  if (file) return `${post} ${shellWord(`@${file.name}`)}`;
  let end = "END";
  while (text.includes(end)) end += "_";
  return `${post} @- <<'${end}'\n${text}\n${end}\n`; // an argument may not be as long as a body
}

export function python({ url, type, text, file, from }) {
  const key = hasKey() ? ', "Authorization": "Bearer " + os.environ["MODELPOOL_API_KEY"]' : "";
  const body = () => {
    if (from) return `httpx.get(${pythonText(from)}, headers=headers, timeout=60).content`;
    if (file) return `Path(${pythonText(file.name)}).read_bytes()`;
    return text.includes("'''") ? pythonText(text) : `r'''\n${text}\n'''`;
  };
  return [
    ...(key ? [`${keyRemark()}import os`] : []),
    ...(file && !from ? ["from pathlib import Path"] : []),
    "import httpx",
    "",
    `headers = {"Content-Type": "${type}"${key}}`,
    `body = ${body()}`,
    `reply = httpx.post(${pythonText(url)}, content=body, headers=headers, timeout=60)`,
    "print(reply.text)",
  ].join("\n");
}

/** A page that came over plain HTTP from another machine has no `navigator.clipboard`. */
export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  if (!isCopied) throw new Error("This browser doesn't let the page copy. Select the code below, and copy it.");
}
