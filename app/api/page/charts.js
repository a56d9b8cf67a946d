// The totals, and the line charts under them. A gap in a line is a step with nothing to measure.

import { byId, element, update } from "./dom.js";
import { bytes, count, duration, rounded } from "./units.js";

const HEIGHT = 100;

function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const magnitude = unit * 10 ** Math.floor(Math.log10(value / unit));
  return magnitude * [1, 2, 3, 5, 10].find((factor) => factor * magnitude >= value * 0.999);
}

function line(values, top) {
  const point = (value, x) => `${x},${(HEIGHT * (1 - value / top)).toFixed(1)}`;
  const segment = (value, x) =>
    (values[x - 1] ?? null) === null ? `M${point(value, x)}h0` : `L${point(value, x)}`;
  return values.map((value, x) => (value === null ? "" : segment(value, x))).join("");
}

function draw(id, { series, spell, least, base = 10, filled = true }, span) {
  const top = ceiling(Math.max(least, ...series.flatMap(({ values }) => values)), base);
  const last = series[0].values.length - 1;
  const legend = series.map(({ name, colour, total }) =>
    element("span", {}, element("b", { class: colour }, total), name),
  );
  const area = ({ colour, values }) =>
    element("path", { class: `area ${colour}`, d: `${line(values, top)}V${HEIGHT}H0z` });
  const picture = element(
    "svg",
    { viewBox: `0 0 ${last} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    element("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${last}`).join("") }),
    filled ? area(series[0]) : null,
    ...series
      .filter(({ values }) => values.some(Boolean))
      .reverse()
      .map(({ colour, values }) => element("path", { class: `line ${colour}`, d: line(values, top) })),
  );
  update(byId(id), [
    element("div", { class: "legend" }, ...legend),
    element("div", { class: "plot" }, element("small", {}, spell(top)), picture),
    element("div", { class: "ends" }, element("small", {}, `${duration(span)} ago`), element("small", {}, "now")),
  ]);
}

export function showCharts({ step_seconds: step, steps, recent, total }) {
  const span = step * steps.length;
  const level = (name, colour, field) => ({
    name,
    colour,
    values: steps.map((each) => each[field]),
    total: recent[field] === null ? "–" : duration(recent[field]),
  });
  const rate = (name, colour, field, spell) => ({
    name,
    colour,
    values: steps.map((each) => each[field] / step),
    total: spell(total[field]),
  });
  const calls = [rate("in all", "accent", "calls", count), rate("failed", total.failed ? "bad" : "quiet", "failed", count)];
  const latency = [level("median", "accent", "median_seconds"), level("p95", "second", "p95_seconds")];
  const traffic = [rate("in", "accent", "bytes_in", bytes), rate("out", "second", "bytes_out", bytes)];
  draw("calls", { series: calls, spell: (n) => `${rounded(n)}/s`, least: 1 }, span);
  draw("latency", { series: latency, spell: duration, least: 0.001, filled: false }, span);
  draw("traffic", { series: traffic, spell: (n) => `${bytes(n)}/s`, least: 1025, base: 1024 }, span);
}
