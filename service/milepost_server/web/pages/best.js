// The best checkpoint of each of a project's runs, best first.

import { remember } from "../address.js";
import { everything, url } from "../api.js";
import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { every, follow } from "../live.js";
import { empty, flags, tags, when } from "../parts/cells.js";
import { promoteButton } from "../parts/changes.js";
import { alike, select } from "../parts/controls.js";
import { projectFrame } from "../parts/header.js";
import { aliasBadges, checkpointLink } from "../parts/lineage.js";
import { runSearch } from "../parts/run-search.js";
import { bestEnd } from "../parts/table.js";

const MODES = [
  ["min", "Lowest is best"],
  ["max", "Highest is best"],
];

const reference = (entry) => `${entry.run}@${entry.version}`;

export async function bestPage(view) {
  const { project } = view;
  const listAliases = () => everything(view.get, url`v1/projects/${project}/aliases`);
  const { metrics, saved } = await view.get(url`ui/projects/${project}/choices`);
  const likely = [...saved, ...metrics];
  const first = view.query.get("metric") ?? likely.find((name) => /val|test/i.test(name)) ?? likely[0];
  if (!first)
    return projectFrame(view, h("section.card", empty("No run has a metric to rank checkpoints by.")));

  let aliases = await listAliases();
  const metric = select("Metric", alike([...new Set([first, ...metrics])].sort()), first, () => {
    mode.value = bestEnd(metric.value);
    choose();
  });
  const mode = select("Best end", MODES, view.query.get("mode") ?? bestEnd(first), choose);
  const chosen = () => ({ metric: metric.value, mode: mode.value });
  const named = (entry) =>
    aliases.filter((alias) => alias.checkpoint === reference(entry)).map(({ name }) => name);
  const marks = (entry) =>
    h("span.badges", aliasBadges(project, named(entry)), tags(entry.tags), flags(entry));
  const list = runSearch(view, {
    route: url`ui/projects/${project}/best`,
    query: chosen,
    noun: "run",
    none: "No checkpoint of the runs that match has this metric, saved with it or logged at its step.",
    identify: reference,
    columns: () => [
      { heading: "Checkpoint", cell: (entry) => h("span.name", checkpointLink(reference(entry))) },
      { heading: metric.value, numeric: true, measure: true, value: (entry) => entry.metrics[metric.value] },
      { heading: "Step", numeric: true, cell: (entry) => count(entry.step) },
      { heading: "Saved", numeric: true, cell: (entry) => when(entry.created_at) },
      { heading: "Size", numeric: true, cell: (entry) => bytes(entry.full_bytes) },
      { heading: "Aliases and tags", cell: marks },
      {
        heading: h("span.hidden", "Actions"),
        cell: (entry) => h("div.buttons", promoteButton(view, reference(entry))),
      },
    ],
  });

  function choose() {
    remember(chosen());
    list.change();
  }

  async function load() {
    aliases = await listAliases();
    await list.load();
  }

  remember(chosen());
  await list.load();
  projectFrame(
    view,
    h("div.ranking", h("span", "Each run's best checkpoint by"), metric, mode),
    list.element,
  );
  follow(view, load, every(10), { loaded: true });
}
