// Tables of tasks, and the reasons that the server gives for what it does.

import { live, url } from "./api.js";
import { now } from "./cluster.js";
import { closeDialog, showDialog } from "./dialog.js";
import { h } from "./dom.js";
import { amount, duration, number, plural, resourceName, sentence, taskName } from "./format.js";
import * as parts from "./parts.js";
import { queryOf, to } from "./route.js";
import { table } from "./table.js";

export const MOST_TASKS = 500;

function stateOf(task) {
  return task.state === "running" && ["starting", "unhealthy"].includes(task.health)
    ? task.health
    : task.state;
}

/** `scope` is `{node}` or `{app, service}`. */
export function taskTable(tasks, scope) {
  if (!tasks.length) return parts.empty("There are no tasks.");
  const other = scope.node ? "service" : "node";
  const usage = tasks.length < MOST_TASKS ? live(`/usage/tasks?${queryOf(scope)}`).data : null;
  const used = new Map(usage?.map((task) => [task.id, task.used]));
  const useColumn = (resource) =>
    used.size > 0 && {
      title: resourceName(resource),
      cell: (task) => used.has(task.id) && amount(resource, used.get(task.id)[resource]),
      sortBy: (task) => used.get(task.id)?.[resource] ?? -1,
      class: "number",
    };
  const text = (title, cell, more) => tasks.some(cell) && { title, cell, ...more };
  const columns = [
    other === "service" && {
      title: "Service",
      cell: (task) => parts.serviceLink({ app: task.app, name: task.service }),
      sortBy: (task) => `${task.app}/${task.service}`,
    },
    { title: "Task", cell: taskName, sortBy: taskName },
    { title: "State", cell: (task) => parts.badge(stateOf(task)), sortBy: stateOf },
    other === "node" && {
      title: "Node",
      cell: (task) => parts.nodeLink(task.node),
      sortBy: (task) => task.node ?? "",
    },
    useColumn("cpu"),
    useColumn("memory"),
    {
      title: "For",
      cell: (task) => duration(now() - task.since),
      sortBy: (task) => -task.since,
      class: "number",
    },
    { title: "Revision", cell: (task) => task.revision, sortBy: (task) => task.revision, class: "number" },
    text("Restarts", (task) => task.attempt || "", { sortBy: (task) => task.attempt, class: "number" }),
    text("GPUs", (task) => task.gpus.join(", ")),
    text("Address", (task) => task.address, { class: "dim" }),
    text("Note", (task) => task.message, { class: "dim wrap" }),
    { title: h("span.unseen", "Actions"), cell: taskActions, class: "buttons" },
  ];
  const cut = `These are the first ${number(MOST_TASKS)}. All are listed by `;
  return [
    table(columns, tasks, (task) => task.id),
    tasks.length >= MOST_TASKS && h(".paging.dim", cut, h("code", "orlop ps")),
  ];
}

function taskActions(task) {
  const title = `Why ${taskName(task)} is as it is`;
  const view = () =>
    h(
      ".body",
      h("h2", title),
      parts.once(live(url`/tasks/${task.id}/why`), (why) => [
        h("p", sentence(why.summary)),
        why.tasks.map((placed) => h("p", `It is on ${placed.task.node}: ${placed.reason}.`)),
        reasons(why),
      ]),
      h(".actions", parts.button("Close", closeDialog)),
    );
  return [
    parts.button("Why", () => showDialog(title, view), { "aria-label": `Why ${taskName(task)}` }),
    task.node && h("a.button", { href: to.logs(task.app, task.service, task.id) }, "Logs"),
  ];
}

/** The details of a `Why`. Those about placement come as data too, and are drawn. */
export function reasons({ details, waiting }) {
  const drawn = waiting ? /^(turned away|nearest miss|to make it fit):/ : /^$/;
  const rest = details.filter((line) => !drawn.test(line));
  const most = Math.max(...(waiting?.rejections ?? []).map((rejection) => rejection.nodes));
  const rejection = ({ nodes, text }) => [
    h(".meter", h(".warn", { style: { width: parts.width(nodes, most) } })),
    h("span", h("strong", plural(nodes, "node")), ` ${text}`),
  ];
  const nearest = waiting?.nearest;
  return parts.facts([
    ["Turned away", waiting?.rejections.length && h(".rejections", waiting.rejections.map(rejection))],
    [
      "Nearest miss",
      nearest && [
        parts.link(to.node(nearest.node), nearest.node),
        ` ${nearest.obstacles.map((one) => one.text).join(" and ")}`,
      ],
    ],
    ["To make it fit", waiting?.fixes.map((fix) => h("div", sentence(fix)))],
    [
      "Details",
      rest.length &&
        h(
          "ul.lines",
          rest.map((line) => h("li", line)),
        ),
    ],
  ]);
}
