// One chart with its heading. It loads only while it is near the screen, since a run may have hundreds.

import { rememberAmong } from "../address.js";
import { fill, h } from "../dom.js";
import { count, listed } from "../format.js";
import { attempt } from "../live.js";
import { swatch } from "./colors.js";
import { steer } from "./input.js";
import { Plot, loadLibrary } from "./plot.js";
import { readout } from "./readout.js";

// Values that span more than this ratio start on a log scale.
const WIDE = 300;
const MOST_KEYED = 10;

export function panel(view, axis, { id, title, metric }, { marks, open }) {
  const canvas = h("canvas", { "aria-hidden": "true" });
  const [key, note, remarks] = [h("span.key"), h("p.note"), h("div.remarks")];
  const area = h(
    "div.plot",
    { tabindex: 0, role: "application", "aria-label": `Chart of ${title}` },
    canvas,
    note,
  );
  const log = h("input", { type: "checkbox", "aria-label": `Log scale for ${title}`, onchange: choose });
  const heading = h("figcaption", h("h3", title), key, h("label.check.muted", log, "Log scale"));
  const element = h(
    metric ? "figure.panel.short" : "figure.panel",
    { "aria-busy": "true" },
    heading,
    area,
    remarks,
  );
  const plot = new Plot(canvas);
  const values = readout(area, plot, axis);
  let chart, read, lines;
  // The visitor's own choice of scale, once they have made one.
  let chosen = ["log", "linear"].find((scale) => view.query.getAll(scale).includes(id));
  let [visible, stale, stopped] = [false, false, false];

  function choose() {
    chosen = log.checked ? "log" : "linear";
    for (const scale of ["log", "linear"]) rememberAmong(scale, id, scale === chosen);
    draw();
  }

  function draw() {
    if (!lines || stopped) return;
    const [low, high] = extremes(lines);
    log.checked = chosen ? chosen === "log" : high > 0 && (chart.log ?? (low > 0 && high / low > WIDE));
    plot.draw({
      lines,
      range: axis.range,
      log: log.checked && high > 0,
      marks: marks(),
      spikes: chart.spikes,
    });
    values.refresh();
    const drawn = lines.filter((line) => line.points.length);
    const named = drawn.filter((line) => !line.faint);
    fill(
      key,
      chart.keyed &&
        (named.length > MOST_KEYED
          ? `${named.length} lines, named in the table above`
          : named.map((line) => h("span", swatch(line.color), line.name))),
    );
    const hasFinite = low <= high;
    note.textContent = hasFinite ? "" : `No ${drawn.length ? "finite " : ""}values in these steps`;
    const unscaled =
      high > 0
        ? "A log scale has no place for values of 0 or less. They are drawn along the bottom."
        : "No value here is above 0, so the scale is linear.";
    fill(
      remarks,
      log.checked && low <= 0 && h("p", unscaled),
      chart.without?.length > 0 && h("p", `Not logged by ${listed(chart.without)}.`),
      named.flatMap((line) => (line.repeats ?? []).filter(inView).map((span) => repeated(span, line.run))),
    );
  }

  const inView = ({ first, last }) => first <= axis.range[1] && last >= axis.range[0];

  async function fetchLines() {
    const mine = read;
    const withPoints = async (line) => ({ ...line, points: await mine(line) });
    const [, ...fetched] = await Promise.all([loadLibrary(), ...chart.lines.map(withPoints)]);
    // The visitor may have zoomed again meanwhile.
    if (mine !== read && lines) return;
    lines = fetched;
    draw();
    if (mine === read) element.setAttribute("aria-busy", "false");
  }

  async function load(fresh = read) {
    [read, stale] = [fresh, !visible];
    element.setAttribute("aria-busy", "true");
    if (visible) await attempt(view, fetchLines);
  }

  const watcher = new IntersectionObserver(
    (changes) => {
      visible = changes.at(-1).isIntersecting;
      if (visible && stale) load();
    },
    { rootMargin: "300px" },
  );
  watcher.observe(element);

  function stop() {
    stopped = true;
    watcher.disconnect();
    plot.destroy();
  }

  view.signal.addEventListener("abort", stop);
  steer(area, plot, axis, values, open);
  return { element, title, load, draw, stop, describe: (fresh) => (chart = fresh) };
}

function repeated({ first, last, spliced }, run) {
  const steps = first === last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`;
  return h(
    "p",
    h("span.mark.repeat"),
    `${run ? `Run ${run}` : "This run"} logged ${steps} again without resuming, which replaced the earlier values.`,
    spliced && ` After step ${count(last)}, the curve is the earlier one.`,
  );
}

function extremes(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const { value } of lines.flatMap((line) => line.points)) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}
