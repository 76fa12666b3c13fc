// The first page: the cluster's totals, and its nodes by pool and zone.

import { live } from "./api.js";
import { cells } from "./cells.js";
import {
  apps,
  cluster,
  derived,
  load,
  matching,
  sortedNodes,
  sortedServices,
  totalLoad,
  unsettled,
} from "./cluster.js";
import { h } from "./dom.js";
import { byName, number, percent, plural, resourceName } from "./format.js";
import * as parts from "./parts.js";
import { option, setOptions, to } from "./route.js";

const MOST_CARDS = 36; // Beyond that, each node is a cell on a canvas.
const MOST_GAUGES = 1000; // And beyond that, a cell is too small for bars, and is shaded.
const MOST_BLOCKS = 48;
const MOST_IN_KEY = 10;
const MOST_UNSETTLED = 6;

const offered = derived(() => {
  const names = new Set(["cpu", "memory"]);
  for (const node of cluster.nodes.values())
    for (const name in node.resources) node.resources[name] && names.add(name);
  return [...names];
});

const layout = derived((query, resource) => {
  const nodes = matching(sortedNodes(), query, (node) => node.words);
  const grouped = (items, field) =>
    [...Map.groupBy(items, (node) => node[field])].sort(([a], [b]) => byName(a, b));
  const pools = grouped(nodes, "pool").map(([name, members]) => {
    return {
      name,
      count: members.length,
      load: totalLoad(members, resource),
      zones: grouped(members, "zone"),
    };
  });
  return {
    count: nodes.length,
    pools: pools.sort((a, b) => (b.name === "default") - (a.name === "default")),
  };
});

export function mapPage() {
  const resource = offered().includes(option("by")) ? option("by") : "cpu";
  const { count, pools } = layout(option("q"), resource);
  const isMeasured = ["cpu", "memory"].includes(resource);
  const shade = count > MOST_GAUGES && (isMeasured && option("shade") === "used" ? "used" : "reserved");
  const look = { resource, app: apps().has(option("app")) ? option("app") : "", count, shade, isMeasured };
  const choices = offered().map((name) => [name, resourceName(name)]);
  const actions = [
    parts.filterBox("Filter by name, state or label"),
    parts.appChooser(),
    count > MOST_CARDS && parts.chooser("Resource", "by", choices),
    shade &&
      isMeasured &&
      !look.app &&
      parts.chooser("Shade by", "shade", [
        ["", "Reserved"],
        ["used", "Used"],
      ]),
  ];
  return [
    parts.header("Map", { actions }),
    totals(),
    !cluster.nodes.size
      ? parts.empty("No node has joined yet.", "Add one with ", h("code", "orlop agent --join TOKEN"), ".")
      : !count
        ? parts.empty("No node matches.")
        : [key(look), pools.map((pool) => poolCard(pool, look))],
    h(
      ".columns",
      parts.card("Rolling out or in trouble", unsettledList()),
      parts.card(
        "Latest events",
        parts.once(live("/events?limit=6"), parts.eventList),
        parts.link("#/events", "All"),
      ),
    ),
  ];
}

const totals = derived(() => {
  const nodes = sortedNodes();
  const sum = (field) => sortedServices().reduce((total, service) => total + service[field], 0);
  const unwell = [...Map.groupBy(nodes, (node) => node.condition)].filter(
    ([condition]) => condition !== "ready",
  );
  const flag = (href, state, count) =>
    h("a.badge", { href, key: state, class: parts.tone(state) }, `${number(count)} ${state}`);
  const flags = unwell.map(([state, some]) => flag(`#/nodes?q=${state}`, state, some.length));
  const tasks = nodes.reduce((total, node) => total + node.tasks, 0);
  return h(
    ".tiles",
    parts.tile(
      "Nodes",
      number(nodes.length),
      h(".flags", flags.length ? flags : h(".note", nodes.length > 0 && "All are ready")),
    ),
    parts.tile(
      "Tasks",
      [number(tasks), h("small", ` in ${plural(apps().size, "app")}`)],
      h(
        ".flags",
        sum("pending") ? flag("#/waiting", "pending", sum("pending")) : h(".note", "None is waiting"),
      ),
    ),
    ["cpu", "memory", "gpu"]
      .filter((name) => offered().includes(name))
      .map((name) => parts.loadTile(name, totalLoad(nodes, name))),
  );
});

