const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const TO_THE_MILLISECOND = { hour: "numeric", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 };
const NOTHING = "–";

export const percent = (share) => (share == null ? NOTHING : `${(100 * share).toFixed(1)}%`);
export const clock = (time) => new Date(time).toLocaleTimeString([], TO_THE_MILLISECOND);

export function number(value) {
  if (!Number.isFinite(value)) return NOTHING;
  const isLong = value !== 0 && (Math.abs(value) >= 1e6 || Math.abs(value) < 1e-4);
  return isLong ? Number(value.toPrecision(3)).toExponential() : short.format(value);
}

function scaled(value, units) {
  if (!Number.isFinite(value)) return NOTHING;
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log10(Math.abs(value)) / 3)));
  return `${short.format(value / 1000 ** power)} ${units[power]}`;
}

export const bytes = (count) => scaled(count, ["B", "kB", "MB", "GB"]);
export const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
export const clipped = (text, most = 2000) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
