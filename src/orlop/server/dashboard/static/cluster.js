// The cluster as last heard. The server sends it whole once, and from then on only what has changed.

import { live, request, session, url } from "./api.js";
import { redraw } from "./dom.js";
import { byName } from "./format.js";

const POLL_MS = 1000;
const USAGE_MS = 5000;
const SETTLED_WELL = ["ready", "completed", "scheduled", "stopped"];

export const cluster = {
  loaded: false,
  trouble: "",
  version: 0, // Moves with every change, so that what is derived is worked out only then.
  pools: new Map(),
  nodes: new Map(),
  services: new Map(),
  usage: { nodes: {}, services: {} },
};

let cursor = "";
let skew = 0;
let usageDueAt = 0;
export let hurry = () => {};

export async function follow() {
  document.addEventListener("visibilitychange", () => hurry());
  for (;;) {
    const began = performance.now();
    const hurried = new Promise((resolve) => (hurry = resolve));
    if (session.current && !document.hidden) await poll();
    const pause = Math.min(5 * POLL_MS, Math.max(POLL_MS, 2 * (performance.now() - began)));
    await Promise.race([hurried, new Promise((resolve) => setTimeout(resolve, pause))]);
  }
}

async function poll() {
  try {
    take(await request("GET", url`/overview?cursor=${cursor}`));
    if (performance.now() >= usageDueAt) {
      cluster.usage = await request("GET", "/usage");
      cluster.version++;
      usageDueAt = performance.now() + USAGE_MS;
    }
    Object.assign(cluster, { loaded: true, trouble: "" });
  } catch (error) {
    cluster.trouble = error.message;
  }
  redraw();
}

function take(news) {
  cursor = news.cursor;
  skew = news.time - Date.now() / 1000;
  for (const table of ["pools", "nodes", "services"]) {
    if (news.whole) cluster[table].clear();
    for (const [name, row] of Object.entries(news[table])) {
      if (row) cluster[table].set(name, table === "nodes" ? nodeFrom(row) : row);
      else cluster[table].delete(name);
      cluster.version++;
    }
  }
}

function nodeFrom({ node, shares, gpus }) {
  const isUp = node.state === "ready";
  const isOpen = node.availability === "active";
  const condition = !isUp ? node.state : !isOpen ? node.availability : node.problem ? "impaired" : "ready";
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  return {
    ...node,
    gpus,
    condition,
    zone: node.labels.zone ?? "",
    words: [node.name, node.pool, condition, node.address, ...labels].join(" ").toLowerCase(),
    shares: shares.map(([service, tasks, ready, cpu, memory, gpu]) => {
      return { service, app: service.slice(0, service.indexOf("/")), tasks, ready, cpu, memory, gpu };
    }),
  };
}

/** The server's time, which the browser's clock may be far from. */
export function now() {
  return Date.now() / 1000 + skew;
}

/** Wraps a function of the cluster and of a few strings, to run only when one of them has changed. */
export function derived(compute) {
  let key, value;
  return (...strings) => {
    const wanted = JSON.stringify([cluster.version, strings]);
    if (wanted !== key) [key, value] = [wanted, compute(...strings)];
    return value;
  };
}

export const sortedNodes = derived(() => [...cluster.nodes.values()].sort((a, b) => byName(a.name, b.name)));

export const sortedServices = derived(() =>
  [...cluster.services.values()].sort((a, b) => byName(a.app, b.app) || byName(a.name, b.name)),
);

export const apps = derived(() => Map.groupBy(sortedServices(), (service) => service.app));

export const waiting = derived(() =>
  sortedServices().filter((service) => service.state === "waiting" || (service.pending && service.message)),
);

export const unsettled = derived(() =>
  sortedServices().filter((service) => !service.one_off && !SETTLED_WELL.includes(service.state)),
);

/** What each service reserves, by APP/NAME. */
export const reservations = derived(() => {
  const sums = new Map();
  for (const node of cluster.nodes.values()) {
    for (const share of node.shares) {
      if (!sums.has(share.service)) sums.set(share.service, { cpu: 0, memory: 0, gpu: 0 });
      const sum = sums.get(share.service);
      sum.cpu += share.cpu;
      sum.memory += share.memory;
      sum.gpu += share.gpu;
    }
  }
  return sums;
});

/** `{total, reserved, used}` of one resource. `used` is undefined where it is not measured. */
export function load(node, resource) {
  const used = cluster.usage.nodes[node.name]?.[resource];
  return { total: node.resources[resource] ?? 0, reserved: node.reserved[resource] ?? 0, used };
}

/** A lost node offers nothing, so it is left out. */
export function totalLoad(nodes, resource) {
  const sum = { total: 0, reserved: 0, used: undefined };
  for (const node of nodes) {
    if (node.state === "lost") continue;
    const { total, reserved, used } = load(node, resource);
    sum.total += total;
    sum.reserved += reserved;
    if (used !== undefined) sum.used = (sum.used ?? 0) + used;
  }
  return sum;
}

export function matching(items, query, wordsOf) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? items.filter((item) => words.every((word) => wordsOf(item).includes(word))) : items;
}

export function me() {
  return live("/me").data;
}

// These only choose which buttons to show. The server decides what is allowed.
export function isAdmin() {
  return me()?.role === "admin";
}

export function mayChange(service) {
  return isAdmin() || (me()?.role === "deployer" && me().name === service.owner);
}
