// One chart with its heading. It loads only while it is near the screen, since a run may have hundreds.

import { fill, h } from "../dom.js";
import { attempt } from "../live.js";
import { swatch } from "./colors.js";
import { steer } from "./input.js";
import { Plot, loadLibrary } from "./plot.js";
import { readout } from "./readout.js";

// Values that span more than this ratio start on a log scale.
const WIDE = 300;
const MOST_KEYED = 10;

export function panel(view, axis, { title, metric }, { marks, open }) {
  const canvas = h("canvas", { "aria-hidden": "true" });
  const [key, note] = [h("span.key"), h("p.note")];
  const area = h(
    "div.plot",
    { tabindex: 0, role: "application", "aria-label": `Chart of ${title}` },
    canvas,
    note,
  );
  const log = h("input", { type: "checkbox", "aria-label": `Log scale for ${title}`, onchange: choose });
  const heading = h("figcaption", h("h3", title), key, h("label.check.muted", log, "Log scale"));
  const element = h(metric ? "figure.panel.short" : "figure.panel", { "aria-busy": "true" }, heading, area);
  const plot = new Plot(canvas);
  const values = readout(area, plot, axis);
  let chart, read, lines;
  // The visitor's own choice of scale, once they have made one.
  let chosen;
  let [visible, stale] = [false, false];

  function choose() {
    chosen = log.checked;
    draw();
  }

  function draw() {
    if (!lines || view.signal.aborted) return;
    log.checked = chosen ?? chart.log ?? isWide(lines);
    plot.draw({ lines, range: axis.range, log: log.checked, marks: marks(), spikes: chart.spikes });
    values.refresh();
    const drawn = lines.filter((line) => line.points.length);
    const named = drawn.filter((line) => !line.faint);
    fill(
      key,
      chart.keyed &&
        named.length <= MOST_KEYED &&
        named.map((line) => h("span", swatch(line.color), line.name)),
    );
    note.textContent = drawn.length ? "" : "No values in these steps";
  }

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
  view.signal.addEventListener("abort", () => {
    watcher.disconnect();
    plot.destroy();
  });
  steer(area, plot, axis, values, open);
  return { element, title, load, draw, describe: (fresh) => (chart = fresh) };
}

function isWide(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const { value } of lines.flatMap((line) => line.points)) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low > 0 && high / low > WIDE;
}
