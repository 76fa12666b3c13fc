// Where the user is. It is all in the URL's fragment, so that any view can be bookmarked or passed on.

import { url } from "./api.js";
import { redraw } from "./dom.js";

export const route = { path: [], query: new URLSearchParams() };

export const to = {
  node: (name) => url`#/nodes/${name}`,
  app: (app) => url`#/apps/${app}`,
  service: (app, name) => url`#/apps/${app}/${name}`,
  logs: (app, service = "", task = "") => `#/logs?${queryOf({ app, service, task })}`,
};

export function readRoute() {
  const [path, ...query] = location.hash.slice(1).split("?");
  route.query = new URLSearchParams(query.join("?"));
  try {
    route.path = path.split("/").filter(Boolean).map(decodeURIComponent);
  } catch {
    route.path = [path];
  }
  redraw();
}

export function option(name) {
  return route.query.get(name) ?? "";
}

/** Filters replace the current entry of the history, so that Back leaves the page. */
export function setOptions(changes) {
  const query = queryOf({ ...Object.fromEntries(route.query), page: "", ...changes });
  history.replaceState(null, "", `#/${route.path.map(encodeURIComponent).join("/")}${query && "?"}${query}`);
  readRoute();
}

export function queryOf(values) {
  return String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));
}
