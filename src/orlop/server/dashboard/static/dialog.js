// One modal dialog at a time, and short notices of what was done. The browser traps and returns the focus.

import { askAgain } from "./api.js";
import { hurry } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { sentence } from "./format.js";
import { button } from "./parts.js";

const NOTICE_MS = 6000;
let current = null;
let notices = [];
let serial = 0;

export function showDialog(label, view) {
  current = { label, view, key: ++serial };
  redraw();
}

export function closeDialog() {
  document.querySelector("dialog")?.close();
}

function notify(text) {
  const notice = h(".notice", { key: ++serial }, text);
  notices.push(notice);
  setTimeout(() => {
    notices = notices.filter((other) => other !== notice);
    redraw();
  }, NOTICE_MS);
  redraw();
}

/** Asks first. `run` gets the form's fields, and returns what to say. If it fails, the form stays. */
export function confirm({ title, verb, content, danger, run }) {
  let problem, busy;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    [problem, busy] = [null, true];
    redraw();
    try {
      notify(await run(new FormData(event.target)));
      closeDialog();
      askAgain();
      hurry();
    } catch (error) {
      problem = error;
    }
    busy = false;
    redraw();
  }
  showDialog(title, () =>
    h(
      "form",
      { onsubmit },
      h("h2", title),
      content,
      problem && h("p.problem", { role: "alert" }, sentence(problem.message), " ", problem.hint),
      h(
        ".actions",
        button("Cancel", closeDialog),
        h("button.primary", { class: danger && "danger", "aria-busy": busy && "true" }, verb),
      ),
    ),
  );
}

export function overlays() {
  return [current && dialog(current), h(".notices", { role: "status" }, notices)];
}

function dialog(shown) {
  function onclose() {
    if (current === shown) current = null;
    redraw();
  }
  const onmousedown = (event) => void (event.target === event.currentTarget && closeDialog());
  const after = (element, isNew) => isNew && element.showModal();
  return h(
    "dialog",
    { key: shown.key, "aria-label": shown.label, onclose, onmousedown, after },
    shown.view(),
  );
}
