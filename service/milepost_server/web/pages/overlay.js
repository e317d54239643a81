// Several runs on the same charts, with the settings in which they differ.

import { Problem, runRoutes, url } from "../api.js";
import { board } from "../charts/board.js";
import { swatch } from "../charts/colors.js";
import { fill, h } from "../dom.js";
import { counted, flatten } from "../format.js";
import { every, follow } from "../live.js";
import { table } from "../parts/table.js";
import { runColumns } from "./runs.js";

const SETTING_COLUMNS = 8;

export async function overlayPage(view) {
  const names = [...new Set(view.query.getAll("run"))].sort(
    new Intl.Collator("en", { numeric: true }).compare,
  );
  if (!names.length) throw new Problem("select the runs to overlay in the project's list");
  const [details, hidden, charts] = [new Map(), new Set(), board(view)];
  const list = table({ noun: "run", columns, text: (run) => [run.name, ...run.config.values()].join(" ") });
  list.element.classList.add("compact");
  let runs = [];

  function columns() {
    const keys = new Set(runs.flatMap((run) => [...run.config.keys()]));
    const differing = [...keys].filter((key) => new Set(runs.map((run) => run.config.get(key))).size > 1);
    const setting = (key) => {
      const value = (run) => run.config.get(key);
      return {
        key: `config:${key}`,
        title: key,
        value,
        numeric: runs.every((run) => !Number.isNaN(Number(value(run) ?? 0))),
      };
    };
    const toggle = ({ name, color }) => {
      const onchange = (event) => {
        hidden[event.target.checked ? "delete" : "add"](name);
        show();
      };
      return h(
        "label.check",
        h("input", { type: "checkbox", "aria-label": `Draw ${name}`, checked: !hidden.has(name), onchange }),
        swatch(color),
      );
    };
    return [
      { heading: "Line", cell: toggle },
      ...runColumns(view.project),
      ...differing.slice(0, SETTING_COLUMNS).map(setting),
    ];
  }

  function show() {
    const drawn = runs.filter((run) => !hidden.has(run.name));
    const chart = (title, source, has) => ({
      title,
      ...source,
      keyed: true,
      lines: drawn.filter(has).map(({ name, color, route }) => ({ name, color, route, ...source })),
    });
    const hasSteps = (run) => run.timeline.has_steps;
    const metrics = [...new Set(runs.flatMap((run) => run.timeline.metrics))].sort();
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
    const [run, timeline] = await Promise.all([view.get(routes.v1), view.get(`${routes.ui}/timeline`)]);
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
    const summaries = (await view.get(url`ui/projects/${view.project}/runs`)).filter((run) =>
      names.includes(run.name),
    );
    if (!summaries.length) throw new Problem(`${view.project} has none of these runs`, 404);
    const before = JSON.stringify(runs);
    runs = (await Promise.all(summaries.map(detail))).sort((a, b) => a.color - b.color);
    if (JSON.stringify(runs) !== before) await show();
  }

  await load();
  fill(
    view.main,
    h("div.title", h("h1", `${counted(runs.length, "run")} of ${view.project}`)),
    list.element,
    charts.element,
  );
  follow(view, load, every(5), { loaded: true });
}
