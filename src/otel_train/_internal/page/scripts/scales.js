// The arithmetic of a plot: ranges, smoothing, and a log scale that has room for negative values.
"use strict";

const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

// `from` rises. Past its ends the line through the first and last points goes on.
function interpolated(x, from, to) {
  const after = from.findIndex((each) => each > x);
  const [first, last] = after > 0 ? [after - 1, after] : [0, from.length - 1];
  return to[first] + ((x - from[first]) * (to[last] - to[first])) / (from[last] - from[first] || 1);
}

// Each value becomes the mean of those within half the width. Each counts for the steps since the one before it.
function smoothed(xs, { values, steps = xs }, width) {
  const known = values.flatMap((value, at) => (value === null ? [] : [at]));
  const weight = (at) => (at ? steps[at] - steps[at - 1] : steps[1] - steps[0]) || 1e-9;
  const result = values.map(() => null);
  let [first, end] = [0, 0];
  for (const at of known) {
    while (end < known.length && xs[known[end]] <= xs[at] + width / 2) end++;
    while (xs[known[first]] < xs[at] - width / 2) first++;
    // Summed afresh: one value of 1e30 would spoil a running sum for good.
    let [sum, weights] = [0, 0];
    for (let other = first; other < end; other++) {
      sum += values[known[other]] * weight(known[other]);
      weights += weight(known[other]);
    }
    result[at] = sum / weights;
  }
  return result;
}

// How values are placed on the y axis, and that axis's layout for the values that are in view.
function scaleOf(every, inView, isLog, { fromZero, marks }) {
  const padded = (low, high) => {
    if (fromZero && !isLog) return [0, high * 1.1 || 1];
    const room = (high - low) * 0.06 || Math.abs(high) || 1;
    return [low - room * (marks?.length && high > low ? 2.5 : 1), high + room]; // the marks lie under the curves
  };
  const rangeOf = (place) => (inView.length ? { range: padded(place(lowest(inView)), place(highest(inView))) } : {});
  const same = (value) => value;
  if (!isLog || every.every((value) => value === 0)) return { place: same, layout: { type: "linear", ...rangeOf(same) } };
  if (lowest(every) > 0) return { place: same, layout: { type: "log", ...rangeOf(Math.log10) } };
  // Linear around 0, and logarithmic in both directions from there.
  const sizes = every.map(Math.abs).filter(Boolean).sort((a, b) => a - b);
  const unit = 10 ** Math.floor(Math.log10(sizes[Math.floor(sizes.length / 20)]));
  const place = (value) => (value === null ? null : Math.asinh(value / unit));
  const decades = Math.ceil(Math.log10(sizes.at(-1) / unit));
  const stride = Math.ceil((decades + 1) / 6);
  const ticks = Array.from({ length: decades / stride + 2 }, (_, at) => Number((unit * 10 ** (at * stride)).toPrecision(1)));
  const values = [...ticks.map((each) => -each).reverse(), 0, ...ticks];
  const ticktext = values.map((each) => (Math.abs(each) >= 1e5 ? each.toExponential() : String(each)));
  return { place, layout: { type: "linear", ...rangeOf(place), tickvals: values.map(place), ticktext } };
}
