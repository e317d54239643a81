// A run's checkpoints.

import { link, remember } from "../address.js";
import { pages } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, count, counted, saving } from "../format.js";
import { follow } from "../live.js";
import { flags, storedAs, tags, waiting, when } from "../parts/cells.js";
import { aliasBadges, aliasesOf } from "../parts/lineage.js";
import { metricChoice } from "../parts/metric-choice.js";
import { picking } from "../parts/picking.js";
import { reasons, rules, verdicts } from "../parts/retention.js";
import { table } from "../parts/table.js";
import { welcome } from "./welcome.js";

export function checkpointsTab(view) {
  const place = [view.project, view.run, "checkpoints"];
  const superseded = h("input", {
    type: "checkbox",
    checked: view.query.get("superseded") !== "no",
    onchange: narrow,
  });
  const picks = picking({
    key: (entry) => entry.version,
    label: (size) => (size === 2 ? "Compare these two" : "Select two to compare"),
    allows: (size) => size === 2,
    act: (versions) =>
      location.assign(link([...place, Math.min(...versions), "diff", Math.max(...versions)])),
    changed: () => list.show(),
  });
  const metrics = metricChoice(view, () => list.show());
  const list = table({
    noun: "checkpoint",
    sort: "-version",
    text: (entry) =>
      [
        `@${entry.version}`,
        entry.step,
        entry.name,
        storedAs(entry),
        ...entry.tags,
        ...(aliases.get(entry.version) ?? []),
      ].join(" "),
    identify: (entry) => entry.version,
    keep: (entry) => superseded.checked || !entry.superseded,
    dim: (entry) => entry.superseded,
    tools: [h("label.check", superseded, "Show superseded"), metrics.element, picks.button],
    columns: (entries) => [
      picks.column(),
      {
        key: "version",
        title: "Version",
        value: (entry) => entry.version,
        cell: ({ version }) => h("a.name", { href: link([...place, version]) }, `@${version}`),
      },
      { key: "step", title: "Step", numeric: true, cell: (entry) => count(entry.step) },
      entries.some((entry) => entry.name) && {
        key: "name",
        title: "Name",
        cell: (entry) => h("span.brief", entry.name),
      },
      { key: "created_at", title: "Saved", numeric: true, cell: (entry) => when(entry.created_at) },
      { key: "kind", title: "Kind", value: storedAs, cell: (entry) => h("span.nowrap", storedAs(entry)) },
      {
        key: "tags",
        title: "Tags",
        value: (entry) => entry.tags[0],
        cell: (entry) =>
          h("span.badges", aliasBadges("", aliases.get(entry.version)), tags(entry.tags), flags(entry)),
      },
      ...metrics.shown(entries).map((name) => metricColumn(name, view.state().retention)),
      { key: "full_bytes", title: "Size", numeric: true, cell: (entry) => bytes(entry.full_bytes) },
      { key: "stored_bytes", title: "Added", numeric: true, cell: (entry) => bytes(entry.stored_bytes) },
      {
        key: "freed",
        title: "Freed if deleted",
        numeric: true,
        value: ({ version }) => freed[version],
        cell: ({ version }) => (version in freed ? bytes(freed[version]) : waiting()),
      },
      { heading: "Kept because", cell: (entry) => h("span.brief.muted", reasons(judged.get(entry.version))) },
    ],
  });
  const [total, policy] = [h("p.total"), h("p.muted")];
  let [judged, aliases, freed, complete] = [new Map(), new Map(), {}, false];

  function narrow() {
    remember({ superseded: superseded.checked ? null : "no" });
    list.change();
  }

  async function load() {
    policy.textContent = rules(view.state().retention);
    const entries = [];
    for await (const items of pages(view.get, `${view.routes.v1}/checkpoints`, {
      superseded: true,
      order: "newest",
    })) {
      entries.push(...items);
      if (!entries.length) return fill(view.content, welcome(view.project, view.run));
      if (!list.element.isConnected) view.content.replaceChildren(total, list.element, policy);
      // The first time, rows show as they come. After that, a part must not replace the whole.
      if (!complete) list.show(entries);
    }
    complete = true;
    list.show(entries);
  }

  async function judge() {
    [judged, aliases] = await Promise.all([verdicts(view), aliasesOf(view)]);
    if (list.element.isConnected) list.show();
  }

  async function measure() {
    fill(total, holdings(await view.get(`${view.routes.v1}/stats`)));
    freed = await view.get(`${view.routes.ui}/freed`);
    if (list.element.isConnected) list.show();
  }

  for (const each of [load, judge, measure]) follow(view, each, view.stamp);
}

function holdings({ num_checkpoints, logical_bytes, stored_bytes }) {
  return [
    `The run holds ${bytes(stored_bytes)} in the store, for ${counted(num_checkpoints, "checkpoint")} of ${bytes(logical_bytes)}`,
    stored_bytes < 0.99 * logical_bytes ? `: a saving of ${saving(stored_bytes, logical_bytes)}. ` : ". ",
    h(
      "span.muted",
      "The rows need not add up to that, since checkpoints share bytes, and keep what they need of deleted ones.",
    ),
  ];
}

const metricColumn = (name, { metric, mode }) => ({
  key: `metric:${name}`,
  title: name,
  numeric: true,
  measure: true,
  best: name === metric ? mode : undefined,
  value: ({ metrics }) => (Object.hasOwn(metrics, name) ? metrics[name] : null),
});
