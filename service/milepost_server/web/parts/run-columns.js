// The columns of the table of runs, and the dialog that picks them. The service takes the same keys.

import { here, link, remember } from "../address.js";
import { url } from "../api.js";
import { h } from "../dom.js";
import { NOTHING, count, exact, flatten } from "../format.js";
import { attempt } from "../live.js";
import { sizeColumns, stateBadge, when } from "./cells.js";
import { textBox } from "./controls.js";
import { confirm } from "./dialog.js";

export const STATISTICS = ["last", "min", "max"];

const UNLESS_PICKED = ["created_at", "created_by"];
const UNLESS_EMPTY = ["diverged_step", "labels", "notes"];

const runColumns = (project) => [
  { key: "name", title: "Run", cell: ({ name }) => h("a.name", { href: link([project, name]) }, name) },
  { key: "state", title: "State", cell: (row) => stateBadge(row.state) },
  { key: "step", title: "Last step", numeric: true, cell: (row) => count(row.step) },
  { key: "loss", title: "Loss", numeric: true, measure: true },
];

function furtherColumns(project) {
  const time = (key, title) => ({ key, title, numeric: true, cell: (row) => when(row[key]) });
  const diverged = ({ diverged_step: step }) =>
    step == null ? NOTHING : h("span.badge.bad", `step ${count(step)}`);
  const labels = (row) =>
    h(
      "span.badges",
      row.labels.map((name) => h("span.badge.tag.label", name)),
    );
  const checkpoint = ({ name, version, saved_at }) =>
    version
      ? [
          h("a", { href: link([project, name, "checkpoints", version]) }, `@${version}`),
          h("span.muted", " · ", when(saved_at)),
        ]
      : NOTHING;
  return [
    { key: "diverged_step", title: "Diverged", cell: diverged },
    { key: "labels", title: "Labels", cell: labels },
    { key: "notes", title: "Notes", cell: (row) => h("span.brief", row.notes) },
    { key: "saved_at", title: "Last checkpoint", numeric: true, cell: checkpoint },
    ...sizeColumns(),
    time("heartbeat_at", "Last seen"),
    time("created_at", "Created"),
    { key: "created_by", title: "Created by" },
  ];
}

// `config:opt.lr` is titled opt.lr, `last:val_acc` val_acc, and `max:val_acc` val_acc (max).
export function titleOf(key) {
  const [, kind, name = key] = key.match(/^(\w+):(.+)/s) ?? [];
  return kind === "min" || kind === "max" ? `${name} (${kind})` : name;
}

function pickedColumn(key, rows) {
  const [kind] = key.split(":");
  const title = titleOf(key);
  if (kind !== "config")
    return { key, title, numeric: true, measure: true, best: kind === "last" ? undefined : kind };
  const isNumber = (value) => ["number", "bigint"].includes(typeof value);
  const cell = ({ [key]: value }) => {
    if (value == null || isNumber(value)) return exact(value);
    return h("span.brief", flatten({ value })[0][1]);
  };
  return {
    key,
    title,
    cell,
    best: "min",
    numeric: rows.every((row) => row[key] == null || isNumber(row[key])),
  };
}

// The keys of the settings and metrics that the address has picked.
export const pickedKeys = () =>
  here()
    .query.getAll("column")
    .filter((key) => key.includes(":"));

// Labels, notes and divergence take no room on a page that has none, unless they were asked for.
export function shownColumns(project, rows, sort) {
  const { query } = here();
  const isEmpty = (key) => key !== sort.replace(/^-/, "") && rows.every((row) => !String(row[key] ?? ""));
  const isUsual = (key) => !UNLESS_PICKED.includes(key) && !(UNLESS_EMPTY.includes(key) && isEmpty(key));
  const isShown = ({ key }) =>
    query.getAll("column").includes(key) || (isUsual(key) && !query.getAll("hide").includes(key));
  return [
    ...runColumns(project).filter(isShown),
    ...pickedKeys().map((key) => pickedColumn(key, rows)),
    ...furtherColumns(project).filter(isShown),
  ];
}

// A button that asks the service what there is to choose from, and passes that to `open`.
export function choosing(view, label, open) {
  const choose = async () => open(await view.get(url`ui/projects/${view.project}/choices`));
  return h("button", { onclick: () => attempt({ signal: view.signal }, choose) }, label);
}

// `shown` gives the columns that the table has now.
export const columnsButton = (view, shown) =>
  choosing(view, "Columns", (choices) =>
    pickColumns(
      view.project,
      choices,
      shown().map(({ key }) => key),
    ),
  );

function pickColumns(project, { settings, metrics }, shown) {
  const [boxes, lines] = [new Map(), []];
  const box = (key, name, text) => {
    boxes.set(key, h("input", { type: "checkbox", "aria-label": name, checked: shown.includes(key) }));
    return h("label.check", boxes.get(key), text);
  };
  const line = (name, ...content) => {
    lines.push([name.toLowerCase(), h("div.choice", content)]);
    return lines.at(-1)[1];
  };
  const fields = [...runColumns(project).slice(1), ...furtherColumns(project)];
  const groups = {
    Settings: settings.map((name) => line(name, box(`config:${name}`, name, name))),
    Metrics: metrics.map((name) =>
      line(
        name,
        h("span", name),
        STATISTICS.map((kind) => box(`${kind}:${name}`, `${name} (${kind})`, kind)),
      ),
    ),
    General: fields.map(({ key, title }) => line(title, box(key, title, title))),
  };
  const oninput = ({ target }) => {
    for (const [name, element] of lines) element.hidden = !name.includes(target.value.trim().toLowerCase());
  };
  confirm({
    title: "Columns",
    content: [
      textBox({ type: "search", placeholder: "Find a column", "aria-label": "Find a column", oninput }),
      h(
        "div.choices",
        Object.entries(groups).map(([name, group]) => group.length > 0 && [h("h3", name), group]),
      ),
    ],
    verb: "Show these",
    act() {
      const [column, hide] = ["column", "hide"].map((name) => new Set(here().query.getAll(name)));
      for (const [key, { checked, defaultChecked }] of boxes) {
        if (checked === defaultChecked) continue;
        column[checked ? "add" : "delete"](key);
        hide[checked || key.includes(":") ? "delete" : "add"](key);
      }
      remember({ column: [...column], hide: [...hide] });
    },
  });
}
