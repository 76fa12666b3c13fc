// The changes that can be made from here. Each asks first, and says what will happen.

import { request, url } from "./api.js";
import { isAdmin, mayChange } from "./cluster.js";
import { confirm } from "./dialog.js";
import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { button } from "./parts.js";

function withNotes(text, changes) {
  return [text, ...changes.notes.map(sentence)].join(" ");
}

export function scaleButton(service) {
  const { app, name, replicas } = service;
  if (!mayChange(service) || service.mode.startsWith("global") || service.one_off) return null;
  const after = (input, isNew) => isNew && requestAnimationFrame(() => input.select());
  const ask = () =>
    confirm({
      title: `Scale ${app}/${name}`,
      verb: "Scale",
      content: h(
        "label.field",
        "Replicas",
        h("input", { name: "replicas", type: "number", min: 0, required: true, value: replicas, after }),
      ),
      async run(form) {
        const wanted = Number(form.get("replicas"));
        const changes = await request("POST", url`/apps/${app}/scale`, {
          body: { replicas: { [name]: wanted } },
        });
        return withNotes(`${app}/${name} is being scaled to ${plural(wanted, "replica")}.`, changes);
      },
    });
  return button("Scale", ask, { "aria-label": `Scale ${name}` });
}

/** With no revision, the server takes the last one that rolled out. */
export function rollbackButton(service, revision) {
  const { app, name } = service;
  if (!mayChange(service) || service.one_off) return null;
  const target = revision ? `revision ${revision}` : "the last revision that rolled out";
  const ask = () =>
    confirm({
      title: `Roll back ${app}/${name}`,
      verb: "Roll back",
      content: h("p", `Its tasks will be replaced by those of ${target}, as in a rolling update.`),
      async run() {
        const changes = await request("POST", url`/apps/${app}/services/${name}/rollback`, {
          body: { revision },
        });
        return withNotes(`${app}/${name} is being rolled back.`, changes);
      },
    });
  return button("Roll back", ask, revision && { "aria-label": `Roll back to revision ${revision}` });
}

export function nodeButtons({ name, availability, tasks }) {
  if (!isAdmin()) return null;
  const offer = (verb, wanted, outcome, content) =>
    button(verb, () =>
      confirm({
        title: `${verb} ${name}`,
        verb,
        content,
        danger: wanted === "draining",
        async run(form) {
          const body = { availability: wanted, stop_pinned: form.has("stop_pinned") };
          await request("PATCH", url`/nodes/${name}`, { body });
          return `${name} ${outcome}.`;
        },
      }),
    );
  return [
    availability === "active"
      ? offer(
          "Cordon",
          "cordoned",
          "is cordoned",
          h("p", "It will get no new tasks. Those that it has stay."),
        )
      : offer("Uncordon", "active", "takes tasks again", h("p", "It will take new tasks again.")),
    availability !== "draining" &&
      offer("Drain", "draining", "is being drained", [
        h(
          "p",
          `It has ${plural(tasks, "task")}. Each moves away once its successor is ready. `,
          "Jobs are left to finish.",
        ),
        h(
          "label.check",
          h("input", { type: "checkbox", name: "stop_pinned" }),
          "Also stop tasks whose data is here",
        ),
      ]),
  ];
}
