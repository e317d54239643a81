// A table that filters, sorts and pages, and keeps all three in the address.

import { here, remember } from "../address.js";
import { arrange, fill, h, keepingFocus } from "../dom.js";
import { NOTHING, count, distinct } from "../format.js";
import { empty, value } from "./cells.js";

const PAGE_ROWS = 50;
const LOWER_IS_BETTER =
  /loss|error|perplexity|entropy|latency|(^|[^a-z])(err|ppl|nll|ce|kl|r?mse|mae|mape|wer|cer|fid|lpips|bp[bcd])($|[^a-z])/i;
const collator = new Intl.Collator("en", { numeric: true });

// Which end of a metric is best, as far as its name tells.
export const bestEnd = (name) => (LOWER_IS_BETTER.test(name) ? "min" : "max");

// A column has a `key` and a `title`, and may have a `value` to sort by, a `cell` to show, and `numeric`.
// One with a `heading` instead does not sort. `columns` is a function, since they may depend on the rows.
// A `measure` shows enough digits to tell the rows apart. `best` is the end that a first click puts on top.
// With `ask`, the service filters, sorts and pages: it is called at each change, and must `show` the answer.
export function table({
  noun,
  plural = `${noun}s`,
  columns,
  sort = "",
  text,
  keep = () => true,
  tools = [],
  dim,
  none,
  prefix = "",
  identify = text,
  ask,
}) {
  const saved = (name) => here().query.get(prefix + name);
  const state = {
    filter: saved("filter") ?? "",
    sort: saved("sort") ?? sort,
    page: Math.max(Number.parseInt(saved("page"), 10) || 0, 0),
  };
  const [body, pager] = [h("div.scroller"), h("div.pager")];
  const label = `Filter ${plural}`;
  const oninput = (event) => change({ filter: event.target.value });
  const filter = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: state.filter,
    oninput,
  });
  const [headings, records] = [h("tr"), h("tbody")];
  const grid = h("table", h("thead", headings), records);
  let [rows, place, lines] = [[], null, new Map()];

  function change(values = {}) {
    Object.assign(state, { page: 0 }, values);
    const { filter, page } = state;
    const notes = { filter, page: page || null, sort: state.sort === sort ? null : state.sort };
    remember(Object.fromEntries(Object.entries(notes).map(([name, value]) => [prefix + name, value])));
    (ask ?? show)();
  }

  function matching() {
    const words = state.filter.toLowerCase().split(/\s+/).filter(Boolean);
    return rows.filter((row) => keep(row) && words.every((word) => text(row).toLowerCase().includes(word)));
  }

  function heading(column) {
    const { key, title, numeric, heading } = column;
    if (!key) return h(numeric ? "th.plain.numeric" : "th.plain", { scope: "col" }, heading);
    const onclick = () => {
      const descend = state.sort === key || (state.sort !== `-${key}` && descendsFirst(column));
      change({ sort: descend ? `-${key}` : key });
    };
    const direction = { [key]: "ascending", [`-${key}`]: "descending" }[state.sort];
    const button = h("button", { onclick, title }, title);
    return h(numeric ? "th.numeric" : "th", { scope: "col", "aria-sort": direction }, button);
  }

  // Rows and cells that have not changed stay in place, and with them the scroll and any selection.
  function draw(shown, part) {
    const formats = shown.map(
      (column) => column.measure && distinct(part.map((row) => cellValue(column, row))),
    );
    const before = lines;
    lines = new Map();
    const ordered = part.map((row) => {
      let name = identify(row);
      while (lines.has(name)) name += "+";
      const line = before.get(name) ?? h("tr");
      lines.set(name, line);
      line.classList.toggle("dim", Boolean(dim?.(row)));
      renew(
        line,
        shown.map((column, index) => cell(column, row, formats[index])),
      );
      return line;
    });
    renew(headings, shown.map(heading));
    arrange(records, ordered);
    arrange(body, [grid]);
  }

  function cut(shown) {
    const found = sorted(matching(), shown, state.sort);
    const page = Math.max(Math.min(state.page, Math.ceil(found.length / PAGE_ROWS) - 1), 0);
    return { items: found.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS), total: found.length, page };
  }

  function show(fresh = rows, freshPlace = place) {
    [rows, place] = [fresh, freshPlace];
    const shown = columns(rows).filter(Boolean);
    const { items: part, total, page } = place ? { ...place, items: rows } : cut(shown);
    const pages = Math.ceil(total / PAGE_ROWS);
    if (total) keepingFocus(body, () => draw(shown, part));
    else fill(body, empty(rows.length ? `No ${noun} matches.` : (none ?? `No ${plural}.`)));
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
      h("span.muted", `${span}${count(total)} ${total === 1 ? noun : plural}`),
      pages > 1 && [turn("Previous", page - 1), turn("Next", page + 1)],
    );
  }

  fill(body, empty("Loading…"));
  return {
    element: h("section.card", h("div.tools", filter, tools), body, pager),
    show,
    change,
    matching,
    state,
  };
}

const cellValue = (column, row) => (column.value ? column.value(row) : row[column.key]);

const descendsFirst = ({ title, numeric, best = numeric && bestEnd(title) }) => best === "max";

function renew(line, cells) {
  const old = [...line.children];
  arrange(
    line,
    cells.map((fresh, index) => (fresh.isEqualNode(old[index] ?? null) ? old[index] : fresh)),
  );
}

// A phone shows the label, as it has no room for the row of headings.
function cell(column, row, format) {
  const label = column.title ?? (typeof column.heading === "string" ? column.heading : null);
  const plain = (given) => (format ? value(given, format) : (given ?? NOTHING));
  const content = column.cell ? column.cell(row) : plain(cellValue(column, row));
  return h(column.numeric ? "td.numeric" : "td", { "data-label": label }, content);
}

// Whichever way it goes, rows with no value come last, and NaN just before them.
function sorted(rows, columns, sort) {
  const column = columns.find(({ key }) => key && key === sort.replace(/^-/, ""));
  if (!column) return rows;
  const sign = sort.startsWith("-") ? -1 : 1;
  const keyed = rows.map((row) => {
    const given = cellValue(column, row);
    const value = column.numeric && typeof given !== "bigint" ? Number(given) : given;
    return { row, value, rank: given == null ? 2 : Number(Number.isNaN(value)) };
  });
  const order = (a, b) =>
    column.numeric || typeof a === "number" ? (a > b) - (a < b) : collator.compare(a, b);
  return keyed
    .sort((a, b) => a.rank - b.rank || (a.rank ? 0 : sign * order(a.value, b.value)))
    .map(({ row }) => row);
}
