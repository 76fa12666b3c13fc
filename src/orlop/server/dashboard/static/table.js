// Tables. Only one page of rows is ever in the document, however many there are.

import { h } from "./dom.js";
import { byName, number } from "./format.js";
import { button } from "./parts.js";
import { option, setOptions } from "./route.js";

const PAGE_ROWS = 50;

/** Each column is `{title, cell, sortBy?, class?}`. A page has at most one table that sorts or has pages. */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const [first, last, footer] = paging(rows.length);
  const row = (item) =>
    h(
      "tr",
      { key: keyOf(item) },
      shown.map((column) => h("td", { class: column.class }, column.cell(item))),
    );
  return [
    h(
      ".scroll",
      h(
        "table",
        h("thead", h("tr", shown.map(heading))),
        h("tbody", sorted(shown, rows).slice(first, last).map(row)),
      ),
    ),
    footer,
  ];
}

/** The first and last index of the current page, and the buttons that turn it. */
export function paging(count, each = PAGE_ROWS) {
  const pages = Math.ceil(count / each);
  if (pages <= 1) return [0, count, null];
  const page = Math.max(0, Math.min(pages - 1, Math.floor(Number(option("page"))) || 0));
  const [first, last] = [page * each, Math.min(count, (page + 1) * each)];
  const turn = (label, to) =>
    button(label, () => setOptions({ page: to }), { disabled: to < 0 || to >= pages });
  const where = h("span.dim", `${number(first + 1)}–${number(last)} of ${number(count)}`);
  return [first, last, h(".paging", where, turn("Previous", page - 1), turn("Next", page + 1))];
}

function order(column) {
  return option("sort") === column.title
    ? "ascending"
    : option("sort") === `-${column.title}` && "descending";
}

function heading(column) {
  const next = { ascending: `-${column.title}`, descending: "" }[order(column)] ?? column.title;
  const label = column.sortBy ? button(column.title, () => setOptions({ sort: next })) : column.title;
  return h("th", { scope: "col", class: column.class, "aria-sort": order(column) }, label);
}

function sorted(columns, rows) {
  const column = columns.find((one) => one.sortBy && order(one));
  if (!column) return rows;
  const sign = order(column) === "ascending" ? 1 : -1;
  return rows
    .map((row) => [column.sortBy(row), row])
    .sort(([a], [b]) => sign * (typeof a === "string" ? byName(a, b) : a - b))
    .map(([, row]) => row);
}
