// Draws what happened along the step axis: checkpoints, resumes, steps logged again, spikes and divergence.

import { h } from "../dom.js";
import { color } from "./colors.js";

export function legend() {
  const item = (kind, label) => h("span", h(`span.mark.${kind}`), label);
  const items = {
    checkpoint: "checkpoint",
    resume: "resume",
    spike: "spike",
    diverged: "diverged",
    broken: "not finite",
  };
  return h(
    "span.key.last",
    Object.entries(items).map(([kind, label]) => item(kind, label)),
  );
}

export function shadeDivergence(context, plot) {
  const step = plot.scene.marks?.divergence?.step;
  if (step == null || step > plot.scene.range[1]) return;
  const { left, right, top, bottom } = plot.area;
  const start = Math.max(plot.x(step), left);
  context.fillStyle = `${color("bad")}14`;
  context.fillRect(start, top, right - start, bottom - top);
}

export function drawMarks(context, plot) {
  const { marks, lines, spikes } = plot.scene;
  const { left, right, top, bottom } = plot.area;
  const ink = Object.fromEntries(["accent", "muted", "bad", "warn"].map((name) => [name, color(name)]));
  const stroke = (paint, dash, trace) => {
    Object.assign(context, { strokeStyle: paint, lineWidth: 1.3 });
    context.setLineDash(dash);
    context.stroke(new Path2D(trace));
  };
  context.save();
  for (const [x] of spread(plot, marks?.resumes ?? [], 3))
    stroke(ink.muted, [4, 4], `M${x} ${top}V${bottom}`);
  for (const [x] of spread(plot, marks?.divergence ? [marks.divergence] : [], 0))
    stroke(ink.bad, [], `M${x} ${top}V${bottom}`);
  for (const { first, last, spliced } of lines.flatMap((line) => line.repeats ?? [])) {
    const [start, end] = [Math.max(plot.x(first), left), Math.min(plot.x(last), right)];
    if (start <= end) stroke(ink.warn, [1.5, 2.5], `M${start} ${top}H${end}`);
    // Where the new values meet the earlier ones.
    const seams = [first > plot.scene.range[0] && first, spliced && last].filter((step) => step !== false);
    for (const [x] of spread(plot, seams, 0, Number)) stroke(ink.warn, [1.5, 2.5], `M${x} ${top}V${bottom}`);
  }
  for (const gone of [true, false]) {
    const saved = (marks?.checkpoints ?? []).filter((checkpoint) => checkpoint[2] === gone);
    context.fillStyle = gone ? `${ink.muted}66` : ink.accent;
    for (const [x] of spread(plot, saved, 8, ([, step]) => step))
      context.fill(new Path2D(`M${x} ${bottom - 7}l4.5 7h-9z`));
  }
  // Spikes that are close in step may be far apart in height, so they thin out on a grid.
  const cells = new Set();
  for (const [x, spike] of spread(plot, (spikes && marks?.spikes) || [], 0)) {
    const y = Math.max(plot.y(Number(spike.grad_norm)) || top, top);
    const cell = `${x >> 3} ${y >> 3}`;
    if (!cells.has(cell)) stroke(ink.warn, [], `M${x - 4} ${y}a4 4 0 1 0 8 0a4 4 0 1 0 -8 0`);
    cells.add(cell);
  }
  for (const line of lines) {
    const broken = line.points.filter(({ value }) => !Number.isFinite(value));
    for (const [x] of spread(plot, broken, 9))
      stroke(ink.bad + (line.faint ? "55" : ""), [], `M${x - 3} ${top}l6 6m0 -6l-6 6`);
  }
  context.restore();
}

// Each item in view with its place, less those that would be drawn over the one before.
function* spread(plot, items, gap, stepOf = (item) => item.step) {
  const [from, to] = plot.scene.range;
  let last = -Infinity;
  for (const item of items) {
    const step = stepOf(item);
    if (step < from || step > to) continue;
    const x = plot.x(step);
    if (Math.abs(x - last) >= gap) {
      last = x;
      yield [x, item];
    }
  }
}
