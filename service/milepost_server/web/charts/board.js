// A stack of charts on one step axis, with the controls for it.

import { fill, h } from "../dom.js";
import { empty } from "../parts/cells.js";
import { Axis } from "./axis.js";
import { panel } from "./panel.js";
import { reader } from "./series.js";

const HINT =
  "Drag to zoom, and double-click to zoom out. On a focused chart: ← → read values, + − zoom, Shift ← → pan, 0 shows all, Enter opens a checkpoint.";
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
    oninput: narrow,
  });
  const zoom = (label, sign, factor) =>
    h("button", { "aria-label": label, onclick: () => axis.scale(factor) }, sign);
  const controls = h(
    "div.tools",
    h("span.range", "Steps", ends[0], "to", ends[1]),
    h("span.range", zoom("Zoom in", "+", 0.5), zoom("Zoom out", "−", 2), all),
    tools,
    filter,
    key,
  );
  let marks = null;

  function typed() {
    axis.zoom(...ends.map((input) => (input.value === "" ? null : Number(input.value))));
  }

  function narrow() {
    const word = filter.value.trim().toLowerCase();
    for (const { element, title } of panels.values()) element.hidden = !title.toLowerCase().includes(word);
  }

  function load() {
    for (const [index, input] of ends.entries()) input.placeholder = axis.extent[index];
    all.disabled = !axis.zoomed;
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
    const elements = charts.map((chart) => {
      const id = chart.metric ? `metric ${chart.metric}` : chart.title;
      if (!panels.has(id)) panels.set(id, panel(view, axis, chart, { marks: () => marks, open }));
      panels.get(id).describe(chart);
      return panels.get(id).element;
    });
    if (!elements.length) fill(stack, empty("No steps have been logged."));
    else if (elements.some((element) => element.parentNode !== stack)) stack.replaceChildren(...elements);
    filter.hidden = charts.length < FILTER_FROM;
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
  return { element: h("div", h("section.card.board", controls, stack), h("p.muted.hint", HINT)), show, mark };
}
