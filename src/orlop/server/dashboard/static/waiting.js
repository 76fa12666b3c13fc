// Work that has no node yet, and why.

import { scaleButton } from "./actions.js";
import { live, url } from "./api.js";
import { matching, waiting } from "./cluster.js";
import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
import * as parts from "./parts.js";
import { option } from "./route.js";
import { paging } from "./table.js";
import { reasons } from "./tasks.js";

// The server explains a wait by trying the placement again, so only a few are asked about at a time.
const ON_A_PAGE = 6;

export function waitingPage() {
  const services = matching(waiting(), option("q"), (s) => `${s.app}/${s.name} ${s.message}`.toLowerCase());
  const tasks = services.reduce((sum, service) => sum + service.pending, 0);
  const [first, last, footer] = paging(services.length, ON_A_PAGE);
  const beside =
    services.length > 0 && h("span.dim", `${plural(tasks, "task")} of ${plural(services.length, "service")}`);
  return [
    parts.header("Waiting", { beside, actions: parts.filterBox("Filter by name or reason") }),
    services.slice(first, last).map(waitCard),
    footer,
    !services.length &&
      (waiting().length
        ? parts.empty("No waiting service matches.")
        : parts.empty(
            "Nothing is waiting.",
            "Work that no node can take shows here, with what would make it fit.",
          )),
  ];
}

function waitCard(service) {
  const { app, name } = service;
  const why = live(url`/apps/${app}/services/${name}/why`).data;
  return h(
    "section.card.wait",
    { key: `${app}/${name}` },
    h(
      ".card-head",
      h("h2", parts.serviceLink(service)),
      h(".actions", parts.progress(service), scaleButton(service)),
    ),
    !why?.waiting?.rejections.length && h("p", sentence(service.message)),
    why && reasons(why),
  );
}
