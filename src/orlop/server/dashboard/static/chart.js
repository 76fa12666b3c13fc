// A chart of a figure that holds its value from one change to the next.

import { h, redraw } from "./dom.js";
import { clock, moment } from "./format.js";

let pointer = null; // How far across, from 0 to 1. It is shared, so that charts can be read together.

/** `points` are `[time, value]`, in order. */
export function stepChart(title, points, from, until, { write, hue }) {
  const valueAt = (time) => points.findLast(([at]) => at <= time)?.[1] ?? 0;
  const shown = [[from, valueAt(from)], ...points.filter(([at]) => at > from)];
  const most = Math.max(...shown.map(([, value]) => value));
  const top = roundUp(most);
  const x = (time) => Math.min(100, (100 * (time - from)) / (until - from)).toFixed(2);
  const y = (value) => (100 - (100 * value) / top).toFixed(2);
  const line = `M0 ${y(shown[0][1])}${shown.map(([at, value]) => `H${x(at)}V${y(value)}`).join("")}H100`;
  const time = pointer === null ? until : from + pointer * (until - from);
  const when = until - from > 86400 ? moment : clock;

  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    pointer =
      event.type === "pointerleave" ? null : Math.max(0, Math.min(1, (event.clientX - box.left) / box.width));
    redraw();
  }

  const label = `${title}: ${write(valueAt(until))} now, and at most ${write(most)}`;
  return h(
    "figure.chart",
    { key: title, class: hue },
    h(
      "figcaption",
      h("span", `${title} `, h("strong", write(valueAt(time)))),
      pointer !== null && when(time),
    ),
    h(".scale", h("span", write(top)), h("span", write(0))),
    h(
      "svg",
      {
        viewBox: "0 0 100 100",
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": label,
        onpointermove: point,
        onpointerleave: point,
      },
      h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
      h("path.area", { d: `${line}V100H0Z` }),
      h("path.step", { d: line }),
      pointer !== null && h("path.cursor", { d: `M${100 * pointer} 0V100` }),
    ),
    h(".times", h("span", when(from)), h("span", "now")),
  );
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}
