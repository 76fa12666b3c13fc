// The list of apps, one app, and one service.

import { rollbackButton, scaleButton } from "./actions.js";
import { live, url } from "./api.js";
import { apps, cluster, derived, matching, reservations, sortedServices, unsettled } from "./cluster.js";
import { h } from "./dom.js";
import { amount, number, plural, quantity, resourceName, sentence } from "./format.js";
import * as parts from "./parts.js";
import { option, to } from "./route.js";
import { table } from "./table.js";
import { MOST_TASKS, reasons, taskTable } from "./tasks.js";

const WORST_FIRST = ["bad", "warn", "busy", "good", "quiet"];
const COUNTS = ["replicas", "ready", "completed", "running", "outdated", "failed", "pending"];

const idOf = (service) => `${service.app}/${service.name}`;
const rank = (service) => WORST_FIRST.indexOf(parts.tone(service.state));
const wordsOf = (service) =>
  `${idOf(service)} ${service.state} ${service.image} ${service.owner}`.toLowerCase();

function loadOf(services, resource) {
  const sum = (find) =>
    services.reduce((total, service) => total + (find(idOf(service))?.[resource] ?? 0), 0);
  const isMeasured = services.some((service) => idOf(service) in cluster.usage.services);
  const used = isMeasured ? sum((id) => cluster.usage.services[id]) : undefined;
  return { reserved: sum((id) => reservations().get(id)), used };
}

function loadColumn(resource, servicesOf) {
  function cell(row) {
    const { reserved, used } = loadOf(servicesOf(row), resource);
    const shown = (value) => (value === undefined ? "–" : amount(resource, value));
    return [shown(used), h("span.dim", ` / ${shown(reserved || undefined)}`)];
  }
  const title = `${resourceName(resource)} used / reserved`;
  return { title, cell, sortBy: (row) => loadOf(servicesOf(row), resource).used ?? -1, class: "number" };
}

/** Each app as if it were one service, in the state of its worst. */
const appRows = derived((query, only) => {
  const chosen = new Set(
    matching(only ? unsettled() : sortedServices(), query, wordsOf).map((service) => service.app),
  );
  return [...chosen].map((name) => {
    const services = apps().get(name);
    const lasting = services.filter((service) => !service.one_off);
    const counted = lasting.length ? lasting : services;
    const worst = counted.reduce((a, b) => (rank(b) < rank(a) ? b : a));
    const counts = COUNTS.map((field) => [field, counted.reduce((sum, service) => sum + service[field], 0)]);
    return { ...Object.fromEntries(counts), name, services, state: worst.state, owner: worst.owner };
  });
});

export function appsPage() {
  const rows = appRows(option("q"), option("only"));
  const name = (app) => h("a.named", { href: to.app(app.name) }, parts.swatch(app.name), app.name);
  const count = (app) => app.services.length;
  const columns = [
    { title: "App", cell: name, sortBy: (app) => app.name },
    { title: "State", cell: (app) => parts.badge(app.state), sortBy: rank },
    { title: "Replicas", cell: parts.progress, sortBy: (app) => app.replicas },
    { title: "Services", cell: count, sortBy: count, class: "number" },
    loadColumn("cpu", (app) => app.services),
    loadColumn("memory", (app) => app.services),
    { title: "Owner", cell: (app) => app.owner, sortBy: (app) => app.owner, class: "dim" },
  ];
  const only = parts.chooser("Show", "only", [
    ["", "All apps"],
    ["unsettled", "Rolling out or in trouble"],
  ]);
  const none = apps().size
    ? parts.empty("No app matches.")
    : parts.empty("Nothing is deployed.", "Run ", h("code", "orlop up"), " beside a Compose file.");
  return [
    parts.header("Apps", {
      beside: h("span.dim", number(rows.length)),
      actions: [parts.filterBox("Filter by name, image or owner"), only],
    }),
    h(".card", rows.length ? table(columns, rows, (app) => app.name) : none),
  ];
}

