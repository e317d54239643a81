// A run's checkpoints.

import { link, remember } from "../address.js";
import { pages } from "../api.js";
import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { follow } from "../live.js";
import { flags, sizeColumns, storedAs, tags, value, when } from "../parts/cells.js";
import { picking } from "../parts/picking.js";
import { reasons, rules, verdicts } from "../parts/retention.js";
import { table } from "../parts/table.js";
import { welcome } from "./welcome.js";

// The rest are on each checkpoint's own page.
const METRIC_COLUMNS = 3;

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
  const list = table({
    noun: "checkpoint",
    sort: "-version",
    text: (entry) => [`@${entry.version}`, entry.step, entry.name, storedAs(entry), ...entry.tags].join(" "),
    keep: (entry) => superseded.checked || !entry.superseded,
    dim: (entry) => entry.superseded,
    tools: [h("label.check", superseded, "Show superseded"), picks.button],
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
        cell: (entry) => h("span.text", entry.name),
      },
      { key: "created_at", title: "Saved", numeric: true, cell: (entry) => when(entry.created_at) },
      { key: "kind", title: "Kind", value: storedAs, cell: (entry) => h("span.nowrap", storedAs(entry)) },
      ...sizeColumns("full_bytes", ["Size", "Added"]),
      ...metricColumns(entries, view.state().retention.metric),
      {
        key: "tags",
        title: "Tags",
        value: (entry) => entry.tags[0],
        cell: (entry) => h("span.badges", tags(entry.tags), flags(entry)),
      },
      { heading: "Kept because", cell: (entry) => h("span.text.muted", reasons(judged.get(entry.version))) },
    ],
  });
  const policy = h("p.muted");
  let [judged, complete] = [new Map(), false];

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
      if (!list.element.isConnected) view.content.replaceChildren(list.element, policy);
      // The first time, rows show as they come. After that, a part must not replace the whole.
      if (!complete) list.show(entries);
    }
    complete = true;
    list.show(entries);
  }

  async function judge() {
    judged = await verdicts(view);
    if (list.element.isConnected) list.show();
  }

  follow(view, load, view.stamp);
  follow(view, judge, view.stamp);
}

function metricColumns(entries, ranking) {
  const names = new Set(ranking ? [ranking] : []);
  for (const entry of entries) {
    if (names.size >= METRIC_COLUMNS) break;
    for (const name of Object.keys(entry.metrics)) names.add(name);
  }
  return [...names].slice(0, METRIC_COLUMNS).map((name) => {
    const metric = (entry) => (Object.hasOwn(entry.metrics, name) ? entry.metrics[name] : null);
    return {
      key: `metric:${name}`,
      title: name,
      numeric: true,
      value: metric,
      cell: (entry) => value(metric(entry)),
    };
  });
}
