// A project's runs.

import { link, remember } from "../address.js";
import { url } from "../api.js";
import { fill, h } from "../dom.js";
import { NOTHING, count } from "../format.js";
import { every, follow } from "../live.js";
import { sizeColumns, stateBadge, value, when } from "../parts/cells.js";
import { picking } from "../parts/picking.js";
import { table } from "../parts/table.js";
import { welcome } from "./welcome.js";

const STATES = ["running", "finished", "failed", "cancelled", "lost"];
const MOST_OVERLAID = 40;

export const runColumns = (project) => [
  { key: "name", title: "Run", cell: ({ name }) => h("a.name", { href: link([project, name]) }, name) },
  { key: "state", title: "State", cell: (row) => stateBadge(row.state) },
  { key: "step", title: "Last step", numeric: true, cell: (row) => count(row.step) },
  { key: "loss", title: "Loss", numeric: true, cell: (row) => value(row.loss) },
];

export async function runsPage(view) {
  const { project } = view;
  const option = (name) => h("option", { selected: name === view.query.get("state") }, name);
  const state = h(
    "select",
    { "aria-label": "State", onchange: narrow },
    h("option", { value: "" }, "Any state"),
    STATES.map(option),
  );
  const picks = picking({
    key: (row) => row.name,
    label: (size) =>
      size > MOST_OVERLAID
        ? `Overlay at most ${MOST_OVERLAID}`
        : `Overlay ${size > 1 ? size : "selected"} runs`,
    allows: (size) => size > 1 && size <= MOST_OVERLAID,
    act: (names) =>
      location.assign(
        link(
          [project, "@overlay"],
          names.map((name) => ["run", name]),
        ),
      ),
    changed: () => list.show(),
  });
  const checkpoint = ({ name, version, saved_at }) =>
    version
      ? [
          h("a", { href: link([project, name, "checkpoints", version]) }, `@${version}`),
          h("span.muted", " · ", when(saved_at)),
        ]
      : NOTHING;
  const list = table({
    noun: "run",
    sort: "-heartbeat_at",
    text: (row) => row.name,
    keep: (row) => !state.value || row.state === state.value,
    tools: [state, picks.button],
    columns: () => [
      picks.column(() => list.matching()),
      ...runColumns(project),
      { key: "saved_at", title: "Last checkpoint", numeric: true, cell: checkpoint },
      ...sizeColumns(),
      { key: "heartbeat_at", title: "Last seen", numeric: true, cell: (row) => when(row.heartbeat_at) },
    ],
  });
  const content = h("div");
  let [runs, stored] = [[], null];

  function narrow() {
    remember({ state: state.value });
    list.change();
  }

  function show() {
    if (!runs.length) return fill(content, welcome(project));
    if (list.element.parentNode !== content) content.replaceChildren(list.element);
    list.show(stored ? runs.map((run) => ({ ...run, stored_bytes: stored.get(run.name) ?? 0 })) : runs);
  }

  async function load() {
    runs = await view.get(url`ui/projects/${project}/runs`);
    show();
  }

  async function measure() {
    stored = new Map(Object.entries(await view.get(url`ui/projects/${project}/stored`)));
    show();
  }

  await load();
  fill(view.main, h("div.title", h("h1", project)), content);
  follow(view, load, every(5), { loaded: true });
  follow(view, measure, () =>
    runs
      .map((run) => `${run.version}:${run.logical_bytes}`)
      .sort()
      .join(),
  );
}