function key({ app, count, resource, shade, isMeasured }) {
  const item = (kind, text) => h("span.named", h("span.swatch", { class: kind }), text);
  const toggle = (name) =>
    h(
      "button.named",
      {
        key: name,
        "aria-pressed": String(name === app),
        onclick: () => setOptions({ app: name === app ? "" : name }),
      },
      parts.swatch(name),
      name,
    );
  if (count > MOST_CARDS) {
    const name = resourceName(resource);
    const fills = app
      ? [item(`hue${parts.hueOf(app)}`, app), !shade && item("other", "other apps")]
      : shade
        ? h("span.named", `${name} ${shade}: none`, h("span.swatch.ramp"), "all")
        : [item("reserved", `${name} reserved`), isMeasured && item("used", "used")];
    const states = [
      ["quiet", "cordoned"],
      ["busy", "draining"],
      ["warn", "suspect or impaired"],
      ["bad", "lost"],
    ];
    return h(
      ".key",
      h(".apps", fills),
      states.map(([kind, text]) => item(kind, text)),
    );
  }
  const names = [...apps().keys()];
  const more = names.length > MOST_IN_KEY && h("span.dim", `and ${number(names.length - MOST_IN_KEY)} more`);
  return h(
    ".key",
    h(".apps", names.slice(0, MOST_IN_KEY).map(toggle), more),
    item("reserved", "reserved"),
    item("used line", "used"),
  );
}

function poolCard({ name, count, load, zones }, look) {
  const settings = cluster.pools.get(name);
  const about = [
    plural(count, "node"),
    settings?.strategy,
    settings?.exclusive && "exclusive",
    load.total && `${percent(load.reserved, load.total)} of ${resourceName(look.resource)} reserved`,
  ];
  const asCells = look.count > MOST_CARDS;
  const zone = ([label, nodes]) =>
    h(
      ".zone",
      { key: label, style: { "--nodes": nodes.length } },
      (label || zones.length > 1) &&
        h("h3", label ? `Zone ${label}` : "No zone", asCells && h("span", number(nodes.length))),
      asCells
        ? cells(nodes, look, `Pool ${name}${label && `, zone ${label}`}`, nodeCard)
        : h(
            ".node-cards",
            nodes.map((node) => nodeCard(node, look)),
          ),
    );
  const aside = h("span.dim", about.filter(Boolean).join(" · "));
  return parts.card(`Pool ${name}`, h(".zones", zones.map(zone)), aside);
}

function nodeCard(node, { app }) {
  const row = (resource, gauge) => {
    const { reserved, total } = load(node, resource);
    const figure = h("span.figure", percent(reserved, total));
    return (
      total > 0 && [
        h("span.dim", resourceName(resource)),
        gauge ?? parts.meter(resource, load(node, resource)),
        figure,
      ]
    );
  };
  return h(
    "a.node-card",
    { key: node.name, href: to.node(node.name), class: node.condition },
    h(
      ".top",
      h("strong", node.name),
      node.condition === "ready" ? h("span.dim", plural(node.tasks, "task")) : parts.badge(node.condition),
    ),
    blocks(node, app),
    h(".gauges", row("cpu"), row("memory"), row("gpu", parts.devices(node.gpus))),
  );
}

/** One block for each task, in its app's hue. It is hollow until the task is up. */
function blocks(node, chosen) {
  const all = [];
  for (const { service, app, tasks, ready } of node.shares) {
    for (let index = 0; index < tasks && all.length < MOST_BLOCKS; index++) {
      const hue = chosen && app !== chosen ? "other" : `hue${parts.hueOf(app)}`;
      const kind = index < ready ? hue : `${hue} hollow`;
      all.push(h("span.block", { class: kind, title: index < ready ? service : `${service} (not ready)` }));
    }
  }
  return h(".blocks", all, node.tasks > all.length && h("span.dim", `+${number(node.tasks - all.length)}`));
}

function unsettledList() {
  const services = unsettled();
  if (!apps().size)
    return parts.empty("Nothing is deployed.", "Run ", h("code", "orlop up"), " beside a Compose file.");
  if (!services.length) return parts.empty("Every service is as it should be.");
  const row = (service) =>
    h(
      "li",
      { key: `${service.app}/${service.name}` },
      h(".what", parts.serviceLink(service)),
      parts.badge(service.state),
      parts.progress(service),
    );
  const more = services.length - MOST_UNSETTLED;
  return h(
    "ul.feed",
    services.slice(0, MOST_UNSETTLED).map(row),
    more > 0 && h("li", parts.link("#/apps?only=unsettled", `${number(more)} more`)),
  );
}
