// The cursor's line on every chart, and the values under it on the chart that is in use.

import { fill, h } from "../dom.js";
import { count, exact, number } from "../format.js";
import { swatch } from "./colors.js";
import { nearest } from "./series.js";

const REACH_PIXELS = 6;
const MOST_LINES = 12;
// A point is a spike to the eye if it lies this far outside the middle half of its neighbours.
const STANDS_OUT_PIXELS = 8;

export function readout(area, plot, axis) {
  const [rule, box] = [h("div.rule", { hidden: true }), h("div.readout", { role: "status", hidden: true })];
  area.append(rule, box);
  // The pointer's height, which chooses among more lines than the box can list.
  let level = 0;

  axis.addEventListener("point", place);

  function place() {
    const [from, to] = plot.scene?.range ?? [];
    box.hidden = true;
    rule.hidden = axis.cursor == null || !(from <= axis.cursor && axis.cursor <= to);
    if (rule.hidden) return;
    const { top, bottom } = plot.area;
    Object.assign(rule.style, {
      left: `${plot.x(axis.cursor)}px`,
      top: `${top}px`,
      height: `${bottom - top}px`,
    });
  }

  // After the chart has been drawn anew.
  function refresh() {
    const inUse = !box.hidden;
    place();
    if (inUse && !rule.hidden) show(axis.cursor);
  }

  function within(items, step, stepOf = (item) => item.step) {
    const item = nearest(items ?? [], step, stepOf);
    return item && Math.abs(plot.x(stepOf(item)) - plot.x(step)) <= REACH_PIXELS ? item : undefined;
  }

  const checkpointAt = (step) => within(plot.scene.marks?.checkpoints, step, ([, at]) => at);

  // A pixel may cover hundreds of steps, so the cursor is drawn to any among these that stands out.
  function standout(from, to) {
    const { lines, marks, spikes } = plot.scene;
    const among = (items) => items.filter(({ step }) => from <= step && step <= to);
    let [best, most] = [undefined, STANDS_OUT_PIXELS];
    for (const { points } of lines) {
      const first = points.findIndex(({ step }) => step >= from);
      const near = among(points).map(({ step, value }, index) => {
        const [before, after] = [points[first + index - 1]?.value, points[first + index + 1]?.value];
        const onSlope = (before < value && value < after) || (before > value && value > after);
        return { step, onSlope, y: plot.y(value) };
      });
      const heights = near
        .map(({ y }) => y)
        .filter(Number.isFinite)
        .sort((a, b) => a - b);
      if (heights.length === 0 || near.length < 3) continue;
      const quarter = Math.round((heights.length - 1) / 4);
      const [low, high] = [heights[quarter], heights.at(-1 - quarter)];
      for (const { step, y } of near.filter(({ onSlope }) => !onSlope)) {
        const beyond = Number.isFinite(y) ? Math.max(low - y, y - high) : Infinity;
        if (beyond > most) [best, most] = [step, beyond];
      }
    }
    // A marked spike may be lost in the noise, on a scale that a larger one has stretched.
    const isDense = to - from > 2 * REACH_PIXELS;
    return best ?? (spikes && isDense ? among(marks?.spikes ?? [])[0]?.step : undefined);
  }

  function show(step, y = level) {
    level = y;
    axis.point(step);
    const { lines, marks, spikes } = plot.scene;
    const covers = ({ points }) =>
      points.length && (within(points, step) || (points[0].step < step && step < points.at(-1).step));
    const found = lines.filter(covers).map((line) => ({ line, ...nearest(line.points, step) }));
    const shown = found.reduce(
      (best, each) => (Math.abs(each.step - step) < Math.abs(best - step) ? each.step : best),
      found[0]?.step ?? step,
    );
    const row = ({ line, value, step: at }) =>
      h(
        "div",
        swatch(line.color, line.faint),
        h("span.label", line.name, at !== shown && h("span.muted", ` at ${count(at)}`)),
        h("strong", exact(value)),
      );
    const distance = ({ value }) => (Number.isFinite(value) ? Math.abs(plot.y(value) - level) : 0);
    const listed = new Set(found.toSorted((a, b) => distance(a) - distance(b)).slice(0, MOST_LINES));
    const [checkpoint, spike] = [checkpointAt(step), spikes && within(marks?.spikes, step)];
    const resume = within(marks?.resumes, step);
    fill(
      box,
      h("div.muted", `Step ${count(shown)}`),
      found.filter((each) => listed.has(each)).map(row),
      found.length > MOST_LINES &&
        h("div.muted", `and ${found.length - MOST_LINES} more, further from the pointer`),
      checkpoint &&
        h(
          "div",
          h("span.mark.checkpoint"),
          `Checkpoint ${checkpoint[0]} at step ${count(checkpoint[1])}${checkpoint[2] ? ", superseded" : ""}`,
        ),
      resume &&
        h(
          "div",
          h("span.mark.resume"),
          `Attempt ${resume.attempt} resumed from checkpoint ${resume.version}`,
        ),
      spike &&
        h(
          "div",
          h("span.mark.spike"),
          `Spike at step ${count(spike.step)}: ${exact(spike.grad_norm)} against a median of ${number(spike.median)}`,
        ),
      step >= marks?.divergence?.step && h("div.bad", `Diverged at step ${count(marks.divergence.step)}`),
    );
    box.hidden = false;
    const x = plot.x(step);
    const left = x > area.clientWidth / 2 ? x - 12 - box.offsetWidth : x + 12;
    box.style.left = `${Math.max(Math.min(left, area.clientWidth - box.offsetWidth), 0)}px`;
  }

  return { show, standout, refresh, checkpointAt };
}
