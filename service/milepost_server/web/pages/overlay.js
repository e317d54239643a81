// Several runs on the same charts, with the settings in which they differ.

import { link, rememberAmong } from "../address.js";
import { Problem, runRoutes, url } from "../api.js";
import { board } from "../charts/board.js";
import { swatch } from "../charts/colors.js";
import { readTimeline, repeatsOf } from "../charts/series.js";
import { fill, h } from "../dom.js";
import { NOTHING, count, counted, distinct, flatten, listed } from "../format.js";
import { every, follow } from "../live.js";
import { stateBadge, value } from "../parts/cells.js";
import { table } from "../parts/table.js";

export async function overlayPage(view) {
  const names = [...new Set(view.query.getAll("run"))].sort(
    new Intl.Collator("en", { numeric: true }).compare,
  );
  if (!names.length) throw new Problem("select the runs to overlay in the project's list");
  const [details, hidden, charts] = [new Map(), new Set(view.query.getAll("hide")), board(view)];
  const title = h("div.title");
  const list = table({ noun: "run", columns, text: (run) => [run.name, ...run.config.values()].join(" ") });
  list.element.classList.add("compact", "overlaid");
  let runs = [];

  function differing() {
    const keys = new Set(runs.flatMap((run) => [...run.config.keys()]));
    return [...keys].filter((key) => new Set(runs.map((run) => run.config.get(key))).size > 1);
  }

  function columns() {
    const setting = (key) => {
      const text = (run) => run.config.get(key);
      const numeric = runs.every((run) => !Number.isNaN(Number(text(run) ?? 0)));
      const cell = (run) => (numeric ? (text(run) ?? NOTHING) : h("span.text", text(run) ?? NOTHING));
      return { key: `config:${key}`, title: key, value: text, cell, numeric };
    };
    const toggle = ({ name, color }) => {
      const onchange = (event) => {
        hidden[event.target.checked ? "delete" : "add"](name);
        rememberAmong("hide", name, hidden.has(name));
        show();
      };
      return h(
        "label.check",
        h("input", { type: "checkbox", "aria-label": `Draw ${name}`, checked: !hidden.has(name), onchange }),
        swatch(color),
      );
    };
    const losses = distinct(runs.map((run) => run.loss));
    return [
      { heading: "Line", cell: toggle },
      {
        key: "name",
        title: "Run",
        cell: ({ name }) => h("a.name", { href: link([view.project, name]) }, name),
      },
      { key: "state", title: "State", cell: (run) => stateBadge(run.state) },
      { key: "step", title: "Last step", numeric: true, cell: (run) => count(run.step) },
      { key: "loss", title: "Loss", numeric: true, cell: (run) => value(run.loss, losses) },
      ...differing().map(setting),
    ];
  }

  function show() {
    const drawn = runs.filter((run) => !hidden.has(run.name));
    const chart = (title, source, has) => ({
      title,
      ...source,
      keyed: true,
      lines: drawn.filter(has).map(({ name, color, route, timeline }) => {
        return { name, run: name, color, route, repeats: repeatsOf(timeline, source.metric), ...source };
      }),
      without: drawn.filter((run) => !has(run)).map((run) => run.name),
    });
    const hasSteps = (run) => run.timeline.has_steps;
    const metrics = [...new Set(runs.flatMap((run) => run.timeline.metrics))].sort();
    const missing = names.filter((name) => !runs.some((run) => run.name === name));
    fill(
      title,
      h("h1", `${counted(runs.length, "run")} of ${view.project}`),
      runs.length > 1 && h("span.muted", `differing in ${counted(differing().length, "setting")}`),
      missing.length > 0 &&
        h("p.bad", { role: "status" }, `Not shown, because the project has no such run: ${listed(missing)}.`),
    );
    list.show(runs);
    return charts.show({
      steps: drawn.flatMap((run) => run.timeline.history ?? []),
      charts: [
        ...(runs.some(hasSteps)
          ? [
              chart("Loss", { field: "loss" }, hasSteps),
              chart("Gradient norm", { field: "grad_norm", log: true }, hasSteps),
            ]
          : []),
        ...metrics.map((metric) => chart(metric, { metric }, (run) => run.timeline.metrics.includes(metric))),
      ],
    });
  }

  async function detail(summary) {
    const known = details.get(summary.name);
    if (known?.heartbeat_at === summary.heartbeat_at && known.step === summary.step)
      return { ...known, ...summary };
    const routes = runRoutes(view.project, summary.name);
    const [run, timeline] = await Promise.all([view.get(routes.v1), readTimeline(view, routes)]);
    const found = {
      ...summary,
      timeline,
      route: routes.v1,
      color: names.indexOf(run.name),
      config: new Map(flatten(run.config)),
    };
    details.set(run.name, found);
    return found;
  }

  async function load() {
    const summaries = await view.get(url`ui/projects/${view.project}/runs`, { name: names });
    if (!summaries.length) throw new Problem(`${view.project} has none of these runs`, 404);
    const before = JSON.stringify(runs);
    runs = (await Promise.all(summaries.map(detail))).sort((a, b) => a.color - b.color);
    if (JSON.stringify(runs) !== before) await show();
  }

  await load();
  fill(view.main, title, list.element, charts.element);
  follow(view, load, every(5), { loaded: true });
}
