// Under `report --watch` the file is rewritten, and a file can only be read again by a reload.
"use strict";

{
  const SECONDS = 5;
  const ABANDONED_SECONDS = 120;
  const notice = document.getElementById("written");
  let due = Date.now() + SECONDS * 1000;
  for (const name of ["pointerdown", "pointermove", "keydown", "wheel"]) {
    addEventListener(name, () => (due = Math.max(due, Date.now() + 2000)), true); // not under the reader's hand
  }
  if (Date.now() - Date.parse(notice.querySelector("time").dateTime) > ABANDONED_SECONDS * 1000) {
    notice.classList.add("finding", "warning");
    notice.querySelector("span").textContent = "It is no longer being rewritten, and the run may have ended since.";
  } else {
    setInterval(() => Date.now() > due && !document.hidden && location.reload(), 500);
  }
}
