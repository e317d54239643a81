// Two checkpoints: what changed, and by how much.

import { link } from "../address.js";
import { fill, h } from "../dom.js";
import { NOTHING, bytes, count, distinct, exact, number } from "../format.js";
import { attempt } from "../live.js";
import { bar, facts, value } from "../parts/cells.js";
import { table } from "../parts/table.js";
import { TENSOR_COLUMNS, elements } from "../parts/tensors.js";

const FATES = ["changed", "reshaped", "added", "removed", "unchanged"];
// Measuring has the service read the changed tensors of both. Above this, it waits to be asked.
const UNASKED_BYTES = 100e6;

export async function diffTab(view, ...versions) {
  const route = `${view.routes.ui}/checkpoints/${versions.join("/diff/")}`;
  const entry = (version) => view.get(`${view.routes.v1}/checkpoints/${version}`, { tensor_names: false });
  const [{ tensors, files, values }, ...entries] = await Promise.all([
    view.get(route),
    ...versions.map(entry),
  ]);
  const changedBytes = tensors.reduce(
    (sum, tensor) => sum + (tensor.fate === "changed" ? tensor.bytes : 0),
    0,
  );
  const ask = `Measure the changes (reads ${bytes(2 * changedBytes)})`;
  const button = h(
    "button.primary.last",
    { hidden: !changedBytes, onclick: () => attempt(view, measure) },
    ask,
  );
  const list = table({
    noun: "tensor",
    columns,
    sort: "-rms",
    text: (row) => `${row.name} ${row.fate} ${row.dtype}`,
    dim: (row) => row.fate === "unchanged",
    tools: [button],
  });

  async function measure() {
    Object.assign(button, { disabled: true, textContent: "Measuring…" });
    try {
      list.show((await view.get(route, { distances: true })).tensors);
      button.hidden = true;
    } finally {
      Object.assign(button, { disabled: false, textContent: ask });
    }
  }

  const fates = FATES.map((fate) => [fate, tensors.filter((tensor) => tensor.fate === fate).length]);
  const outcome = [
    ...fates.map(([fate, size]) => [`Tensors ${fate}`, count(size)]),
    ["Tensors of a new type", count(tensors.filter((tensor) => tensor.dtype_before).length)],
    ["Plain values that differ", count(Object.keys(values).length)],
    ["Files that differ", files.length > 0 && h("span.text.wide", files.join("\n"))],
  ];
  list.show(tensors);
  fill(
    view.content,
    h("div.title", h("h2", `From checkpoint ${versions[0]} to ${versions[1]}`)),
    h(
      "div.columns",
      h("section.card", h("div.scroller", sideBySide(view, entries))),
      h("section.card.padded", facts(outcome)),
    ),
    Object.keys(values).length > 0 && valueTable(values, versions),
    list.element,
  );
  if (changedBytes && changedBytes <= UNASKED_BYTES) attempt(view, measure);
}

function valueTable(values, versions) {
  const side = (key, version) => ({
    key,
    title: `In @${version}`,
    cell: (row) => h("code.text", row[key] ?? NOTHING),
  });
  const list = table({
    noun: "value",
    columns: () => [
      { key: "name", title: "Value", cell: (row) => h("code.text", row.name) },
      side("before", versions[0]),
      side("after", versions[1]),
    ],
    text: (row) => row.name,
    prefix: "value-",
  });
  list.show(Object.entries(values).map(([name, [before, after]]) => ({ name, before, after })));
  return list.element;
}

function sideBySide({ project, run }, entries) {
  const names = new Set(entries.flatMap((entry) => Object.keys(entry.metrics)));
  const line = (label, pair, show, showChange = show) => {
    const change = pair.includes(null) ? NaN : Number(pair[1]) - Number(pair[0]);
    const signed = Number.isFinite(change)
      ? (change < 0 ? "−" : change > 0 ? "+" : "") + showChange(Math.abs(change))
      : NOTHING;
    return h(
      "tr",
      h("th", { scope: "row" }, label),
      pair.map((each) => h("td.numeric", value(each, show))),
      h("td.numeric.muted", signed),
    );
  };
  const heading = ({ version }) =>
    h("th.numeric", h("a", { href: link([project, run, "checkpoints", version]) }, `@${version}`));
  return h(
    "table",
    h("thead", h("tr", h("td"), entries.map(heading), h("th.numeric", "Change"))),
    h(
      "tbody",
      line(
        "Step",
        entries.map((entry) => entry.step),
        count,
      ),
      line(
        "Size",
        entries.map((entry) => entry.full_bytes),
        bytes,
      ),
      [...names].map((name) =>
        line(
          h("code", name),
          entries.map(({ metrics }) => (Object.hasOwn(metrics, name) ? metrics[name] : null)),
          exact,
          number,
        ),
      ),
    ),
  );
}

// Unlike the L2 norm, the root mean square does not grow with a tensor's size, so tensors can be ranked by it.
const rms = (row) => (typeof row.l2 === "number" ? row.l2 / Math.sqrt(elements(row) || 1) : row.l2);

function columns(rows) {
  const sizes = rows
    .map(rms)
    .filter((size) => Number.isFinite(size) && size > 0)
    .map(Math.log10);
  const [low, high] = [
    sizes.reduce((a, b) => Math.min(a, b), Infinity) - 0.5,
    sizes.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
  const scaled = (size) =>
    Number.isFinite(size) && bar(size > 0 ? (Math.log10(size) - low) / (high - low) : 0);
  const format = distinct(rows.map(rms));
  const [name, ...rest] = TENSOR_COLUMNS;
  return [
    name,
    { key: "fate", title: "Change", cell: (row) => h(`span.badge.${row.fate}`, row.fate) },
    ...rest,
    {
      key: "rms",
      title: "RMS change",
      numeric: true,
      value: rms,
      cell: (row) => [value(rms(row), format), scaled(rms(row))],
    },
    { key: "l2", title: "L2", numeric: true, measure: true },
    { key: "max_abs", title: "Largest", numeric: true, measure: true },
  ];
}
