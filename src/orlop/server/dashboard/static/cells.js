// Thousands of nodes as cells on a canvas. As elements, they would take most of a second to lay out.

import { cluster, load } from "./cluster.js";
import { h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { HUES, hueOf, tone } from "./parts.js";
import { to } from "./route.js";

const AREA = 380_000; // In square pixels: all the cells together should fit on one screen.
const COLOURS = ["track", "reserved", "used", "shade", "other", "text", "quiet", "busy", "warn", "bad"];
const painted = new WeakMap();
let pointed = null; // {zone, name, x, y}: the node under the pointer, or reached by the arrow keys.
let palette = {};

addEventListener("resize", redraw);
addEventListener("hashchange", () => (pointed = null));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

export function cells(nodes, look, zone, describe) {
  const pitch = Math.max(8, Math.min(44, Math.floor(Math.sqrt(AREA / look.count))));
  const index = pointed?.zone === zone ? nodes.findIndex((node) => node.name === pointed.name) : -1;
  const columnsOf = (canvas) => Math.max(1, Math.floor(canvas.parentNode.clientWidth / pitch));

  function point(canvas, at) {
    const columns = columnsOf(canvas);
    const [x, y] = [(at % columns) * pitch, Math.floor(at / columns) * pitch];
    const box = canvas.getBoundingClientRect();
    const flipped = { left: box.left + x > innerWidth - 300, up: box.top + y > innerHeight - 220 };
    pointed = nodes[at] ? { zone, name: nodes[at].name, x, y, ...flipped } : null;
    redraw();
  }

  function under({ target, offsetX, offsetY }) {
    const column = Math.floor(offsetX / pitch);
    return column < columnsOf(target) ? Math.floor(offsetY / pitch) * columnsOf(target) + column : -1;
  }

  function onkeydown(event) {
    const columns = columnsOf(event.target);
    const at = nodes.findIndex((node) => node.name === pointed?.name);
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columns,
      ArrowDown: columns,
      Home: -Infinity,
      End: Infinity,
    };
    if (event.key === "Enter" && nodes[at]) location.hash = to.node(nodes[at].name);
    if (!(event.key in steps)) return;
    event.preventDefault();
    point(event.target, Math.max(0, Math.min(nodes.length - 1, at + steps[event.key])));
  }

  const canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": `${zone}: ${plural(nodes.length, "node")}. Arrow keys choose one, and Enter opens it.`,
    onkeydown,
    onfocus: (event) => void (index < 0 && point(event.target, 0)),
    onblur: (event) => point(event.target, -1),
    onpointerleave: (event) => point(event.target, -1),
    onpointermove: (event) => void (under(event) !== index && point(event.target, under(event))),
    onclick: (event) => void (nodes[under(event)] && (location.hash = to.node(nodes[under(event)].name))),
    after: (element) => paint(element, nodes, look, pitch, columnsOf(element)),
  });
  const place = index >= 0 && { left: `${pointed.x}px`, top: `${pointed.y}px`, "--pitch": `${pitch}px` };
  const sides = place && `${pointed.left ? "left" : ""} ${pointed.up ? "up" : ""}`;
  const tip =
    place &&
    h(
      ".pointer",
      { style: place },
      h(".tip", { class: sides }, h("div", describe(nodes[index], look).children)),
    );
  return h(".cells", canvas, h("div", { "aria-live": "polite" }, tip));
}

/** A canvas cannot use the style sheet's variables, so they are resolved through an element. */
function colours(element) {
  const theme = getComputedStyle(document.body).color;
  if (palette.theme !== theme) {
    palette = { theme };
    for (const name of [...COLOURS, ...Array.from({ length: HUES }, (_, hue) => `hue${hue}`)]) {
      element.style.color = `var(--${name})`;
      palette[name] = getComputedStyle(element).color;
    }
  }
  return palette;
}

function paint(canvas, nodes, look, pitch, columns) {
  const colour = colours(canvas);
  const state = JSON.stringify([
    cluster.version,
    look,
    nodes.length,
    nodes[0].name,
    columns,
    colour.theme,
    devicePixelRatio,
  ]);
  if (painted.get(canvas) === state) return;
  painted.set(canvas, state);
  const [width, height] = [columns * pitch, Math.ceil(nodes.length / columns) * pitch];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const side = pitch - (pitch < 14 ? 1 : pitch < 28 ? 2 : 4);
  nodes.forEach((node, index) => {
    const [x, y] = [(index % columns) * pitch, Math.floor(index / columns) * pitch];
    for (const [name, part, breadth = 1, strength = 1] of layers(node, look)) {
      const tall = part > 0 ? Math.max(1, Math.min(1, part) * side) : 0;
      const inset = Math.round((side * (1 - breadth)) / 2);
      pen.fillStyle = colour[name];
      pen.globalAlpha = Math.min(1, strength);
      pen.fillRect(x + inset, y + side - tall, side - 2 * inset, tall);
    }
  });
}

/** From back to front: a colour, how much of the cell's height and of its width it fills, and how strongly. */
function layers(node, { resource, app, shade }) {
  if (node.condition !== "ready") return [[tone(node.condition), 1]];
  const { total, reserved, used = 0 } = load(node, resource);
  if (shade && app)
    return [[node.shares.some((share) => share.app === app) ? `hue${hueOf(app)}` : "track", 1]];
  if (shade && total)
    return [
      ["track", 1],
      ["shade", 1, 1, { reserved, used }[shade] / total],
    ];
  if (!total) return [["track", 1]];
  if (!app)
    return [
      ["track", 1],
      ["reserved", reserved / total],
      ["used", used / total, 0.36],
    ];
  const own = node.shares.filter((share) => share.app === app);
  const part = own.reduce((sum, share) => sum + (share[resource] ?? 0), 0) / total;
  // An app that reserves little must still be seen.
  return [
    ["track", 1],
    ["other", reserved / total],
    [`hue${hueOf(app)}`, own.length && Math.max(0.3, part)],
  ];
}
