// The list of nodes, and one node.

import { nodeButtons } from "./actions.js";
import { live, url } from "./api.js";
import { cluster, load, matching, sortedNodes } from "./cluster.js";
import { h } from "./dom.js";
import { amount, number, percent, plural, resourceName, sentence, taskName } from "./format.js";
import * as parts from "./parts.js";
import { option, to } from "./route.js";
import { table } from "./table.js";
import { MOST_TASKS, taskTable } from "./tasks.js";

function loadColumn(resource) {
  function cell(node) {
    const found = load(node, resource);
    const gauge = resource === "gpu" ? parts.devices(node.gpus) : parts.meter(resource, found);
    const figure = `${percent(found.reserved, found.total)} of ${amount(resource, found.total)}`;
    return found.total > 0 && h(".gauge", gauge, h("span.figure", figure));
  }
  const sortBy = (node) =>
    node.resources[resource] ? (node.reserved[resource] ?? 0) / node.resources[resource] : -1;
  return { title: resourceName(resource), cell, sortBy };
}

export function nodesPage() {
  const nodes = matching(sortedNodes(), option("q"), (node) => node.words);
  const text = (title, field) => ({ title, cell: (node) => node[field], sortBy: (node) => node[field] });
  const columns = [
    { ...text("Name", "name"), cell: (node) => parts.link(to.node(node.name), node.name) },
    { ...text("State", "condition"), cell: (node) => parts.badge(node.condition) },
    text("Pool", "pool"),
    nodes.some((node) => node.zone) && text("Zone", "zone"),
    { ...text("Tasks", "tasks"), class: "number" },
    loadColumn("cpu"),
    loadColumn("memory"),
    nodes.some((node) => node.gpus.length) && loadColumn("gpu"),
    { ...text("Address", "address"), class: "dim" },
  ];
  return [
    parts.header("Nodes", {
      beside: h("span.dim", number(nodes.length)),
      actions: parts.filterBox("Filter by name, state or label"),
    }),
    h(".card", nodes.length ? table(columns, nodes, (node) => node.name) : parts.empty("No node matches.")),
  ];
}

export function nodePage(name) {
  const node = cluster.nodes.get(name);
  const crumbs = [["#/nodes", "Nodes"]];
  if (!node) return [parts.header(name, { crumbs }), parts.empty("There is no such node.")];
  const resources = Object.keys(node.resources).filter((resource) => node.resources[resource]);
  const tasks = live(url`/tasks?node=${name}&limit=${MOST_TASKS}`);
  return [
    parts.header(name, { crumbs, beside: parts.badge(node.condition), actions: nodeButtons(node) }),
    node.problem && h(".callout.warn", `It takes no new work: ${node.problem}`),
    node.availability === "draining" && drain(name),
    h(
      ".tiles",
      resources.map((resource) => parts.loadTile(resource, load(node, resource))),
    ),
    parts.card(
      "Tasks",
      parts.once(tasks, (found) => taskTable(found, { node: name })),
      h("span.dim", number(node.tasks)),
    ),
    h(
      ".columns",
      parts.card("About", about(node)),
      parts.card("Events", parts.once(live(url`/events?node=${name}&limit=10`), parts.eventList)),
    ),
  ];
}

function about(node) {
  const chips = (items) => items.map((item) => h("code.chip", item));
  const shownAbove = /^(pool: [^,]*|\S+: .* of .* reserved)$/;
  const notes =
    live(url`/nodes/${node.name}/why`).data?.details.filter((line) => !shownAbove.test(line)) ?? [];
  return parts.facts([
    ["Pool", node.pool],
    ["Role", node.role],
    ["Address", node.address],
    ["Platform", node.platform],
    ["Agent", [node.version, node.connected ? "connected" : "not connected"].filter(Boolean).join(", ")],
    ["Drivers", chips(node.drivers)],
    ["Labels", chips(Object.entries(node.labels).map(([key, value]) => `${key}=${value}`))],
    ["GPUs", node.gpus.length && parts.devices(node.gpus)],
    [
      "Notes",
      notes.length &&
        h(
          "ul.lines",
          notes.map((line) => h("li", line)),
        ),
    ],
  ]);
}

function drain(name) {
  const found = live(url`/nodes/${name}/drain`).data;
  if (!found) return null;
  const { moving, jobs, pinned, stuck } = found;
  if (!(moving.length || jobs.length || pinned.length))
    return h(".callout.good", h("strong", "Drained."), " No task runs here.");
  const lines = [
    moving.length && `${plural(moving.length, "task")} still to move`,
    jobs.length && `${plural(jobs.length, "job")} left to finish`,
    pinned.length && `Staying, because their data is here: ${pinned.map(taskName).join(", ")}`,
    ...Object.entries(stuck).map(([service, cause]) => `${service} cannot move yet: ${cause}`),
  ];
  return h(
    ".callout.busy",
    h("strong", "Draining."),
    h(
      "ul.lines",
      lines.filter(Boolean).map((line) => h("li", sentence(line))),
    ),
  );
}
