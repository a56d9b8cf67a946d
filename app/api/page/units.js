// Numbers as people read them.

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
