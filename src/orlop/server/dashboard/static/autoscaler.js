// What the autoscaler has bought and released, and what that has cost.

import { live, url } from "./api.js";
import { stepChart } from "./chart.js";
import { now } from "./cluster.js";
import { h } from "./dom.js";
import { money, number, plural, sentence } from "./format.js";
import * as parts from "./parts.js";
import { option } from "./route.js";
import { table } from "./table.js";

const SPANS = [
  ["", "Since it began", Infinity],
  ["hour", "The last hour", 3600],
  ["day", "The last day", 86400],
  ["week", "The last week", 7 * 86400],
];
const TONES = new Map([
  ["buying", "good"],
  ["not-bought", "bad"],
  ["not-joined", "bad"],
  ["healing", "warn"],
  ["releasing", "busy"],
  ["kept", "quiet"],
  ["released", "quiet"],
  ["scaled", "quiet"],
]);
const EVENTS = `/events?limit=500${[...TONES.keys()].map((kind) => `&kind=${kind}`).join("")}`;
const MOST_NOTES = 8;

export function autoscalerPage() {
  const costs = live("/costs");
  const span = (SPANS.find(([name]) => name === option("span")) ?? SPANS[0])[2];
  const actions = costs.data?.length > 0 && parts.chooser("Period", "span", SPANS);
  return [
    parts.header("Autoscaler", { actions }),
    parts.once(costs, (pools) => {
      if (!pools.length)
        return parts.empty(
          "No pool grows by itself.",
          "Give one a provider with ",
          h("code", "orlop pool update"),
          ".",
        );
      const began = Math.min(now() - 60, ...pools.map((pool) => pool.history[0]?.[0] ?? Infinity));
      const from = span === Infinity ? began : now() - span;
      return [totals(pools, from), pools.map((pool) => poolCard(pool, from))];
    }),
    parts.card(
      "Timeline",
      parts.once(live(EVENTS), (events) => timeline(events.filter((event) => event.time >= now() - span))),
    ),
  ];
}

function spentBy({ history }, time) {
  const [since, , price, spent] = history.findLast(([at]) => at <= time) ?? history[0] ?? [0, 0, 0, 0];
  return spent + (price * Math.max(0, time - since)) / 3600;
}

function machinesOf(pool) {
  return pool.types.reduce((sum, type) => sum + type.machines, 0);
}

function totals(pools, from) {
  const sum = (find) => pools.reduce((total, pool) => total + find(pool), 0);
  const inState = (...states) =>
    sum((pool) => states.reduce((count, state) => count + (pool.machines[state] ?? 0), 0));
  const coming = inState("booting") + sum((pool) => pool.ordering);
  const note = (text) => h(".note", text);
  return h(
    ".tiles",
    parts.tile("Machines", number(sum(machinesOf)), note(`in ${plural(pools.length, "pool")}`)),
    parts.tile(
      "On the way",
      number(coming),
      note(`${number(inState("draining", "releasing"))} being released`),
    ),
    parts.tile("Price now", money(sum((pool) => pool.price)), note("an hour, as the pools' types give it")),
    parts.tile(
      "Spent",
      money(sum((pool) => spentBy(pool, now()) - spentBy(pool, from))),
      note("in this period"),
    ),
  );
}

function poolCard(pool, from) {
  const why = live(url`/pools/${pool.name}/why`).data;
  const series = (index) => pool.history.map((point) => [point[0], point[index]]);
  const bounds =
    pool.max_nodes === null
      ? `at least ${plural(pool.min_nodes, "node")}`
      : `${number(pool.min_nodes)} to ${plural(pool.max_nodes, "node")}`;
  const type = ({ name, machines, price }) =>
    h("code.chip", `${number(machines)} × ${name || "any type"}${price ? ` at ${money(price)}` : ""}`);
  const notes = why?.details ?? [];
  const lines = (some) =>
    h(
      "ul.lines",
      some.map((line) => h("li", line)),
    );
  const rest =
    notes.length > MOST_NOTES &&
    h("details", h("summary", `${notes.length - MOST_NOTES} more`), lines(notes.slice(MOST_NOTES)));
  return parts.card(
    `Pool ${pool.name}`,
    [
      h(
        ".charts",
        stepChart("Machines", series(1), from, now(), { write: number, hue: "hue0" }),
        pool.types.some(({ price }) => price) &&
          stepChart("Price an hour", series(2), from, now(), { write: money, hue: "hue2" }),
      ),
      parts.facts([
        ["Machines", pool.types.filter(({ machines }) => machines).map(type)],
        [
          "Just now",
          why && [
            h("div", sentence(`it ${why.summary}`)),
            h(".dim", lines(notes.slice(0, MOST_NOTES)), rest),
          ],
        ],
      ]),
    ],
    h("span.dim", `${pool.provider} · ${bounds}`),
  );
}

function timeline(events) {
  if (!events.length) return parts.empty("Nothing was bought, released or scaled in this period.");

  const columns = [
    { title: "When", cell: (event) => parts.ago(event.time) },
    { title: "Kind", cell: (event) => h("span.badge", { class: TONES.get(event.kind) }, event.kind) },
    { title: "Node or service", cell: parts.eventSubject },
    {
      title: "What",
      cell: (event) => [event.message, event.author && h("span.dim", ` · ${event.author}`)],
      class: "wrap",
    },
  ];
  return table(columns, events.toReversed(), (event) => event.id);
}
