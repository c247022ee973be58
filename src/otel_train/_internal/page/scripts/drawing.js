// Turns one figure's data, as `plots.py` has written it, into Plotly's traces and layout.
"use strict";

const COLOURS = 8;
const DASHES = ["solid", "dash", "dot"];
const FEW_POINTS = 60;
const FEW_KEPT_POINTS = 200;
const MARKS = {
  checkpoint: { name: "checkpoint", symbol: "triangle-up", size: 8, colour: "good", y: 0.02 },
  best: { name: "best checkpoint", symbol: "star", size: 13, colour: "good", y: 0.075 },
  judged: { name: "best evaluated checkpoint", symbol: "star", size: 13, colour: "good", y: 0.075 },
  nearest: { name: "nearest to the best value", symbol: "circle-open", size: 11, colour: "good", y: 0.075 },
  anomaly: { name: "anomaly", symbol: "triangle-down", size: 9, colour: "bad", y: 1, ruled: true },
  restart: { name: "restart", symbol: "diamond", size: 9, colour: "warning", y: 1, ruled: true },
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in any text.
const asText = (text) => text.replace(/[&<>]/g, (each) => `&#${each.charCodeAt(0)};`);
const along = (part, axis) => (part[axis.key] ?? []).map((x) => x / axis.per);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// What a click on its name in the legend hides.
const keyOf = (trace) => trace.run ?? (trace.thrownAway ? "thrown away" : trace.name);

// A trace with what of it is in view. `axis.range` is set if the reader has zoomed in.
function sighted(trace, axis, isShown) {
  const x = along(trace, axis);
  const [low, high] = axis.range ?? [-Infinity, Infinity];
  const places = x.flatMap((each, at) => (each >= low && each <= high ? [at] : []));
  const after = x.findIndex((each) => each > low);
  const around = places.length || after < 1 ? [] : [after - 1, after];
  const last = trace.steps?.[[...places, ...around].at(-1)];
  const isThinned = Boolean(axis.range) && last > (trace.thinnedFrom ?? Infinity);
  const shown = isShown(keyOf(trace)) && (trace.run !== undefined || isShown(trace.name));
  return { trace, x, places, around, isThinned, shown };
}

// Steps that were thrown away and runs that diverged don't set the scale, unless nothing else is in view.
function valuesInView(lines) {
  const of = (wanted, places) =>
    lines
      .filter((line) => line.shown && wanted(line.trace))
      .flatMap((line) => line[places].map((at) => line.trace.values[at]))
      .filter((value) => value !== null);
  const tiers = [(trace) => !trace.thrownAway && !trace.hasDiverged, (trace) => !trace.thrownAway, () => true];
  const found = ["places", "around"].flatMap((places) => tiers.map((wanted) => of(wanted, places)));
  return found.find((values) => values.length) ?? [];
}

function thinningInWords(lines, axis) {
  const shown = lines.filter((line) => line.shown && !line.trace.thrownAway);
  if (axis.range && shown.some((line) => line.trace.isCut && line.places.length)) {
    return document.body.dataset.served === undefined
      ? "This file has only the highs and lows of these curves. otel-train serve zooms in to all that the record has."
      : "Only the highs and lows are drawn. Zoom in further for more.";
  }
  const { trace, places, around } = shown.find((line) => line.isThinned) ?? {};
  if (!trace) return "";
  const point = (at) => `${trace.values[at] ?? "not finite"} at step ${trace.steps[at].toLocaleString("en")}`;
  const kept = places.length
    ? `it has ${counted(places.length, "point")} in view`
    : `it has no point in view, and the nearest are ${around.map(point).join(" and ")}`;
  return `The record is thinned here, to each stretch's lowest and highest value. Of ${trace.name} ${kept}.`;
}

function lineTraces(lines, axis, scale, smoothing) {
  const named = new Set();
  const [low, high] = axis.range ?? axis.whole;
  return lines.flatMap(({ trace, x, places, isThinned, shown }) => {
    const key = keyOf(trace);
    const isSparse = places.length <= FEW_POINTS;
    const isDotted = isThinned && places.length <= FEW_KEPT_POINTS; // a line between them was never measured
    const ink = colour(trace.thrownAway && trace.run === undefined ? "soft" : `line-${trace.colour % COLOURS}`);
    const whose = trace.thrownAway ? `${asText(trace.name)}, thrown away in attempt ${trace.thrownAway}` : asText(trace.name);
    const dash = trace.thrownAway ? "dot" : DASHES[Math.floor(trace.colour / COLOURS) % DASHES.length];
    const raw = {
      x,
      y: trace.values.map(scale.place),
      customdata: trace.values,
      name: asText(trace.run === undefined ? key : trace.name),
      meta: { key, whose },
      legendgroup: key,
      showlegend: !named.has(key),
      visible: shown ? true : trace.run === undefined ? "legendonly" : false,
      opacity: trace.thrownAway ? 0.6 : 1,
      mode: isDotted ? "markers" : isSparse && !(trace.thrownAway && places.length > 9) ? "lines+markers" : "lines",
      marker: { size: isDotted ? 6 : 5, color: ink },
      line: { color: ink, width: isSparse && !trace.thrownAway ? 2 : 1.2, dash },
      hovertemplate: `%{meta.whose}<br><b>%{customdata:.5~g}</b> at ${axis.format}<extra></extra>`,
    };
    named.add(key);
    if (!smoothing || !shown || isSparse || isDotted || trace.thrownAway) return [raw];
    const source = trace.means ?? trace;
    const values = smoothed(along(source, axis), source, smoothing * (high - low));
    const even = { x: along(source, axis), y: values.map(scale.place), customdata: values, mode: "lines" };
    return [
      { ...raw, opacity: 0.22, showlegend: false, hoverinfo: "skip", hovertemplate: null },
      { ...raw, ...even, meta: { key, whose: `${whose}, smoothed` }, line: { ...raw.line, width: 2 } },
    ];
  });
}

function markTraces(marks, axis, isShown) {
  return marks.map((mark, at) => {
    const style = MARKS[mark.kind];
    const [low, high] = axis.range ?? axis.whole;
    return {
      x: along(mark, axis),
      y: along(mark, axis).map((x) => (x >= low && x <= high ? style.y : null)),
      text: mark.texts.map(asText),
      yaxis: "y2",
      name: style.name,
      meta: { key: style.name },
      visible: isShown(style.name) || "legendonly",
      legendgroup: mark.kind,
      showlegend: marks.findIndex((other) => other.kind === mark.kind) === at,
      mode: "markers",
      cliponaxis: false,
      marker: { symbol: style.symbol, size: style.size, color: colour(style.colour) },
      hovertemplate: `%{text}<br>${axis.format}<extra></extra>`,
    };
  });
}

function rules(data, axis, scale, isShown) {
  const ruled = (data.marks ?? []).filter((mark) => MARKS[mark.kind].ruled && isShown(MARKS[mark.kind].name));
  const dashed = (name) => ({ type: "line", layer: "below", line: { color: colour(name), width: 1, dash: "dash" } });
  const found = ruled.flatMap((mark) =>
    along(mark, axis).map((x) => ({ ...dashed(MARKS[mark.kind].colour), x0: x, x1: x, yref: "paper", y0: 0, y1: 1 })),
  );
  const shaded = data.marks && isShown("thrown away") ? data.traces.filter((trace) => trace.thrownAway && !trace.colour) : [];
  for (const x of shaded.map((trace) => along(trace, axis)).filter((x) => x.length)) {
    const shade = { type: "rect", layer: "below", line: { width: 0 }, fillcolor: colour("soft"), opacity: 0.14 };
    found.push({ ...shade, x0: x[0], x1: x.at(-1), yref: "paper", y0: 0, y1: 1 });
  }
  const target = scale.place(data.target ?? null);
  return target === null ? found : [{ ...dashed("soft"), xref: "paper", x0: 0, x1: 1, y0: target, y1: target }];
}

function heatMap({ heat }, axis) {
  return {
    type: "heatmap",
    x: along(heat, axis),
    y: heat.ranks,
    z: heat.values,
    zmin: heat.range[0],
    zmax: heat.range[1],
    colorscale: [[0, colour("rule")], [0.5, colour("line-0")], [1, colour("line-1")]],
    colorbar: { thickness: 10, outlinewidth: 0 },
    hoverongaps: false,
    hovertemplate: `%{y}<br><b>%{z} ${heat.unit}</b> at ${axis.format}<extra></extra>`,
  };
}

// A rank that the verdict names is always labelled, and its neighbours make room.
function rankTicks({ ranks, blamed }) {
  const stride = Math.ceil(ranks.length / 20);
  const isClear = (at) => at % stride === 0 && blamed.every((other) => Math.abs(other - at) >= stride);
  const rows = ranks.flatMap((_, at) => (blamed.includes(at) || isClear(at) ? [at] : []));
  const text = (at) => (blamed.includes(at) ? `<b><span style="color:${colour("bad")}">${ranks[at]}</span></b>` : ranks[at]);
  return { tickvals: rows.map((at) => ranks[at]), ticktext: rows.map(text) };
}

// The sampled steps are ever further apart, so each gets a column of the same width.
function layerMap({ layers }) {
  const powers = layers.values.map((row) => row.map((value) => (value > 0 ? Math.log10(value) : null)));
  const known = powers.flat().filter((power) => power !== null);
  const zmin = known.length ? lowest(known) : 0;
  const zmax = Math.max(highest(known), zmin + 1);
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

// Gives Plotly's traces and layout, a note for the reader, and the height that the rows or the legend need.
function drawingOf(data, axis, isShown, { isLog, smoothing, isMain, width }) {
  const ticks = { gridcolor: colour("rule"), linecolor: colour("rule"), zeroline: false, automargin: true };
  const range = axis.range ?? axis.whole;
  const layout = {
    margin: { l: 54, r: 12, t: 12, b: 26 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("soft") },
    modebar: { bgcolor: "rgba(0, 0, 0, 0)", color: colour("soft"), activecolor: colour("accent") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("soft"), font: { color: colour("ink") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    legend: { orientation: "h", x: 0, y: 1.03, yanchor: "bottom", tracegroupgap: 0 },
    xaxis: { ...ticks, range: [...range], showgrid: false, showline: true, ticksuffix: axis.suffix ?? "" },
  };
  if (axis.key === "steps" && range[1] - range[0] < range[1] / 4) layout.xaxis.tickformat = ",";
  const rows = data.heat?.ranks ?? data.layers?.names;
  if (rows) {
    if (data.layers) Object.assign(layout.xaxis, { type: "category", nticks: Math.round(width / 80) });
    const labels = data.heat ? rankTicks(data.heat) : {};
    layout.yaxis = { type: "category", autorange: "reversed", automargin: true, showgrid: false, fixedrange: true, ...labels };
    const height = Math.min(420, 90 + 16 * rows.length);
    return { traces: [data.heat ? heatMap(data, axis) : layerMap(data)], layout, note: "", height };
  }
  const lines = data.traces.map((trace) => sighted(trace, axis, isShown));
  const every = lines.flatMap((line) => (line.shown ? line.trace.values : [])).filter((value) => value !== null);
  const scale = scaleOf(every, valuesInView(lines), isLog, data);
  const traces = [...lineTraces(lines, axis, scale, smoothing), ...markTraces(data.marks ?? [], axis, isShown)];
  const entries = traces.filter((trace) => trace.showlegend && trace.visible);
  const isComparison = data.traces.some((trace) => trace.run !== undefined);
  const isAnyHidden = entries.some((trace) => trace.visible !== true);
  Object.assign(layout, {
    showlegend: isComparison ? isMain || entries.length <= 4 : entries.length > 1 || isAnyHidden,
    yaxis: { ...ticks, ...scale.layout, fixedrange: true, exponentformat: data.fromZero ? "SI" : "e", minorloglabels: "complete" },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    shapes: rules(data, axis, scale, isShown),
  });
  const across = Math.max(1, Math.floor(width / (50 + 7 * highest(entries.map((trace) => trace.name.length)))));
  const legend = layout.showlegend ? 19 * Math.min(12, Math.ceil(entries.length / across) - 1) : 0;
  return { traces, layout, note: thinningInWords(lines, axis), legend };
}
