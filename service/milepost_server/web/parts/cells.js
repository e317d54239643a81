// Small pieces that several pages show alike.

import { h } from "../dom.js";
import { NOTHING, age, bytes, distinct, moment, saving } from "../format.js";

export const stateBadge = (state) => h(`span.state.${state}`, state);

export const when = (secs) => (secs == null ? NOTHING : h("span.nowrap", { title: moment(secs) }, age(secs)));

// What is not finite stands out. A column passes the `format` that tells its values apart.
export const value = (given, format = distinct([])) =>
  typeof given === "string" ? h("strong.bad", format(given)) : format(given);

export const tags = (names) => names.map((name) => h("span.badge.tag", name));

export const waiting = () => h("span.muted", { title: "Loading" }, "…");

export const bar = (share) => h("span.bar", h("span", { style: { width: `${100 * Math.min(share, 1)}%` } }));

export const storedAs = (entry) => (entry.delta_from ? `delta of ${entry.delta_from}` : "full");

export function flags(entry) {
  return [
    entry.superseded && h("span.badge", "superseded"),
    entry.has_nan && h("span.badge.bad", "has NaN"),
    entry.damaged && h("span.badge.bad", "damaged"),
  ];
}

// Columns for rows that have `logical_bytes` and `stored_bytes`, either of which may come later.
export function sizeColumns(logical = "logical_bytes", titles = ["Logical", "Stored"]) {
  const size = (key, title) => ({
    key,
    title,
    numeric: true,
    cell: (row) => (key in row ? bytes(row[key]) : waiting()),
  });
  const share = (row) => (row.stored_bytes < row[logical] ? 1 - row.stored_bytes / row[logical] : null);
  const cell = (row) => (share(row) ? [saving(row.stored_bytes, row[logical]), bar(share(row))] : NOTHING);
  return [
    size(logical, titles[0]),
    size("stored_bytes", titles[1]),
    { key: "saving", title: "Saving", numeric: true, value: share, cell },
  ];
}

// Labelled values, from pairs. A pair with no value is left out.
export function facts(pairs) {
  const given = pairs.filter(([, content]) => content != null && content !== false);
  return h(
    "dl.facts",
    given.map(([label, content]) => h("div", h("dt", label), h("dd", content))),
  );
}

export const empty = (...content) => h("p.empty", content);
