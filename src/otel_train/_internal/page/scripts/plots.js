// Keeps the figures in step with the reader's view, and with newer data if the page is served.
"use strict";

const plots = (() => {
  const AT_ONCE = 12; // a run may have two hundred values, so the rest are drawn when they come into view
  const controls = document.getElementById("controls");
  const holder = document.getElementById("plots");
  let figures = [];
  let isDragging = false;

  const following = () => figures.filter((figure) => !figure.data.axis);
  const zoomName = (figure) => (figure.data.axis ? `x.${figure.key}` : "x");
  const boxes = () => [...document.querySelectorAll("input[data-run]")];
  const byDefault = (key) => boxes().find((box) => box.dataset.run === key)?.defaultChecked ?? true;
  const isShown = (key) => view.isShown(key, byDefault(key));
  const hasTokens = () => following().some(({ data }) => data.traces.some((trace) => trace.tokens));
  const chosenAxis = () => (view.axis === "tokens" && !hasTokens() ? "steps" : view.axis);

  // On another axis, a zoom covers the same steps of the first curve that is shown.
  function zoomOn(key, name) {
    const zoom = view.zoom(name);
    if (!zoom || zoom.axis === key) return zoom && [zoom.low, zoom.high];
    const fits = (trace) => trace[key]?.length > 1 && trace[zoom.axis] && !trace.thrownAway && isShown(keyOf(trace));
    const curve = name === "x" && following().flatMap(({ data }) => data.traces).find(fits);
    return curve ? [zoom.low, zoom.high].map((x) => interpolated(x, curve[zoom.axis], curve[key])) : null;
  }

  // The whole range is the same for all that follow the chosen axis, so that a step lies at one place in each.
  function axisOf(figure) {
    const key = figure.data.axis ?? chosenAxis();
    const parts = (figure.data.axis ? [figure] : following())
      .flatMap(({ data }) => [...data.traces, ...(data.marks ?? []), ...(data.heat ? [data.heat] : [])])
      .filter((part) => part[key]?.length && (part.run === undefined || isShown(part.run)));
    const ends = parts.flatMap((part) => [part[key][0], part[key].at(-1)]);
    const [first, last] = ends.length ? [lowest(ends), highest(ends)] : [0, 1];
    const room = figure.data.heat ? 0 : (last - first) / 80 || 1;
    const whole = figure.data.layers ? [-0.5, figure.data.layers.steps.length - 0.5] : [first - room, last + room];
    const [suffix, per] = key !== "seconds" ? ["", 1] : last < 300 ? [" s", 1] : last < 3 * 3600 ? [" min", 60] : [" h", 3600];
    const format = { steps: "step %{x:,.0f}", tokens: "%{x:.4s} tokens" }[key] ?? `%{x:.4g}${suffix}`;
    const range = zoomOn(key, zoomName(figure))?.map((x) => x / per);
    return { key, per, suffix, format, whole: whole.map((x) => x / per), range };
  }

  function draw(figure) {
    const { element, drawing } = figure;
    const manner = { isLog: view.isLog, smoothing: view.smoothing, isMain: element.matches(".main"), width: drawing.clientWidth };
    figure.axis = axisOf(figure);
    const { traces, layout, note, height, legend } = drawingOf(figure.data, figure.axis, isShown, manner);
    drawing.style.height = height ? `${height}px` : `calc(var(--height) + ${legend}px)`;
    element.querySelector(".thinning").textContent = note;
    const reset = { name: "Reset zoom", title: "Reset zoom", icon: Plotly.Icons.home, click: () => zoomOut(figure) };
    // No button sends anything.
    figure.config ??= { displaylogo: false, showTips: false, doubleClick: false, modeBarButtons: [["zoom2d", "pan2d", reset, "toImage"]] };
    const size = { width: drawing.clientWidth, height: drawing.clientHeight };
    Plotly.react(drawing, traces, { ...layout, ...size, dragmode: figure.dragmode ?? layout.dragmode }, figure.config);
    if (!figure.isDrawn) listenTo(figure);
    figure.isDrawn = true;
    figure.isStale = false;
  }

  const zoomOut = (figure) => view.set({ [zoomName(figure)]: null });

  function listenTo(figure) {
    const { drawing } = figure;
    drawing.on("plotly_doubleclick", () => zoomOut(figure));
    drawing.on("plotly_relayout", (change) => {
      figure.dragmode = change.dragmode ?? figure.dragmode;
      if (!Object.keys(change).some((key) => key.startsWith("xaxis.range"))) return;
      const ends = drawing.layout.xaxis.range.map((x) => Number((x * figure.axis.per).toPrecision(10)));
      view.set({ [zoomName(figure)]: [figure.axis.key, ...ends].join("~") });
    });
    drawing.on("plotly_legendclick", ({ curveNumber, data }) => {
      const { key } = data[curveNumber].meta;
      view.show([[key, !isShown(key), byDefault(key)]]);
      return false;
    });
    drawing.on("plotly_legenddoubleclick", ({ curveNumber, data }) => {
      const { key } = data[curveNumber].meta;
      const curves = [...new Set(figure.data.traces.filter((trace) => !trace.thrownAway).map(keyOf))];
      const isAlone = curves.every((other) => other === key || !isShown(other));
      if (curves.includes(key)) showOnly(isAlone ? undefined : key, curves);
      return false;
    });
  }

  const showOnly = (only, keys) => view.show(keys.map((key) => [key, only === undefined || key === only, byDefault(key)]));

  function redraw() {
    controls.hidden = holder.hidden = !figures.length;
    controls.querySelector("[value=tokens]").disabled = !hasTokens();
    controls.axis.value = chosenAxis();
    controls.log.checked = view.isLog;
    controls.smooth.value = view.smoothing * 100;
    controls.reset.hidden = ![...view.chosen.keys()].some((name) => name === "x" || name.startsWith("x."));
    boxes().forEach((box) => (box.checked = isShown(box.dataset.run)));
    document.querySelectorAll("[data-only]").forEach((button) => (button.hidden = false));
    figures.forEach((figure) => (figure.isStale = true));
    drawWhatIsDue();
  }

  function drawWhatIsDue() {
    if (!isDragging) figures.filter((figure, at) => figure.isStale && (at < AT_ONCE || figure.isNear)).forEach(draw);
  }

  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      figures.filter((figure) => figure.element === target).forEach((figure) => (figure.isNear = isIntersecting));
    }
    drawWhatIsDue();
  }, { rootMargin: "400px" });

  // Takes the figures of this page, or of a newer copy of it. One that is here already is kept, with its drawing.
  function take(page) {
    const [before, counts] = [new Map(figures.map((figure) => [figure.key, figure])), new Map()];
    figures = [...page.querySelectorAll("#plots figure")].map((element) => {
      const title = element.getAttribute("aria-label");
      counts.set(title, (counts.get(title) ?? 0) + 1);
      const key = counts.get(title) > 1 ? `${title} ${counts.get(title)}` : title;
      const figure = before.get(key) ?? { key, element, drawing: element.querySelector(".drawing") };
      before.delete(key);
      figure.data = JSON.parse(element.querySelector("script").textContent);
      figure.element.querySelector("h2").replaceWith(element.querySelector("h2").cloneNode(true));
      return figure;
    });
    for (const gone of before.values()) {
      Plotly.purge(gone.drawing);
      gone.element.remove();
    }
    figures.forEach(({ element }, at) => {
      if (holder.children[at] !== element) holder.insertBefore(element, holder.children[at] ?? null);
      watcher.observe(element);
    });
    redraw();
  }

  controls.addEventListener("input", () => {
    const [axis, smooth] = [controls.axis.value, controls.smooth.value];
    view.set({ axis: axis === "steps" ? null : axis, log: controls.log.checked ? "1" : null, smooth: Number(smooth) ? smooth : null });
  });
  controls.reset.addEventListener("click", () => view.set(Object.fromEntries(figures.map((each) => [zoomName(each), null]))));
  document.addEventListener("click", ({ target }) => {
    if (target.matches("input[data-run]")) view.show([[target.dataset.run, target.checked, target.defaultChecked]]);
    if (target.matches("[data-only]")) showOnly(target.dataset.only || undefined, boxes().map((box) => box.dataset.run));
  });
  // A redraw in the middle of a drag would end the drag.
  holder.addEventListener("pointerdown", () => (isDragging = true));
  for (const name of ["pointerup", "pointercancel"]) {
    addEventListener(name, () => {
      isDragging = false;
      setTimeout(drawWhatIsDue);
    }, true);
  }
  let width = holder.parentElement.clientWidth;
  new ResizeObserver(() => {
    if (width !== (width = holder.parentElement.clientWidth)) requestAnimationFrame(redraw);
  }).observe(holder.parentElement);
  addEventListener("hashchange", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  take(document);

  // The range in which the server is to give all the points that it has.
  function zoomed() {
    const range = zoomOn(chosenAxis(), "x");
    return range && [chosenAxis(), ...range].join("~");
  }
  return { take, zoomed };
})();
