// Tasks' output, followed as it comes.

import { open, url } from "./api.js";
import { apps, matching } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { clock, number, plural, sentence, taskName } from "./format.js";
import * as parts from "./parts.js";
import { option, queryOf, setOptions } from "./route.js";

const KEPT_LINES = 5000;
const SHOWN_LINES = 1000;
const LONGEST_LINE = 4000;
const MOST_TASKS = 200; // Each takes a channel from the server to its node.
const RETRY_MS = 2000;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

let stream = null;
let serial = 0;

export function stopLogs() {
  stream?.abort.abort();
  stream = null;
}

export function logsPage() {
  const [app, service, task] = ["app", "service", "task"].map(option);
  const services = apps().get(app) ?? [];
  const named = (names) => names.map((name) => [name, name]);
  const actions = [
    app && parts.filterBox("Filter lines"),
    parts.chooser("App", "app", [["", "Choose an app"], ...named([...apps().keys()])], {
      service: "",
      task: "",
    }),
    app &&
      parts.chooser("Service", "service", [["", "All services"], ...named(services.map((s) => s.name))], {
        task: "",
      }),
    task && parts.button("All its tasks", () => setOptions({ task: "" })),
  ];
  const chosen = services.filter((one) => !service || one.name === service);
  const tasks = task ? 1 : chosen.reduce((sum, one) => sum + one.replicas, 0);
  const head = (beside) => parts.header("Logs", { actions, beside });
  if (!chosen.length || tasks > MOST_TASKS) {
    stopLogs();
    return [head(), chosen.length ? tooMany(tasks, service) : appLinks()];
  }
  const path = url`/apps/${app}/logs?follow=true&` + queryOf({ service, task });
  if (stream?.path !== path) {
    stopLogs();
    stream = { path, lines: [], state: "connecting", frozen: null, abort: new AbortController() };
    follow(stream, Math.max(5, Math.min(200, Math.floor(SHOWN_LINES / tasks))));
  }
  return [
    head(h("span.badge", { class: stream.state === "following" ? "good" : "quiet" }, stream.state)),
    pane(stream),
  ];
}

function tooMany(tasks, service) {
  const advice = service ? "Open one task's logs from the service's page." : "Choose a service.";
  return parts.empty(
    `That is ${plural(tasks, "task")}, and at most ${number(MOST_TASKS)} are followed at once.`,
    advice,
  );
}

function appLinks() {
  if (!apps().size) return parts.empty("Nothing is deployed.");
  const choice = (app) =>
    h("a.button.named", { key: app, href: url`#/logs?app=${app}` }, parts.swatch(app), app);
  return h(".empty", h("strong", "Whose logs?"), h(".choices", [...apps().keys()].slice(0, 60).map(choice)));
}

/** Scrolling up holds the lines still, so that they can be read. */
function pane(shown) {
  const lines = matching(shown.frozen ?? shown.lines, option("q"), (line) => line.words).slice(-SHOWN_LINES);
  function onscroll({ target }) {
    const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 30;
    if (isAtEnd === !shown.frozen) return;
    shown.frozen = isAtEnd ? null : [...shown.lines];
    redraw();
  }
  function resume() {
    shown.frozen = null;
    redraw();
  }
  const after = (element) => shown.frozen || (element.scrollTop = element.scrollHeight);
  const none = shown.lines.length ? "No line matches." : "No output yet.";
  return h(
    ".log-frame",
    shown.problem && h(".callout.warn", sentence(shown.problem.message), " ", shown.problem.hint),
    h(
      ".log",
      {
        key: shown.path,
        role: "log",
        "aria-live": "off",
        "aria-label": "Output",
        tabindex: 0,
        onscroll,
        after,
      },
      lines.length ? lines.map((line) => line.view) : h(".dim", none),
    ),
    shown.frozen && parts.button("Follow again", resume, { class: "resume primary" }),
  );
}

async function follow(into, tail) {
  const { signal } = into.abort;
  while (!signal.aborted) {
    const last = into.lines.at(-1);
    try {
      const response = await open(
        "GET",
        `${into.path}&tail=${tail}${last ? `&since=${last.time + 1e-6}` : ""}`,
        { signal },
      );
      Object.assign(into, { state: "following", problem: null });
      redraw();
      await read(response.body.pipeThrough(new TextDecoderStream()).getReader(), into);
      into.state = "ended";
    } catch (error) {
      Object.assign(into, { state: "reconnecting", problem: error.status ? error : null });
    }
    redraw();
    await new Promise((resolve) => setTimeout(resolve, into.state === "ended" ? 5 * RETRY_MS : RETRY_MS));
  }
}

async function read(reader, into) {
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const texts = (rest + part.value).split("\n");
    rest = texts.pop();
    const lines = texts.slice(-KEPT_LINES).map((text) => lineFrom(JSON.parse(text)));
    into.lines = [...into.lines, ...lines].sort((a, b) => a.time - b.time).slice(-KEPT_LINES);
    redraw();
  }
}

function lineFrom(line) {
  const whole = line.text.replace(TERMINAL_CODES, "").replace(/\r?\n$/, "");
  const text = whole.length > LONGEST_LINE ? `${whole.slice(0, LONGEST_LINE)}…` : whole;
  const source = line.task ? taskName(line) : line.node;
  const hue = [...line.service].reduce((sum, letter) => sum + letter.codePointAt(0), line.slot) % parts.HUES;
  const view = h(
    ".line",
    { key: ++serial, class: line.stream },
    h("span.dim", clock(line.time)),
    h(
      "span.source",
      { title: `${source} on ${line.node}` },
      h("span.swatch", { class: `hue${hue}` }),
      source,
    ),
    h("span.text", text),
  );
  return { time: line.time, words: `${source} ${text}`.toLowerCase(), view };
}
