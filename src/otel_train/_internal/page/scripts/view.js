// What the reader has chosen. It is kept in the address's fragment, so that a link or a reload shows the same view.
"use strict";

const view = {
  get chosen() {
    return new URLSearchParams(location.hash.slice(1));
  },
  get axis() {
    const chosen = this.chosen.get("axis");
    return ["tokens", "seconds"].includes(chosen) ? chosen : "steps";
  },
  get isLog() {
    return this.chosen.has("log");
  },
  // The share of the visible range that a smoothed value is the mean of.
  get smoothing() {
    return Math.min(20, Math.max(0, Number(this.chosen.get("smooth")) || 0)) / 100;
  },

  // A zoom keeps the axis that it was made on, so that a change of axis and back loses nothing.
  zoom(name = "x") {
    const [axis, ...ends] = (this.chosen.get(name) ?? "").split("~");
    const [low, high] = ends.map(Number);
    const isValid = ["steps", "tokens", "seconds", "columns"].includes(axis) && Number.isFinite(high - low);
    return isValid && low < high ? { axis, low, high } : null;
  },

  isShown(key, byDefault = true) {
    const chosen = this.chosen;
    if (chosen.getAll("show").includes(key)) return true;
    return byDefault && !chosen.getAll("hide").includes(key);
  },

  // `items` are those to change, each as [key, whether to show it, whether it is shown by default].
  show(items) {
    const others = (name) => this.chosen.getAll(name).filter((key) => !items.some((item) => item[0] === key));
    const changed = (wanted) => items.filter((item) => item[1] === wanted && item[2] !== wanted).map((item) => item[0]);
    this.set({ show: [...others("show"), ...changed(true)], hide: [...others("hide"), ...changed(false)] });
  },

  // A value is a text, a list of them, or null to go back to the default.
  set(changes) {
    const chosen = this.chosen;
    for (const [name, value] of Object.entries(changes)) {
      chosen.delete(name);
      [value ?? []].flat().forEach((each) => chosen.append(name, each));
    }
    history.replaceState(null, "", `#${chosen.toString().replaceAll("%7E", "~")}`);
    dispatchEvent(new Event("hashchange"));
  },
};
