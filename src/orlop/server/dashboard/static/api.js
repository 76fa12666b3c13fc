// The session's token goes in a header, and never in a cookie. Another site cannot make the browser send it,
// and neither can an app that is published on another port of the same address.

import { redraw } from "./dom.js";

const KEY = "orlop.session";
const REFRESH_MS = 2000;
const PATIENCE_MS = 30_000;
const asked = new Map();

export const session = { current: JSON.parse(localStorage.getItem(KEY)), ended: "" };

// Signing in or out in one tab does so in all.
addEventListener("storage", (event) => event.key === KEY && location.reload());

class Problem extends Error {
  constructor(status, { message, hint }) {
    super(message);
    Object.assign(this, { status, hint });
  }
}

/** A template tag that quotes what is put into it. */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

export async function open(method, path, { body, signal, token = session.current?.token } = {}) {
  const headers = { Authorization: `Bearer ${token}` };
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`v1${path}`, options).catch(() => {
    throw new Problem(0, { message: "the server cannot be reached", hint: "" });
  });
  if (response.ok) return response;
  const details = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  if (response.status === 401 && token === session.current?.token) forget("Your session has ended.");
  throw new Problem(response.status, details);
}

/** It gives up in time, since nothing is asked for again while an answer is awaited. */
export async function request(method, path, options) {
  return (await open(method, path, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** What the server last said at a path, as `{data, error}`. It is kept fresh while a page uses it. */
export function live(path) {
  if (!asked.has(path)) asked.set(path, { dueAt: 0 });
  const entry = asked.get(path);
  entry.usedAt = performance.now();
  if (!entry.busy && entry.usedAt >= entry.dueAt) load(path, entry);
  return entry;
}

async function load(path, entry) {
  const began = performance.now();
  Object.assign(entry, { busy: true, stale: false });
  try {
    Object.assign(entry, { data: await request("GET", path), error: null });
  } catch (error) {
    Object.assign(entry, { error, data: error.status === 404 ? undefined : entry.data });
  }
  // The slower an answer, the less often it is asked for, so a busy server is not made busier.
  const now = performance.now();
  Object.assign(entry, {
    busy: false,
    dueAt: entry.stale ? 0 : now + Math.min(PATIENCE_MS, Math.max(REFRESH_MS, 10 * (now - began))),
  });
  for (const [other, { usedAt }] of asked) if (usedAt < now - 60_000) asked.delete(other);
  redraw();
}

export function askAgain() {
  for (const entry of asked.values()) Object.assign(entry, { dueAt: 0, stale: true });
  redraw();
}

export async function signInWithCode(code) {
  session.current = await request("POST", "/sign-ins/session", { token: code });
  session.ended = "";
  localStorage.setItem(KEY, JSON.stringify(session.current));
  askAgain();
}

/** The user's own token is traded for a session, so the browser never keeps it. */
export async function signInWithToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Problem(400, { message: "that is not an Orlop token" });
  await signInWithCode((await request("POST", "/sign-ins", { token })).token);
}

export async function signOut() {
  await request("DELETE", url`/tokens/${session.current.id}`).catch(() => {});
  forget("");
  location.reload();
}

function forget(why) {
  localStorage.removeItem(KEY);
  Object.assign(session, { current: null, ended: why });
  asked.clear();
  redraw();
}
