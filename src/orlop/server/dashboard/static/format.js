// Numbers, sizes and times, written as the command line writes them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const FINE = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const PRICE = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const SMALL_PRICE = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const RESOURCES = new Map([
  ["cpu", "CPU"],
  ["memory", "Memory"],
  ["gpu", "GPU"],
]);

export const byName = new Intl.Collator("en", { numeric: true }).compare;

export function number(value) {
  return (value >= 100 ? WHOLE : value >= 10 ? ROUGH : FINE).format(value);
}

/** Prices have no currency. Small ones keep their digits. */
export function money(value) {
  return (value > 0 && value < 0.1 ? SMALL_PRICE : PRICE).format(value);
}

export function size(bytes) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log2(bytes) / 10)));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function amount(resource, value) {
  return resource === "memory" ? size(value) : number(value);
}

/** With its unit, where nothing beside it says what it is. */
export function quantity(resource, value) {
  return resource === "cpu"
    ? plural(value, "core")
    : resource === "gpu"
      ? plural(value, "device")
      : amount(resource, value);
}

export function resourceName(resource) {
  return RESOURCES.get(resource) ?? resource;
}

export function percent(part, whole) {
  return `${whole ? Math.round((100 * part) / whole) : 0}%`;
}

export function plural(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  for (const [unit, length] of [
    ["d", 86400],
    ["h", 3600],
    ["m", 60],
  ]) {
    if (seconds >= 2 * length) return `${Math.floor(seconds / length)}${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))}s`;
}

export function clock(time) {
  return CLOCK.format(time * 1000);
}

export function moment(time) {
  return MOMENT.format(time * 1000);
}

export function sentence(text) {
  return text ? text[0].toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".") : "";
}

export function taskName(task) {
  return `${task.service}.${task.slot || task.node || ""}`.replace(/\.$/, "");
}
