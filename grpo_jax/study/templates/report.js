// Draws the charts from the page's data. Text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const hidden = new Set();
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function make(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) =>
  make(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  make(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function format(value) {
  if (value !== 0 && Math.abs(value) < 1e-3) return Number(value.toPrecision(3)).toExponential();
  return compact.format(value);
}

function stroke(variant) {
  const { colour, dashes } = data.variants[variant];
  return { class: "line", stroke: colour, "stroke-dasharray": dashes.map((d) => 2 * d).join(" ") };
}

const key = (variant) =>
  svg("svg", { class: "key", width: 24, height: 8 }, svg("path", { d: "M0 4h24", ...stroke(variant) }));

// Maps the values' range onto [from, to], with round ticks. `widen` ends the range on ticks.
function scale(values, from, to, { widen = false, least = 0 }) {
  const known = values.filter((value) => value !== null);
  let low = known.reduce((a, b) => Math.min(a, b), known[0] ?? 0);
  let high = known.reduce((a, b) => Math.max(a, b), low);
  if (high - low <= 1e-9 * Math.abs(high)) {
    [low, high] = low === 0 ? [0, 1] : [low - Math.abs(low) / 2, high + Math.abs(high) / 2];
  }
  const rough = (high - low) / (widen ? 6 : 5);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((m) => m * power >= rough * 0.999));
  const first = widen ? Math.floor(low / step + 1e-3) : Math.ceil(low / step - 1e-9);
  const last = widen ? Math.ceil(high / step - 1e-3) : Math.floor(high / step + 1e-9);
  if (widen) [low, high] = [first * step, last * step];
  const place = (value) => +(from + ((value - low) / (high - low)) * (to - from)).toFixed(1);
  place.ticks = Array.from({ length: last - first + 1 }, (_, i) => (first + i) * step);
  return place;
}

function drawChart(chart, width) {
  const axis = chart.axis ? "x" : byId("axis").value;
  const bands = byId("bands").checked;
  const lines = chart.series
    .filter((series) => !hidden.has(series.variant))
    .map((series) => ({
      variant: series.variant,
      points: series.x[axis]
        .map((x, i) => ({ x, mean: series.mean[i], error: series.error[i] }))
        .filter((point) => point.x !== null && point.mean !== null),
    }))
    .filter((line) => line.points.length);
  const points = lines.flatMap((line) => line.points);
  const height = Math.max(170, Math.round(width * 0.55));
  const [left, right, floor] = [44, width - 10, height - 36];
  const xs = chart.axis ? [...chart.ticks.keys()] : [0, ...points.map((point) => point.x)];
  const ys = points.flatMap((p) => (bands ? [p.mean - (p.error ?? 0), p.mean + (p.error ?? 0)] : [p.mean]));
  const x = scale(xs, left, right, { least: axis === "time" ? 0 : 1 });
  const y = scale(ys, floor, 10, { widen: true });
  const nameOf = (value) => (chart.axis ? chart.ticks[value] : format(value));
  const label = chart.axis || data.axes[axis];

  const plot = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title });
  const text = (content, x, y, anchor) =>
    plot.append(svg("text", { x, y, "text-anchor": anchor }, content));
  for (const tick of y.ticks) {
    plot.append(svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }));
    text(format(tick), left - 6, y(tick) + 4, "end");
  }
  for (const tick of chart.axis ? xs : x.ticks) text(nameOf(tick), x(tick), floor + 16, "middle");
  text(label, (left + right) / 2, height - 4, "middle");
  for (const line of lines) plot.append(...drawLine(line, x, y, bands));

  plot.addEventListener("pointerleave", () => (byId("tooltip").hidden = true));
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point.x) - ((event.clientX - box.left) * width) / box.width);
    const nearest = (among) => among.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const rows = lines.map((line) => ({ variant: line.variant, ...nearest(line.points) }));
    if (rows.length) showTooltip(event, `${label} ${nameOf(nearest(rows).x)}`, rows);
  });
  return plot;
}

function drawLine({ variant, points }, x, y, bands) {
  const fill = data.variants[variant].colour;
  const trace = (part, side) => part.map((p) => `${x(p.x)},${y(p.mean + side * p.error)}`).join(" ");
  const shapes = [];
  const known = bands ? points.filter((point) => point.error !== null) : [];
  if (known.length) {
    const outline = `${trace(known, 1)} ${trace(known.reverse(), -1)}`;
    shapes.push(svg("polygon", { class: "band", fill, points: outline }));
  }
  shapes.push(svg("polyline", { ...stroke(variant), points: trace(points, 0) }));
  if (points.length <= 12) {
    shapes.push(...points.map((p) => svg("circle", { cx: x(p.x), cy: y(p.mean), r: 2.6, fill })));
  }
  return shapes;
}

function showTooltip(event, heading, rows) {
  const tip = byId("tooltip");
  const line = ({ variant, mean, error }) => {
    const band = error === null ? "" : ` ± ${format(error)}`;
    return html("div", {}, key(variant), html("b", {}, format(mean)), `${band} ${data.variants[variant].label}`);
  };
  tip.replaceChildren(html("div", {}, heading), ...rows.sort((a, b) => b.mean - a.mean).map(line));
  tip.hidden = false;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 14, innerHeight - tip.offsetHeight))}px`;
}

const figures = [...document.querySelectorAll("[data-section]")].flatMap((section) =>
  data.sections[section.dataset.section].map((chart) => ({
    chart,
    figure: section.appendChild(html("figure", {})),
  })),
);

function drawAll() {
  const widths = figures.map(({ figure }) => figure.clientWidth);
  figures.forEach(({ chart, figure }, i) =>
    figure.replaceChildren(html("figcaption", {}, chart.title), drawChart(chart, widths[i])),
  );
}

if (figures.length) {
  data.variants.forEach(({ label }, variant) => {
    const button = html("button", { "aria-pressed": true, title: "Hide or show" }, key(variant), label);
    button.addEventListener("click", () => {
      if (!hidden.delete(variant)) hidden.add(variant);
      button.setAttribute("aria-pressed", !hidden.has(variant));
      drawAll();
    });
    byId("legend").append(button);
  });
  byId("controls").addEventListener("change", drawAll);
  addEventListener("resize", drawAll);
  drawAll();
}

byId("sample")?.addEventListener("change", (event) => {
  document.querySelectorAll(".step").forEach((step, i) => (step.hidden = i !== event.target.selectedIndex));
});
