// A stack of charts on one step axis, with the controls for it.

import { remember } from "../address.js";
import { fill, h } from "../dom.js";
import { count, counted } from "../format.js";
import { empty } from "../parts/cells.js";
import { Axis } from "./axis.js";
import { panel } from "./panel.js";
import { POINTS, reader } from "./series.js";

const HINTS = {
  mouse:
    "Drag to zoom, and double-click to zoom out. On a focused chart: ← → read values, + − zoom, Shift ← → pan, 0 shows all, Enter opens a checkpoint.",
  touch: "Tap a chart to read its values, and drag sideways to zoom.",
};
const THINNED = ` A line of more than ${count(POINTS)} points shows the highs and lows of each stretch until you zoom in.`;
const FILTER_FROM = 6;

export function board(view, { tools = [], key, open } = {}) {
  const axis = new Axis(view.query);
  const panels = new Map();
  const stack = h("div.stack");
  const end = (label) => h("input.step", { type: "number", min: 0, "aria-label": label, onchange: typed });
  const ends = [end("First step"), end("Last step")];
  const all = h("button", { onclick: () => axis.zoom() }, "Show all");
  const filter = h("input", {
    type: "search",
    placeholder: "Filter metrics",
    "aria-label": "Filter metrics",
    value: view.query.get("metrics"),
    oninput: () => {
      remember({ metrics: filter.value });
      narrow();
    },
  });
  const [matches, none] = [h("span.muted"), h("div")];
  const button = (label, sign, onclick) => h("button", { "aria-label": label, onclick }, sign);
  const pans = [
    button("Earlier steps", "←", () => axis.pan(-0.5)),
    button("Later steps", "→", () => axis.pan(0.5)),
  ];
  const controls = h(
    "div.tools",
    h("span.range", "Steps", ends[0], "to", ends[1]),
    h(
      "span.range",
      button("Zoom in", "+", () => axis.scale(0.5)),
      button("Zoom out", "−", () => axis.scale(2)),
      pans,
      all,
    ),
    tools,
    filter,
    matches,
    key,
  );
  let marks = null;

  function typed() {
    axis.zoom(...ends.map((input) => (input.value === "" ? null : Number(input.value))));
  }

  function narrow() {
    const word = filter.value.trim().toLowerCase();
    for (const { element, title } of panels.values()) element.hidden = !title.toLowerCase().includes(word);
    const shown = [...panels.values()].filter(({ element }) => !element.hidden).length;
    matches.textContent = word && `${count(shown)} of ${counted(panels.size, "chart")}`;
    fill(none, !shown && empty(panels.size ? "No chart matches." : "No steps have been logged."));
  }

  function load() {
    for (const [index, input] of ends.entries()) input.placeholder = axis.extent[index];
    for (const each of [all, ...pans]) each.disabled = !axis.zoomed;
    const read = reader(view, axis.range);
    return Promise.all([...panels.values()].map((each) => each.load(read)));
  }

  function showEnds() {
    for (const [index, input] of ends.entries()) input.value = [axis.from, axis.to][index] ?? "";
  }

  // Resolves once the charts in view are drawn.
  function show({ steps, charts, marks: fresh = null }) {
    marks = fresh;
    if (steps.length) axis.extent = [Math.min(...steps), Math.max(...steps)];
    const wanted = new Map(
      charts.map((chart) => [chart.metric ? `metric:${chart.metric}` : chart.title, chart]),
    );
    for (const [id, each] of panels) {
      if (wanted.has(id)) continue;
      each.stop();
      each.element.remove();
      panels.delete(id);
    }
    // Charts that are already there stay put, so that a new one disturbs neither the focus nor the scroll.
    let next = stack.firstChild;
    for (const [id, chart] of wanted) {
      if (!panels.has(id)) {
        panels.set(id, panel(view, axis, { id, ...chart }, { marks: () => marks, open }));
        stack.insertBefore(panels.get(id).element, next);
      }
      panels.get(id).describe(chart);
      next = panels.get(id).element.nextSibling;
    }
    filter.hidden = charts.length < FILTER_FROM && !filter.value && filter !== document.activeElement;
    narrow();
    return load();
  }

  function mark(fresh = marks) {
    marks = fresh;
    for (const each of panels.values()) each.draw();
  }

  axis.addEventListener("zoom", () => {
    showEnds();
    load();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => mark(), {
    signal: view.signal,
  });
  showEnds();
  const hints = Object.entries(HINTS).map(([device, text]) => h(`p.muted.hint.${device}`, text, THINNED));
  return { element: h("div", h("section.card.board", controls, stack, none), hints), show, mark };
}
