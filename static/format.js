// Numbers as people read them. A reading that the server does not have is "unknown", never 0.

const known = (format) => (value) => (value == null ? "unknown" : format(value));

export const bytes = known((count) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  const value = count / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${units[power]}`;
});

export const percent = known((share) => `${Math.round(share * 100)}%`);

const milliseconds = known((ms) => `${ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0)} ms`);

export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export const grouped = (count) => count.toLocaleString("en");

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function layerRange({ start, end }) {
  if (end === start) return "";
  return end === start + 1 ? `${start}` : `${start}–${end - 1}`;
}

export const speed = known((rate) => rate.toLocaleString("en", { maximumFractionDigits: rate < 100 ? 1 : 0 }));

export const duration = known((ms) => (ms < 1000 ? milliseconds(ms) : `${(ms / 1000).toFixed(1)} s`));

/** A ratio of speeds, as "+12%". */
export function gain(ratio) {
  const change = Math.round(100 * (ratio - 1));
  return `${change < 0 ? "−" : "+"}${Math.abs(change)}%`;
}

/** Bytes from "20G", "20 GB", "1.5GiB" or "512m", as the flags read them; otherwise null. */
export function parseSize(typed) {
  const match = /^(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?$/.exec(typed.trim().toLowerCase());
  const size = match && Math.floor(match[1] * 1024 ** " kmgt".indexOf(match[2] ?? " "));
  const lacksUnit = size > 0 && size < 100_000 && !/[a-z]/i.test(typed);
  return Number.isSafeInteger(size) && !lacksUnit ? size : null;
}
