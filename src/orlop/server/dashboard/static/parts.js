// The small pieces that pages are made of.

import { apps, cluster, derived, now } from "./cluster.js";
import { h } from "./dom.js";
import { amount, duration, moment, number, percent, quantity, resourceName, sentence } from "./format.js";
import { option, setOptions, to } from "./route.js";

export const HUES = 10;
const TONES = {
  good: "ready running healthy leader",
  busy:
    "starting updating assigned preparing rolling-back draining stopping removing " +
    "booting pausing unpausing suspending resuming",
  warn: "waiting pending suspect degraded restarting rolled-back impaired",
  bad: "failed lost unhealthy down",
};
const TONE_OF = new Map(
  Object.entries(TONES).flatMap(([tone, all]) => all.split(" ").map((one) => [one, tone])),
);

export function tone(state) {
  return TONE_OF.get(state) ?? "quiet";
}

export function badge(state) {
  return h("span.badge", { class: tone(state) }, state);
}

const hues = new Map();
const allotHues = derived(() => {
  for (const app of hues.keys()) if (!apps().has(app)) hues.delete(app);
  const uses = Array(HUES).fill(0);
  for (const hue of hues.values()) uses[hue]++;
  for (const app of apps().keys()) {
    if (!hues.has(app)) uses[hues.set(app, uses.indexOf(Math.min(...uses))).get(app)]++;
  }
});

/** An app gets the least used hue, and keeps it while others come and go. */
export function hueOf(app) {
  allotHues();
  return hues.get(app) ?? 0;
}

export function swatch(app) {
  return h("span.swatch", { class: `hue${hueOf(app)}` });
}

export function link(href, ...content) {
  return h("a", { href }, content);
}

export function serviceLink({ app, name }) {
  return h(
    "a.named",
    { href: to.service(app, name) },
    swatch(app),
    h("span", h("span.dim", `${app}/`), name),
  );
}

export function button(label, onclick, props = {}) {
  return h("button", { type: "button", key: label, onclick, ...props }, label);
}

export function header(title, { crumbs = [], beside, actions } = {}) {
  return h(
    "header.page-head",
    h(
      ".title",
      crumbs.map(([href, text]) => [h("a.crumb", { href }, text), h("span.crumb", "/")]),
      h("h1", { tabindex: -1 }, title),
      beside,
    ),
    h(".actions", actions),
  );
}

export function card(title, content, aside) {
  return h("section.card", { key: title }, h(".card-head", h("h2", title), aside), content);
}

export function empty(title, ...advice) {
  return h(".empty", h("strong", title), advice.length > 0 && h("p", advice));
}

/** Calls `show` once there is an answer. */
export function once({ data, error }, show) {
  if (data !== undefined) return show(data);
  return error ? empty(sentence(error.message), error.hint) : h(".empty.dim", "Loading…");
}

export function tile(label, value, ...below) {
  return h(".tile", h(".label", label), h(".value", value), below);
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value && value.length !== 0);
  return h(
    "dl.facts",
    known.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function ago(time) {
  return h("time", { title: moment(time) }, `${duration(now() - time)} ago`);
}

export function width(part, whole) {
  return `${whole ? Math.min(100, (100 * part) / whole).toFixed(2) : 0}%`;
}

function describeLoad(resource, { total, reserved, used }) {
  const text = `${amount(resource, reserved)} of ${quantity(resource, total)} reserved`;
  return used === undefined ? text : `${text}, ${amount(resource, used)} used`;
}

/** The wide bar is what is reserved, and the line within it what is used. */
export function meter(resource, load) {
  const title = `${resourceName(resource)}: ${describeLoad(resource, load)}`;
  return h(
    ".meter",
    { role: "img", "aria-label": title, title },
    h(".reserved", { style: { width: width(load.reserved, load.total) } }),
    load.used !== undefined && h(".used", { style: { width: width(load.used, load.total) } }),
  );
}

export function loadTile(resource, load) {
  const used = load.used !== undefined && h("small", `${percent(load.used, load.total)} used`);
  return tile(
    [resourceName(resource), used],
    [percent(load.reserved, load.total), h("small", " reserved")],
    meter(resource, load),
    h(".note", `${amount(resource, load.reserved)} of ${quantity(resource, load.total)}`),
  );
}

export function devices(shares) {
  return h(
    ".devices",
    shares.map((share, index) => {
      const title = `GPU ${index}: ${percent(share, 1)} reserved`;
      return h(
        ".meter",
        { role: "img", "aria-label": title, title },
        h(".reserved", { style: { width: width(share, 1) } }),
      );
    }),
  );
}

export function stages(service) {
  const { ready, completed, running, outdated, failed, pending } = service;
  return [
    ["good", ready, "ready"],
    ["done", completed, "completed"],
    ["busy", Math.max(0, running - ready), "starting"],
    ["quiet", outdated, "on an earlier revision"],
    ["bad", failed, "failed"],
    ["warn", pending, "pending"],
  ].filter(([, count]) => count);
}

export function progress(service) {
  const parts = stages(service);
  const whole = Math.max(
    service.replicas,
    parts.reduce((sum, [, count]) => sum + count, 0),
  );
  const done = service.ready + service.completed;
  const title = parts.map(([, count, word]) => `${number(count)} ${word}`).join(", ") || "no tasks";
  const aria = { "aria-valuenow": done, "aria-valuemax": service.replicas, "aria-valuetext": title };
  return h(
    ".progress",
    h(
      ".track",
      { role: "progressbar", "aria-label": "Replicas", title, ...aria },
      parts.map(([kind, count]) => h("span", { class: kind, style: { width: width(count, whole) } })),
    ),
    h("span.count", `${number(done)}/${number(service.replicas)}`),
  );
}

export function filterBox(placeholder) {
  const oninput = (event) => setOptions({ q: event.target.value });
  return h("input.filter", {
    type: "search",
    placeholder,
    "aria-label": placeholder,
    value: option("q"),
    oninput,
  });
}

/** A menu that sets one option of the route. Choices are `[value, text]`. */
export function chooser(label, name, choices, alsoSet = {}) {
  const onchange = (event) => setOptions({ ...alsoSet, [name]: event.target.value });
  const value = choices.some(([one]) => one === option(name)) ? option(name) : choices[0]?.[0];
  return h(
    "select",
    { key: name, "aria-label": label, value, onchange },
    choices.map(([one, text]) => h("option", { key: one, value: one }, text)),
  );
}

export function appChooser() {
  return chooser("App", "app", [["", "All apps"], ...[...apps().keys()].map((app) => [app, app])]);
}

export function eventList(events) {
  if (!events.length) return empty("Nothing has happened yet.");
  const row = (event) =>
    h(
      "li",
      { key: event.id },
      h(
        ".what",
        eventSubject(event),
        " ",
        event.message,
        event.author && h("span.dim", ` · ${event.author}`),
      ),
      ago(event.time),
    );
  return h("ul.feed", events.toReversed().map(row));
}

export function eventSubject({ app, service, node }) {
  if (service) return serviceLink({ app, name: service });
  return app ? link(to.app(app), app) : node && nodeLink(node);
}

/** Events tell of nodes that have gone, or have yet to join. */
export function nodeLink(name) {
  return cluster.nodes.has(name) ? link(to.node(name), name) : name;
}
