// Asks the server for this page again and again, and puts in what has changed. The reader's place and choices stay.
"use strict";

{
  const POLL_MILLISECONDS = 1500;
  const notice = document.getElementById("notice");
  const hasPlots = typeof plots !== "undefined";
  const regions = (page) => [...page.querySelectorAll("[data-live]")];
  const served = new Map(regions(document).map((region) => [region.id, region.innerHTML]));
  let [tag, asked, timer, heard, isPressed] = [null, 0, null, new Date(), false];

  function replace(region, newer) {
    const kept = (selector, read) => new Map([...region.querySelectorAll(selector)].map((each, at) => [each.id || at, read(each)]));
    const [open, scrolled] = [kept("details", (each) => each.open), kept(".scrolls", (each) => each.scrollLeft)];
    const ticked = new Set([...region.querySelectorAll("input[name]:checked")].map((box) => box.value));
    const focused = region.contains(document.activeElement) && document.activeElement.id;
    served.set(region.id, newer.innerHTML);
    region.replaceChildren(...newer.childNodes);
    region.querySelectorAll("details").forEach((each, at) => (each.open = open.get(each.id || at) ?? false));
    region.querySelectorAll(".scrolls").forEach((each, at) => (each.scrollLeft = scrolled.get(each.id || at) ?? 0));
    region.querySelectorAll("input[name]").forEach((box) => (box.checked = ticked.has(box.value)));
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  }

  // Gives whether all of it was taken. A region waits while the reader is clicking in it or has selected its text.
  function take(page) {
    const selection = getSelection();
    let isWhole = true;
    document.title = page.title;
    for (const newer of regions(page).filter((each) => served.get(each.id) !== each.innerHTML)) {
      const region = document.getElementById(newer.id);
      if (isPressed || (!selection.isCollapsed && region.contains(selection.anchorNode))) isWhole = false;
      else replace(region, newer);
    }
    if (hasPlots) plots.take(page);
    return isWhole;
  }

  function warn(text) {
    notice.hidden = !text;
    notice.textContent = text && `${text} What follows is from ${heard.toLocaleTimeString()}.`;
  }

  async function poll() {
    clearTimeout(timer);
    const turn = ++asked;
    const address = new URL(location);
    if (hasPlots && plots.zoomed()) address.searchParams.set("zoom", plots.zoomed());
    let answer, text;
    try {
      answer = await fetch(address, { cache: "no-store", headers: tag ? { "If-None-Match": tag } : {} });
      text = await answer.text();
    } catch {
      answer = null;
    }
    if (turn !== asked) return;
    if (!document.hidden) timer = setTimeout(poll, POLL_MILLISECONDS);
    if (!answer) return warn("The server does not answer.");
    const page = new DOMParser().parseFromString(text, "text/html");
    if (answer.status >= 400) {
      if (document.getElementById("message")) return;
      return warn(page.getElementById("message")?.textContent ?? `The server answered ${answer.status}.`);
    }
    if (document.getElementById("message")) return location.reload();
    if (answer.ok) tag = take(page) ? answer.headers.get("ETag") : null;
    heard = new Date();
    warn("");
  }

  addEventListener("pointerdown", () => (isPressed = true), true);
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isPressed = false), true);
  let zoomed = hasPlots && plots.zoomed();
  addEventListener("hashchange", () => hasPlots && zoomed !== (zoomed = plots.zoomed()) && poll());
  document.addEventListener("visibilitychange", () => document.hidden || poll());
  timer = setTimeout(poll, zoomed ? 0 : POLL_MILLISECONDS);
}
