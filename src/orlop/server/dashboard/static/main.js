// The frame around every page, and which page a URL means.

import { live, session, signOut } from "./api.js";
import { appPage, appsPage, servicePage } from "./apps.js";
import { autoscalerPage } from "./autoscaler.js";
import { apps, cluster, follow, me, waiting } from "./cluster.js";
import { overlays } from "./dialog.js";
import { h, mount, redraw } from "./dom.js";
import { eventsPage } from "./events.js";
import { number, sentence } from "./format.js";
import { SECTIONS, onKey, showJump, showKeys } from "./keys.js";
import { logsPage, stopLogs } from "./logs.js";
import { mapPage } from "./map.js";
import { nodePage, nodesPage } from "./nodes.js";
import { button, empty, header, link } from "./parts.js";
import { readRoute, route } from "./route.js";
import { signInByLink, signInPage } from "./sign-in.js";
import { waitingPage } from "./waiting.js";

const THEMES = ["auto", "light", "dark"];
// A section's pages, by the number of names that follow it in the path.
const PAGES = new Map([
  ["", [mapPage]],
  ["apps", [appsPage, appPage, servicePage]],
  ["nodes", [nodesPage, nodePage]],
  ["waiting", [waitingPage]],
  ["logs", [logsPage]],
  ["autoscaler", [autoscalerPage]],
  ["events", [eventsPage]],
]);

let isFirstPage = true;

function view() {
  const [section = "", ...names] = route.path;
  if (section !== "logs" || !session.current) stopLogs();
  const title = names.join("/") || SECTIONS.find(([path]) => path === section)?.[1];
  document.title = session.current && title ? `${title} · Orlop` : "Orlop";
  if (!session.current) return signInPage();
  const page = cluster.loaded
    ? (PAGES.get(section)?.[names.length] ?? missingPage)
    : () => h(".empty.dim", "Loading…");
  const stale = cluster.loaded ? "This is how things last stood. Trying again…" : "Trying again…";
  return [
    button("Skip to the page", focusTitle, { class: "skip" }),
    sidebar(section),
    h(
      "main",
      { key: route.path.join("/"), after: (_, isNew) => isNew && arrive() },
      cluster.trouble &&
        h(".callout.bad", { role: "alert" }, h("strong", sentence(cluster.trouble)), ` ${stale}`),
      page(...names),
    ),
    overlays(),
  ];
}

function missingPage() {
  return [header("Not found"), empty("There is no such page.", link("#/", "Go to the map"))];
}

function focusTitle() {
  document.querySelector("h1")?.focus({ preventScroll: true });
}

/** As after a real navigation, the keyboard and screen readers start from the new page's top. */
function arrive() {
  if (!isFirstPage) focusTitle();
  isFirstPage = false;
  scrollTo(0, 0);
}

function sidebar(current) {
  const counts = { apps: apps().size, nodes: cluster.nodes.size, waiting: waiting().length };
  const item = ([path, title]) =>
    h(
      "a",
      { href: `#/${path}`, "aria-current": path === current && "page" },
      title,
      counts[path] > 0 && h("span.tally", { class: path === "waiting" && "warn" }, number(counts[path])),
    );
  const theme = document.documentElement.dataset.theme;
  const nextTheme = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
  return h(
    "aside",
    h(
      ".brand",
      h("img", { src: "ui/icon.svg", alt: "", width: 26, height: 26 }),
      "Orlop",
      h("small", live("/cluster").data?.version),
    ),
    h("button.jump-button", { onclick: showJump }, "Jump to…", h("kbd", "/")),
    h("nav", { "aria-label": "Pages" }, SECTIONS.map(item)),
    h(
      "footer",
      button(`Theme: ${theme}`, () => setTheme(nextTheme), { key: "theme" }),
      button("Keyboard", showKeys),
      button("Sign out", signOut),
      me() && h(".who", h("strong", me().name), me().role),
    ),
  );
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("orlop.theme", theme);
  redraw();
}

async function navigate() {
  await signInByLink();
  readRoute();
}

setTheme(localStorage.getItem("orlop.theme") ?? "auto");
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => session.current && onKey(event));
await navigate();
mount(document.getElementById("root"), view);
follow();
