// What has happened, the latest first.

import { live } from "./api.js";
import { matching } from "./cluster.js";
import { h } from "./dom.js";
import * as parts from "./parts.js";
import { option, queryOf } from "./route.js";
import { table } from "./table.js";

const MOST_EVENTS = 1000;

export function eventsPage() {
  const events = live(`/events?${queryOf({ app: option("app"), limit: MOST_EVENTS })}`);
  const wordsOf = (e) => `${e.kind} ${e.app}/${e.service} ${e.node} ${e.message} ${e.author}`.toLowerCase();
  const columns = [
    { title: "When", cell: (event) => parts.ago(event.time) },
    { title: "Kind", cell: (event) => h("code.chip", event.kind) },
    { title: "Service", cell: (event) => event.app && parts.eventSubject(event) },
    { title: "Node", cell: (event) => parts.nodeLink(event.node) },
    { title: "What", cell: (event) => event.message, class: "wrap" },
    { title: "By", cell: (event) => event.author, class: "dim" },
  ];
  function show(all) {
    const found = matching(all, option("q"), wordsOf).toReversed();
    return found.length ? table(columns, found, (event) => event.id) : parts.empty("No event matches.");
  }
  return [
    parts.header("Events", { actions: [parts.filterBox("Filter events"), parts.appChooser()] }),
    h(".card", parts.once(events, show)),
  ];
}
