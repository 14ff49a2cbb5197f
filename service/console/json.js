// JSON in which 64-bit integers keep every digit.

function keepDigits(_, value, { source }) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
}

/** A reviver is slow, so it is used only on text that has a long enough number. */
export const parse = (text) => JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined);

/** A value as text, with every digit. */
export const exact = (value) => (JSON.isRawJSON(value) ? value.rawJSON : String(value));

export const isRecord = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON(value);

/** Indented, with each innermost array on one line. */
export function pretty(value, indent = "") {
  const inner = `${indent}  `;
  const block = (open, lines, close) => `${open}\n${inner}${lines.join(`,\n${inner}`)}\n${indent}${close}`;
  if (isRecord(value)) {
    const fields = Object.entries(value).map(([name, item]) => `${JSON.stringify(name)}: ${pretty(item, inner)}`);
    return block("{", fields, "}");
  }
  if (!Array.isArray(value)) return JSON.stringify(value);
  const items = value.map((item) => pretty(item, inner));
  return (value.length > 1 && Array.isArray(value[0])) || isRecord(value[0])
    ? block("[", items, "]")
    : `[${items.join(", ")}]`;
}
