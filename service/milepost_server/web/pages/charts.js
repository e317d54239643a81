// A run's charts.

import { link, remember } from "../address.js";
import { board } from "../charts/board.js";
import { legend } from "../charts/marks.js";
import { readTimeline, repeatsOf } from "../charts/series.js";
import { fill, h } from "../dom.js";
import { every, follow } from "../live.js";
import { stepSnippets } from "../parts/snippet.js";

// A job that is often preempted leaves many attempts, and each costs a request for every chart.
// Only this many are drawn unless all are asked for.
const SUPERSEDED_SHOWN = 8;

export async function chartsTab(view) {
  const superseded = h("input", {
    type: "checkbox",
    checked: view.query.has("superseded"),
    onchange: toggle,
  });
  const options = [
    h("option", { value: "yes" }, `the last ${SUPERSEDED_SHOWN}`),
    h("option", { value: "all", selected: view.query.get("superseded") === "all" }),
  ];
  const which = h("select", { "aria-label": "Which superseded attempts", onchange: toggle }, options);
  const choice = h("span.range", h("label.check", superseded, "Show superseded attempts"), which);
  const open = (version) => location.assign(link([view.project, view.run, "checkpoints", version]));
  const charts = board(view, { tools: [choice], key: legend(), open });
  let timeline;

  function toggle() {
    remember({ superseded: superseded.checked ? which.value : null });
    show();
  }

  function marks() {
    const { divergence, spikes = [] } = view.analysis() ?? {};
    const checkpoints = timeline.checkpoints.filter(([, , gone]) => superseded.checked || !gone);
    return { checkpoints, resumes: timeline.resumes, divergence, spikes };
  }

  function show() {
    const faint = superseded.checked
      ? timeline.superseded.slice(which.value === "all" ? 0 : -SUPERSEDED_SHOWN)
      : [];
    const steps = [...(timeline.history ?? []), ...faint.flatMap(({ first, last }) => [first, last])];
    if (!steps.length && !timeline.superseded.length) return fill(view.content, nothingLogged(view));
    if (!charts.element.isConnected) view.content.replaceChildren(charts.element);
    choice.hidden = !timeline.superseded.length;
    which.hidden = !superseded.checked || timeline.superseded.length <= SUPERSEDED_SHOWN;
    options[1].textContent = `all ${timeline.superseded.length}`;

    const history = { route: view.routes.v1 };
    const lines = (name, source, color = 0) => [
      { ...history, ...source, name, color, repeats: repeatsOf(timeline, source.metric) },
      ...faint.map((span) => ({
        ...history,
        ...source,
        ...span,
        name: `${name}, attempt ${span.attempt}`,
        color,
        faint: true,
      })),
    ];
    const norms = [
      ...lines("raw", { field: "grad_norm" }, 1),
      { ...history, field: "grad_norm_clipped", name: "clipped", color: 2 },
    ];
    // A checkpoint saved a step after the last record belongs on the axis too.
    const saved = marks().checkpoints.map(([, step]) => step);
    return charts.show({
      steps: [...steps, ...saved.slice(0, 1), ...saved.slice(-1)],
      marks: marks(),
      charts: [
        ...(timeline.has_steps ? [{ title: "Loss", lines: lines("loss", { field: "loss" }) }] : []),
        ...(timeline.has_steps
          ? [{ title: "Gradient norm", lines: norms, log: true, spikes: true, keyed: true }]
          : []),
        ...timeline.metrics.map((metric) => ({ title: metric, metric, lines: lines(metric, { metric }, 4) })),
      ],
    });
  }

  async function load() {
    timeline = await readTimeline(view, view.routes);
    await show();
  }

  await load();
  // A visitor's first steps do not change the run's stamp, so an empty page keeps looking.
  const tick = every(2);
  follow(view, load, () => (charts.element.isConnected ? view.stamp() : tick()), { loaded: true });
  follow(view, () => charts.mark(marks()), view.analysis);
}

function nothingLogged(view) {
  const { project, run } = view;
  return h(
    "section.card.padded.welcome",
    h("h2", "No steps have been logged"),
    h(
      "p.muted",
      "Charts appear as soon as the job logs some. ",
      h("a", { href: link([project, run, "checkpoints"]) }, "Its checkpoints"),
      " do not need them.",
    ),
    stepSnippets(view),
  );
}
