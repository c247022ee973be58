// Draws each figure's data, as `plots.py` has written it, with Plotly.
"use strict";

const controls = document.getElementById("controls");
const figures = [...document.querySelectorAll("#plots figure")].map((element) => ({
  element,
  drawing: element.querySelector(".drawing"),
  data: JSON.parse(element.querySelector("script").textContent),
}));
const followAxis = figures.filter((figure) => !figure.data.byTime);
const drawn = new Set();
let zoom = null;

const COLOURS = 8;
const DASHES = ["solid", "dash", "dot"];
const FEW_POINTS = 60;
const MARKS = {
  checkpoint: { name: "checkpoint", symbol: "triangle-up", size: 8, colour: "good", y: 0.02 },
  best: { name: "best checkpoint", symbol: "star", size: 14, colour: "good", y: 0.09 },
  anomaly: { name: "anomaly", symbol: "triangle-down", size: 9, colour: "bad", y: 1, ruled: true },
  restart: { name: "restart", symbol: "diamond", size: 9, colour: "warning", y: 1, ruled: true },
};
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]], // none that sends anything
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in any text.
const asText = (text) => text.replace(/[&<>]/g, (each) => `&#${each.charCodeAt(0)};`);
const isShown = (trace) => trace.run === undefined || document.querySelector(`[data-run="${trace.run}"]`).checked;

function axisOf(figure) {
  if (figure.data.layers) return { key: "steps", per: 1 };
  const key = figure.data.byTime ? "seconds" : controls.axis.value;
  if (key !== "seconds") return { key, per: 1, format: key === "steps" ? "step %{x:,}" : "%{x:.4s} tokens" };
  const parts = (figure.data.byTime ? [figure] : followAxis).flatMap(({ data }) => (data.heat ? [data.heat] : data.traces));
  const longest = Math.max(...parts.map((part) => part.seconds.at(-1)));
  const [suffix, per] = longest < 300 ? [" s", 1] : longest < 3 * 3600 ? [" min", 60] : [" h", 3600];
  return { key, per, suffix, format: `%{x:.4g}${suffix}` };
}

const along = (part, axis) => (part[axis.key] ?? []).map((x) => x / axis.per);

function lines(figure, axis) {
  const named = new Set();
  return figure.data.traces.map((trace) => {
    const isFirst = !named.has(trace.name); // a restarted job has a trace for each run
    named.add(trace.name);
    const isSparse = trace.values.length <= FEW_POINTS;
    return {
      x: along(trace, axis),
      y: trace.values,
      name: asText(trace.name),
      legendgroup: String(trace.colour),
      showlegend: isFirst,
      ...(trace.run === undefined ? {} : { visible: isShown(trace) }),
      mode: isSparse ? "lines+markers" : "lines",
      marker: { size: 5 },
      line: {
        color: colour(`line-${trace.colour % COLOURS}`),
        width: isSparse ? 2 : 1.2,
        dash: DASHES[Math.floor(trace.colour / COLOURS) % DASHES.length],
      },
      hovertemplate: `%{fullData.name}<br><b>%{y:.5~g}</b> at ${axis.format}<extra></extra>`,
    };
  });
}

function marks(figure, axis) {
  return (figure.data.marks ?? []).map((mark, at, all) => {
    const style = MARKS[mark.kind];
    return {
      x: along(mark, axis),
      y: mark.texts.map(() => style.y),
      text: mark.texts.map(asText),
      yaxis: "y2",
      name: style.name,
      legendgroup: mark.kind,
      showlegend: all.findIndex((other) => other.kind === mark.kind) === at,
      mode: "markers",
      cliponaxis: false,
      marker: { symbol: style.symbol, size: style.size, color: colour(style.colour) },
      hovertemplate: `%{text}<br>${axis.format}<extra></extra>`,
    };
  });
}

function rules(figure, axis) {
  const ruled = (figure.data.marks ?? []).filter((mark) => MARKS[mark.kind].ruled);
  const dashed = (name) => ({ type: "line", layer: "below", line: { color: colour(name), width: 1, dash: "dash" } });
  const found = ruled.flatMap((mark) =>
    along(mark, axis).map((x) => ({ ...dashed(MARKS[mark.kind].colour), x0: x, x1: x, yref: "paper", y0: 0, y1: 1 })),
  );
  const target = figure.data.target ?? null;
  return target === null ? found : [{ ...dashed("soft"), xref: "paper", x0: 0, x1: 1, y0: target, y1: target }];
}

function heatMap({ heat }, axis) {
  return {
    type: "heatmap",
    x: along(heat, axis),
    y: heat.ranks,
    z: heat.values,
    zmin: 0,
    zmax: heat.top,
    colorscale: [[0, colour("card")], [0.5, colour("line-0")], [1, colour("line-1")]],
    colorbar: { thickness: 10, outlinewidth: 0 },
    hoverongaps: false,
    hovertemplate: `%{y}<br><b>%{z} ms</b> at ${axis.format}<extra></extra>`,
  };
}