export function appPage(app) {
  const crumbs = [["#/apps", "Apps"]];
  if (!apps().has(app)) return [parts.header(app, { crumbs }), parts.empty("There is no such app.")];
  const services = matching(apps().get(app), option("q"), wordsOf);
  const name = (service) => [
    parts.link(to.service(app, service.name), service.name),
    h(".note", service.message || [service.image, ...service.ports].filter(Boolean).join(" · ")),
  ];
  const columns = [
    { title: "Service", cell: name, sortBy: (service) => service.name, class: "wrap" },
    { title: "State", cell: (service) => parts.badge(service.state), sortBy: rank },
    { title: "Replicas", cell: parts.progress, sortBy: (service) => service.replicas },
    { title: "Revision", cell: (service) => service.revision, class: "number" },
    loadColumn("cpu", (service) => [service]),
    loadColumn("memory", (service) => [service]),
    { title: h("span.unseen", "Actions"), cell: scaleButton, class: "buttons" },
  ];
  const actions = [
    parts.filterBox("Filter services"),
    h("a.button", { href: url`#/?app=${app}` }, "Show on map"),
    h("a.button", { href: to.logs(app) }, "Logs"),
  ];
  return [
    parts.header(app, { crumbs, actions, beside: h("span.dim", `owned by ${apps().get(app)[0].owner}`) }),
    h(".card", services.length ? table(columns, services, idOf) : parts.empty("No service matches.")),
    parts.card("Events", parts.once(live(url`/events?app=${app}&limit=10`), parts.eventList)),
  ];
}

export function servicePage(app, name) {
  const service = cluster.services.get(`${app}/${name}`);
  const crumbs = [
    ["#/apps", "Apps"],
    [to.app(app), app],
  ];
  if (!service) return [parts.header(name, { crumbs }), parts.empty("There is no such service.")];
  const detail = live(url`/apps/${app}/services/${name}?limit=${MOST_TASKS}`);
  const actions = [
    h("a.button", { href: to.logs(app, name) }, "Logs"),
    scaleButton(service),
    detail.data?.revisions.length > 1 && rollbackButton(service),
  ];
  return [
    parts.header(name, { crumbs, actions, beside: parts.badge(service.state) }),
    service.message && trouble(service),
    h(
      ".tiles",
      rollout(service),
      ["cpu", "memory", "gpu"].map((resource) => loadTile(service, resource)),
    ),
    parts.once(detail, ({ tasks, revisions, spec }) => [
      parts.card("Tasks", taskTable(tasks, { app, service: name })),
      h(
        ".columns",
        parts.card(
          "Revisions",
          h(
            "ul.feed",
            revisions.toReversed().map((revision) => revisionItem(service, revision)),
          ),
        ),
        parts.card(
          "Events",
          parts.once(live(url`/events?app=${app}&service=${name}&limit=8`), parts.eventList),
        ),
      ),
      h("details.card", h("summary", "Spec"), h("pre", JSON.stringify(spec, null, 2))),
    ]),
  ];
}

function trouble(service) {
  const why = live(url`/apps/${service.app}/services/${service.name}/why`).data;
  const kind = parts.tone(service.state) === "bad" ? "bad" : "warn";
  return h(".callout", { class: kind }, h("strong", sentence(service.message)), why && reasons(why));
}

function rollout(service) {
  const stage = ([kind, count, word]) =>
    h("span.named", h("span.swatch", { class: kind }), `${number(count)} ${word}`);
  const about = [service.mode, service.image, ...service.ports].filter(Boolean).join(" · ");
  return h(
    ".tile.wide",
    h(".label", `Revision ${service.revision} · ${about}`),
    h(
      ".value",
      number(service.ready + service.completed),
      h("small", ` of ${plural(service.replicas, "replica")}`),
    ),
    parts.progress(service),
    h(".flags.note", parts.stages(service).map(stage)),
  );
}

function loadTile(service, resource) {
  const { reserved, used } = loadOf([service], resource);
  if (resource === "gpu")
    return reserved > 0 && parts.tile("GPU", [number(reserved), h("small", " reserved")]);
  return parts.tile(
    resourceName(resource),
    used === undefined ? ["–", h("small", " not measured")] : [amount(resource, used), h("small", " used")],
    reserved > 0 && parts.meter(resource, { total: Math.max(reserved, used ?? 0), reserved, used }),
    h(".note", reserved ? `${quantity(resource, reserved)} reserved` : "None is reserved"),
  );
}

function revisionItem(service, { number, created_at, author, image, note, current }) {
  return h(
    "li",
    { key: number },
    h(
      ".what",
      h("strong", `Revision ${number}`),
      h(
        "span.dim",
        [image, note, author].filter(Boolean).map((text) => ` · ${text}`),
      ),
    ),
    parts.ago(created_at),
    current ? h("span.badge.good", "current") : rollbackButton(service, number),
  );
}
