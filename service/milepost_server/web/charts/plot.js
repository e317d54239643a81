// Draws lines with Chart.js.

import { count, number } from "../format.js";
import { color, lineColor, lineDash } from "./colors.js";
import { drawMarks, shadeDivergence } from "./marks.js";

// The same for every chart, so that a step lies at the same place in all.
const LABEL_WIDTH = 58;

// It sets the global `Chart`. It is large, so pages without charts do not wait for it.
export const loadLibrary = () => import("../chart.js");

export class Plot {
  #canvas;
  #chart = null;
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
  }

  // The log scale is a linear one over logarithms, which stays sound over the hundreds of decades of a blow-up.
  #height(value) {
    const height = this.scene.log ? Math.log10(value) : value;
    return Number.isFinite(height) ? height : NaN;
  }

  #dataset({ points, color: index, faint }) {
    const [from, to] = this.scene.range;
    const spacing =
      ((points.at(-1)?.step - points[0]?.step) / (points.length - 1) / (to - from)) *
      this.#canvas.parentNode.clientWidth;
    const paint = lineColor(index) + (faint ? "4d" : "");
    const data = points.map(({ step, value }) => ({ x: step, y: this.#height(value) }));
    const alone = (at) => !Number.isFinite(data[at - 1]?.y) && !Number.isFinite(data[at + 1]?.y);
    const dotted = data.map((_, at) => (spacing > 5 || alone(at) ? 2.2 : 0));
    return {
      data,
      borderColor: paint,
      backgroundColor: paint,
      borderDash: lineDash(index),
      borderWidth: spacing > 2 ? 1.6 : 1.1,
      borderJoinStyle: "round",
      pointBorderWidth: 0,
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
    const y = scale({ callback: (height, _, ticks) => label(height, ticks, log), maxTicksLimit: 7 });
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
          afterFit: (axis) => (axis.width = LABEL_WIDTH),
          afterBuildTicks: log ? roundTicks : undefined,
        },
      },
    };
  }
}

// With room for the marks above and below.
function bounds({ datasets }) {
  const heights = datasets.flatMap(({ data }) => data.map(({ y }) => y)).filter(Number.isFinite);
  if (!heights.length) return { min: 0, max: 1 };
  const [low, high] = [Math.min, Math.max].map((pick) => heights.reduce((a, b) => pick(a, b)));
  const margin = high / 10 - low / 10 || Math.abs(high) / 10 || 1;
  return { min: low - margin, max: high + margin / 2 };
}

// With as few digits as tell the ticks apart.
function label(height, ticks, log) {
  const value = (each) => (log ? 10 ** each : each);
  const distinct = (digits) =>
    new Set(ticks.map((tick) => number(value(tick.value), digits))).size === ticks.length;
  return number(value(height), [3, 4, 5].find(distinct) ?? 6);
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