// The sampled steps are ever further apart, so each gets a column of the same width.
function layerMap({ layers }) {
  const powers = layers.values.map((row) => row.map((value) => (value > 0 ? Math.log10(value) : null)));
  const known = powers.flat().filter((power) => power !== null);
  const zmin = known.reduce((a, b) => Math.min(a, b), known[0] ?? 0);
  const zmax = Math.max(known.reduce((a, b) => Math.max(a, b), zmin), zmin + 1);
  const stride = Math.ceil((zmax - zmin) / 5);
  const tickvals = [0, 1, 2, 3, 4, 5].map((at) => Math.ceil(zmin) + at * stride);
  return {
    type: "heatmap",
    x: layers.steps.map((step) => step.toLocaleString("en")),
    y: layers.names.map(asText),
    z: powers.map((row, at) => row.map((power, step) => (layers.values[at][step] === 0 ? zmin : power))),
    customdata: layers.values,
    zmin,
    zmax,
    colorscale: [[0, colour("rule")], [0.5, colour("line-0")], [1, colour("line-1")]],
    colorbar: { thickness: 10, outlinewidth: 0, tickvals, ticktext: tickvals.map((power) => `1e${power}`) },
    hoverongaps: false,
    hovertemplate: "%{y}<br><b>%{customdata:.4~g}</b> at step %{x}<extra></extra>",
  };
}

// The same for all, so that a step lies at one place in the plots that are above one another.
function sharedRange(axis) {
  const parts = followAxis.flatMap(({ data }) => [...data.traces, ...(data.marks ?? [])]).filter((part) => part[axis.key]);
  const ends = parts.flatMap((part) => [part[axis.key][0] / axis.per, part[axis.key].at(-1) / axis.per]);
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  const room = (last - first) / 80 || 1;
  const [minallowed, maxallowed] = [first - room, last + room];
  const whole = { autorangeoptions: { minallowed, maxallowed } };
  return zoom ? { ...whole, range: [...zoom] } : { ...whole, autorange: true };
}

function draw(figure) {
  const { data, drawing } = figure;
  const axis = axisOf(figure);
  const rows = data.heat?.ranks ?? data.layers?.names;
  const map = data.heat ? heatMap(data, axis) : data.layers && layerMap(data);
  const traces = map ? [map] : [...lines(figure, axis), ...marks(figure, axis)];
  const isLog = controls.log.checked && data.traces.some((trace) => trace.values.some((value) => value > 0));
  const ticks = { gridcolor: colour("rule"), linecolor: colour("rule"), zeroline: false, automargin: true };
  const range = data.layers ? { type: "category", nticks: 12 } : data.byTime ? { autorange: true } : sharedRange(axis);
  const scale = { type: isLog ? "log" : "linear", rangemode: data.fromZero ? "tozero" : "normal" };
  const [level, ...others] = new Set(data.traces.flatMap((trace) => trace.values));
  if (level > 0 && !others.length && !isLog) scale.range = [0, 2 * level]; // or Plotly shows it within ±1
  const layout = {
    margin: { l: 54, r: 12, t: 12, b: 26 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("soft") },
    modebar: { bgcolor: "rgba(0, 0, 0, 0)", color: colour("soft"), activecolor: colour("accent") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("soft"), font: { color: colour("ink") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    showlegend: data.traces.every((trace) => trace.run === undefined) && traces.filter((t) => t.showlegend).length > 1,
    legend: { orientation: "h", x: 0, y: 1.03, yanchor: "bottom" },
    xaxis: { ...ticks, ...range, showgrid: false, showline: true, ticksuffix: axis.suffix ?? "" },
    yaxis: map
      ? { type: "category", autorange: "reversed", automargin: true, showgrid: false }
      : { ...ticks, ...scale, exponentformat: data.fromZero ? "SI" : "e", minorloglabels: "complete" },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    shapes: rules(figure, axis),
  };
  if (map) drawing.style.height = `${Math.min(420, 90 + 16 * rows.length)}px`;
  Plotly.react(drawing, traces, layout, CONFIG);
  if (!drawn.has(figure) && !data.byTime) drawing.on("plotly_relayout", (change) => shareZoom(figure, change));
  drawn.add(figure);
}

function shareZoom(zoomed, change) {
  if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
  const { autorange, range } = zoomed.drawing.layout.xaxis;
  zoom = autorange ? null : range;
  followAxis.filter((figure) => figure !== zoomed && drawn.has(figure)).forEach(draw);
}

controls.hidden = document.getElementById("plots").hidden = false;
controls.querySelector("[value=tokens]").disabled = !followAxis.some(({ data }) => data.traces.some((t) => t.tokens));
document.addEventListener("change", (event) => {
  if (event.target.name === "axis") zoom = null;
  drawn.forEach(draw);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawn.forEach(draw));

// A run may have two hundred values, so all but the first few are drawn when they come into view.
const AT_ONCE = 12;
const watcher = new IntersectionObserver((entries) => {
  const seen = entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target);
  figures.filter((figure) => seen.includes(figure.element) && !drawn.has(figure)).forEach(draw);
}, { rootMargin: "400px" });
figures.slice(0, AT_ONCE).forEach(draw);
figures.slice(AT_ONCE).forEach((figure) => watcher.observe(figure.element));
