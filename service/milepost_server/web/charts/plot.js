// Draws lines with Chart.js.

import { Problem } from "../api.js";
import { count, number } from "../format.js";
import { color, lineColor, lineDash } from "./colors.js";
import { drawMarks, shadeDivergence } from "./marks.js";

// Only long labels need more, so a step mostly lies at the same place in all charts.
const LABEL_WIDTH = 58;

let [library, failures] = [null, 0];

// It sets the global `Chart`. It is large, so pages without charts do not wait for it.
export function loadLibrary() {
  // A browser remembers that an import failed, so each try needs an address of its own.
  library ??= import(failures ? `../chart.js?try=${failures}` : "../chart.js").catch(() => {
    [library, failures] = [null, failures + 1];
    throw new Problem("the service cannot be reached");
  });
  return library;
}

export class Plot {
  #canvas;
  #chart = null;
  // On a log scale, the height at which values of 0 or less are drawn, if there are any.
  #floor = null;
  // What was last drawn: `lines`, `range`, `log`, `marks` and `spikes`.
  scene = null;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  get area() {
    return this.#chart.chartArea;
  }

  x = (step) => this.#chart.scales.x.getPixelForValue(step);

  y = (value) => this.#chart.scales.y.getPixelForValue(this.#height(value));

  stepAt(x) {
    const [from, to] = this.scene.range;
    return Math.min(Math.max(Math.round(this.#chart.scales.x.getValueForPixel(x)), from), to);
  }

  draw(scene) {
    this.scene = scene;
    this.#floor = scene.log ? floorOf(scene.lines) : null;
    const data = { datasets: scene.lines.map((line) => this.#dataset(line)) };
    const options = this.#options(data);
    if (!this.#chart) {
      const marks = {
        id: "marks",
        beforeInit: (chart) => {
          this.#chart = chart;
        },
        beforeDatasetsDraw: ({ ctx }) => shadeDivergence(ctx, this),
        afterDatasetsDraw: ({ ctx }) => drawMarks(ctx, this),
      };
      new Chart(this.#canvas, { type: "line", data, options, plugins: [marks] });
    } else {
      Object.assign(this.#chart, { data, options }).update();
    }
  }

  destroy() {
    this.#chart?.destroy();
    this.scene = null;
  }

  // The log scale is a linear one over logarithms, which stays sound over the hundreds of decades of a blow-up.
  #height(value) {
    if (!Number.isFinite(value)) return NaN;
    if (!this.scene.log) return value;
    return value > 0 ? Math.log10(value) : (this.#floor ?? NaN);
  }

  #dataset({ points, color: index, faint }) {
    const [from, to] = this.scene.range;
    const spacing =
      ((points.at(-1)?.step - points[0]?.step) / (points.length - 1) / (to - from)) *
      this.#canvas.parentNode.clientWidth;
    const paint = lineColor(index) + (faint ? "4d" : "");
    const data = points.map(({ step, value }) => ({ x: step, y: this.#height(value) }));
    const alone = (at) => !Number.isFinite(data[at - 1]?.y) && !Number.isFinite(data[at + 1]?.y);
    const dotted = data.map((_, at) => (data.length === 1 ? 3.5 : spacing > 5 || alone(at) ? 2.2 : 0));
    return {
      data,
      borderColor: paint,
      backgroundColor: paint,
      borderDash: lineDash(index),
      borderWidth: spacing > 2 ? 1.6 : 1.1,
      borderJoinStyle: "round",
      pointBorderWidth: 0,
      // A point at the first or last step is drawn whole.
      clip: 4,
      pointRadius: new Set(dotted).size > 1 ? dotted : dotted[0],
      order: faint ? 1 : 0,
    };
  }

  #options(data) {
    const { range, log } = this.scene;
    const font = { family: color("font"), size: 11 };
    const scale = (ticks) => ({
      type: "linear",
      border: { display: false },
      grid: { color: color("grid"), drawTicks: false },
      ticks: { color: color("muted"), font, padding: 8, maxRotation: 0, includeBounds: false, ...ticks },
    });
    const x = scale({ callback: count, precision: 0, maxTicksLimit: 12, autoSkipPadding: 24 });
    const floor = this.#floor;
    const callback = (height, _, ticks) => (height === floor ? "≤ 0" : label(height, ticks, log));
    const y = scale({ callback, maxTicksLimit: 7, autoSkip: floor == null });
    return {
      animation: false,
      parsing: false,
      maintainAspectRatio: false,
      events: [],
      layout: { autoPadding: false, padding: { top: 8, right: 34 } },
      plugins: { legend: false, tooltip: false },
      scales: {
        x: {
          ...x,
          min: range[0],
          max: range[1],
          afterFit: (axis) => Object.assign(axis, { paddingLeft: 0, paddingRight: 0 }),
        },
        y: {
          ...y,
          ...bounds(data),
          afterFit: (axis) => (axis.width = Math.max(axis.width, LABEL_WIDTH)),
          afterBuildTicks: log ? (axis) => logTicks(axis, floor) : undefined,
        },
      },
    };
  }
}

// With room for the marks above and below.
function bounds({ datasets }) {
  const heights = datasets.flatMap(({ data }) => data.map(({ y }) => y)).filter(Number.isFinite);
  if (!heights.length) return { min: 0, max: 1 };
  const [low, high] = span(heights);
  const margin = high / 10 - low / 10;
  if (margin) return { min: low - margin, max: high + margin / 2 };
  const around = Math.abs(high) / 10 || 1;
  return { min: low - around, max: high + around };
}

// Set apart from the lowest value that the scale can show.
function floorOf(lines) {
  const values = lines.flatMap(({ points }) => points.map(({ value }) => value)).filter(Number.isFinite);
  if (values.every((value) => value > 0)) return null;
  const [low, high] = span(values.filter((value) => value > 0).map(Math.log10));
  return low - ((high - low) / 4 || 1);
}

const span = (numbers) => [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b)));

// With as few digits as put each label within a fiftieth of a grid line's spacing of its true place.
function label(height, ticks, log) {
  const value = (each) => (log ? 10 ** each : each);
  const spacing = (ticks.at(-1).value - ticks[0].value) / (ticks.length - 1) || 0;
  const tolerance = Math.abs(value(height) - value(height - spacing / 50));
  let digits = 3;
  while (digits < 17 && Math.abs(number(value(height), digits) - value(height)) > tolerance) digits++;
  return number(value(height), digits);
}

function logTicks(axis, floor) {
  roundTicks(axis);
  if (floor == null) return;
  const clear = floor + (axis.max - axis.min) / 8;
  axis.ticks = [{ value: floor }, ...axis.ticks.filter(({ value }) => value > clear)];
}

// Round numbers, as many to a decade as fit. Within a narrow range, the evenly spaced ticks stay.
function roundTicks(axis) {
  const [low, high] = [Math.floor(axis.min), Math.ceil(axis.max)];
  const stride = Math.ceil((axis.max - axis.min) / 6);
  const decades = Array.from({ length: high - low + 1 }, (_, index) => low + index).filter(
    (decade) => decade % stride === 0,
  );
  for (const factors of [[1], [1, 3], [1, 2, 5], [1, 1.5, 2, 3, 5, 7]]) {
    const heights = decades.flatMap((decade) => factors.map((factor) => decade + Math.log10(factor)));
    const ticks = heights
      .filter((value) => value >= axis.min && value <= axis.max)
      .map((value) => ({ value }));
    if (ticks.length >= 3) {
      axis.ticks = ticks;
      return;
    }
  }
}
