// Numbers as people read them. A reading that the server does not have is "unknown", never 0.

const known = (format) => (value) => (value == null ? "unknown" : format(value));

export const bytes = known((count) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  const value = count / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${units[power]}`;
});

export const percent = known((share) => `${Math.round(share * 100)}%`);

export const milliseconds = known((ms) => `${ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0)} ms`);

export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function layerRange({ start, end }) {
  if (end === start) return "";
  return end === start + 1 ? `${start}` : `${start}–${end - 1}`;
}
