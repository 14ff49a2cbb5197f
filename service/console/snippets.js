// A request as code. It names the key's variable, and never holds the key.

import { hasKey } from "./api.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonText = JSON.stringify;

export function curl({ url, type, text, file }) {
  return [
    `curl --silent --show-error ${shellWord(url)}`,
    `--header ${shellWord(`Content-Type: ${type}`)}`,
    hasKey() && '--header "Authorization: Bearer $MODELPOOL_API_KEY"',
    file ? `--data-binary ${shellWord(`@${file}`)}` : `--data-raw ${shellWord(text)}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

export function python({ url, type, text, file }) {
  const key = hasKey() ? ', "Authorization": "Bearer " + os.environ["MODELPOOL_API_KEY"]' : "";
  const literal = text.includes("'''") ? pythonText(text) : `r'''\n${text}\n'''`;
  return [
    ...(key ? ["import os"] : []),
    ...(file ? ["from pathlib import Path"] : []),
    "import httpx",
    "",
    file ? `body = Path(${pythonText(file)}).read_bytes()` : `body = ${literal}`,
    `headers = {"Content-Type": "${type}"${key}}`,
    `reply = httpx.post(${pythonText(url)}, content=body, headers=headers, timeout=60)`,
    "print(reply.text)",
  ].join("\n");
}
