// Numbers and names as people read them.

export const count = (number) => number.toLocaleString("en");

export const rounded = (number) =>
  count(number >= 100 ? Math.round(number) : Number(number.toPrecision(3)));

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 5);
  return `${rounded(number / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${rounded(1000 * seconds)} ms`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  const number = seconds / size;
  return `${number >= 10 ? count(Math.round(number)) : Number(number.toFixed(1))} ${unit}`;
}

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// A limit this large stands for none.
export const isLimit = (limit) => limit !== null && limit < 2 ** 53;

export const usage = (used, limit) => (isLimit(limit) ? `${bytes(used)} of ${bytes(limit)}` : bytes(used));

export function moment(text) {
  const date = new Date(text);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString("en-GB") : date.toLocaleDateString("sv");
}

// The one user of a server with no keys has an empty name.
export const userName = (name) => name || "local user";
