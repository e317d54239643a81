// A table that filters, sorts and pages in the browser, and keeps all three in the address.

import { here, remember } from "../address.js";
import { fill, h } from "../dom.js";
import { NOTHING, count, counted } from "../format.js";
import { empty } from "./cells.js";

const PAGE_ROWS = 50;
const collator = new Intl.Collator("en", { numeric: true });

// A column has a `key` and a `title`, and may have a `value` to sort by, a `cell` to show, and `numeric`.
// One with a `heading` instead does not sort. `columns` is a function, since they may depend on the rows.
export function table({
  noun,
  columns,
  sort = "",
  text,
  keep = () => true,
  tools = [],
  dim,
  none,
  prefix = "",
}) {
  const saved = (name) => here().query.get(prefix + name);
  const state = {
    filter: saved("filter") ?? "",
    sort: saved("sort") ?? sort,
    page: Number(saved("page")) || 0,
  };
  const [body, pager] = [h("div.scroller"), h("div.pager")];
  const label = `Filter ${noun}s`;
  const oninput = (event) => change({ filter: event.target.value });
  const filter = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: state.filter,
    oninput,
  });
  let rows = [];

  function change(values = {}) {
    Object.assign(state, { page: 0 }, values);
    const { filter, page } = state;
    const notes = { filter, page: page || null, sort: state.sort === sort ? null : state.sort };
    remember(Object.fromEntries(Object.entries(notes).map(([name, value]) => [prefix + name, value])));
    show();
  }

  function matching() {
    const words = state.filter.toLowerCase().split(/\s+/).filter(Boolean);
    return rows.filter((row) => keep(row) && words.every((word) => text(row).toLowerCase().includes(word)));
  }

  function heading({ key, title, numeric, heading }) {
    if (!key) return h("th", { scope: "col" }, heading);
    const direction = { [key]: "ascending", [`-${key}`]: "descending" }[state.sort];
    const descend = direction ? direction === "ascending" : numeric;
    const button = h("button", { onclick: () => change({ sort: descend ? `-${key}` : key }) }, title);
    return h(numeric ? "th.numeric" : "th", { scope: "col", "aria-sort": direction }, button);
  }

  function show(fresh = rows) {
    rows = fresh;
    const shown = columns(rows).filter(Boolean);
    const found = sorted(matching(), shown, state.sort);
    const pages = Math.ceil(found.length / PAGE_ROWS);
    const page = Math.max(Math.min(state.page, pages - 1), 0);
    const part = found.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);
    const line = (row) =>
      h(
        dim?.(row) ? "tr.dim" : "tr",
        shown.map((column) => cell(column, row)),
      );
    const grid = () => h("table", h("thead", h("tr", shown.map(heading))), h("tbody", part.map(line)));
    fill(body, found.length ? grid() : empty(rows.length ? `No ${noun} matches.` : (none ?? `No ${noun}s.`)));
    const turn = (name, to) =>
      h(
        "button",
        {
          "aria-disabled": to < 0 || to >= pages ? "true" : null,
          onclick: () => change({ page: Math.min(Math.max(to, 0), pages - 1) }),
        },
        name,
      );
    const span =
      pages > 1 ? `${count(page * PAGE_ROWS + 1)}–${count(page * PAGE_ROWS + part.length)} of ` : "";
    fill(
      pager,
      h("span.muted", span + counted(found.length, noun)),
      pages > 1 && [turn("Previous", page - 1), turn("Next", page + 1)],
    );
  }

  fill(body, empty("Loading…"));
  return { element: h("section.card", h("div.tools", filter, tools), body, pager), show, change, matching };
}

const cellValue = (column, row) => (column.value ? column.value(row) : row[column.key]);

function cell(column, row) {
  return h(
    column.numeric ? "td.numeric" : "td",
    column.cell ? column.cell(row) : (cellValue(column, row) ?? NOTHING),
  );
}

// Whichever way it goes, rows with no value come last, and NaN just before them.
function sorted(rows, columns, sort) {
  const column = columns.find(({ key }) => key && key === sort.replace(/^-/, ""));
  if (!column) return rows;
  const sign = sort.startsWith("-") ? -1 : 1;
  const keyed = rows.map((row) => {
    const given = cellValue(column, row);
    const value = column.numeric ? Number(given) : given;
    return { row, value, rank: given == null ? 2 : Number(Number.isNaN(value)) };
  });
  const order = (a, b) => (typeof a === "number" ? (a > b) - (a < b) : collator.compare(a, b));
  return keyed
    .sort((a, b) => a.rank - b.rank || (a.rank ? 0 : sign * order(a.value, b.value)))
    .map(({ row }) => row);
}
