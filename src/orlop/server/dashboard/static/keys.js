// The keyboard: shortcuts, and the box that jumps to any page, app, service or node.

import { apps, derived, matching, sortedNodes, sortedServices } from "./cluster.js";
import { closeDialog, showDialog } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { button, facts } from "./parts.js";
import { to } from "./route.js";

const MOST_FOUND = 10;

/** Each is its fragment, its title, and the key that follows `g`. */
export const SECTIONS = [
  ["", "Map", "m"],
  ["apps", "Apps", "a"],
  ["nodes", "Nodes", "n"],
  ["waiting", "Waiting", "w"],
  ["logs", "Logs", "l"],
  ["autoscaler", "Autoscaler", "s"],
  ["events", "Events", "e"],
];

let lastKey = "";

export function onKey(event) {
  const isTyping = event.target.closest("input, select, textarea, dialog");
  const isJump = event.key === "k" && (event.ctrlKey || event.metaKey);
  if (!isJump && (isTyping || event.ctrlKey || event.metaKey || event.altKey)) return;
  const section = lastKey === "g" && SECTIONS.find(([, , key]) => key === event.key);
  lastKey = event.key;
  if (section) location.hash = `#/${section[0]}`;
  else if (isJump || event.key === "/") showJump();
  else if (event.key === "f") document.querySelector(".filter")?.focus();
  else if (event.key === "?") showKeys();
  else return;
  event.preventDefault();
}

export function showKeys() {
  const keys = (...names) => names.map((name) => h("kbd", name));
  const rows = [
    [keys("/"), "Jump to an app, service or node"],
    [keys("f"), "Filter this page"],
    ...SECTIONS.map(([, title, key]) => [keys("g", key), title]),
    [keys("←", "↑", "↓", "→"), "Move among the map's cells"],
    [keys("Esc"), "Close a dialog"],
  ];
  showDialog("Keyboard", () =>
    h(".body", h("h2", "Keyboard"), facts(rows), h(".actions", button("Close", closeDialog))),
  );
}

const places = derived(() =>
  [
    ...SECTIONS.map(([path, title]) => [title, "page", `#/${path}`]),
    ...[...apps().keys()].map((app) => [app, "app", to.app(app)]),
    ...sortedServices().map(({ app, name }) => [`${app}/${name}`, "service", to.service(app, name)]),
    ...sortedNodes().map(({ name }) => [name, "node", to.node(name)]),
  ].map(([name, kind, href]) => ({ name, kind, href, words: name.toLowerCase() })),
);

export function showJump() {
  let [query, chosen] = ["", 0];
  function find() {
    const all = matching(places(), query, (place) => place.words);
    return [...new Set([...all.filter((place) => place.words === query.toLowerCase()), ...all])].slice(
      0,
      MOST_FOUND,
    );
  }
  function go(place) {
    closeDialog();
    location.hash = place.href;
  }
  function oninput(event) {
    [query, chosen] = [event.target.value, 0];
    redraw();
  }
  function onkeydown(event) {
    const [found, step] = [find(), { ArrowDown: 1, ArrowUp: -1 }[event.key]];
    if (!found.length || !(step || event.key === "Enter")) return;
    event.preventDefault();
    if (step) chosen = (chosen + step + found.length) % found.length;
    else go(found[chosen] ?? found[0]);
    redraw();
  }
  const item = (place, index) =>
    h(
      "li",
      {
        id: `place-${index}`,
        role: "option",
        "aria-selected": String(index === chosen),
        onclick: () => go(place),
      },
      h("span", place.name),
      h("span.dim", place.kind),
    );
  const label = "Jump to an app, service or node";
  const aria = { role: "combobox", "aria-label": label, "aria-expanded": "true", "aria-controls": "places" };
  showDialog("Jump", () =>
    h(
      ".jump",
      h("input", {
        ...aria,
        "aria-activedescendant": `place-${chosen}`,
        placeholder: label,
        oninput,
        onkeydown,
      }),
      find().length
        ? h("ul", { id: "places", role: "listbox" }, find().map(item))
        : h(".empty.dim", "Nothing has that name."),
    ),
  );
}
