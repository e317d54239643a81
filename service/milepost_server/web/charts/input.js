// What the pointer and the keys do on a chart.

import { h } from "../dom.js";

const DRAG_PIXELS = 5;
const KEY_STOPS = 100;

export function steer(area, plot, axis, readout, open) {
  const band = h("div.band", { hidden: true });
  area.append(band);
  let start = null;

  const on = (name, handle) =>
    area.addEventListener(name, (event) => plot.scene && handle(event, place(event)));

  function place(event) {
    const box = area.getBoundingClientRect();
    const x = Math.min(Math.max(event.clientX - box.left, plot.area.left), plot.area.right);
    // Checkpoints are marked along the bottom edge.
    const onMarks = Math.abs(event.clientY - box.top - plot.area.bottom) < 12;
    return { x, checkpoint: onMarks && readout.checkpointAt(plot.stepAt(x)) };
  }

  function drop() {
    [start, band.hidden] = [null, true];
  }

  on("pointerdown", (event, { x }) => {
    if (event.button) return;
    start = x;
    area.setPointerCapture(event.pointerId);
    readout.show(plot.stepAt(x));
  });
  on("pointermove", (_, { x, checkpoint }) => {
    readout.show(plot.stepAt(x));
    area.style.cursor = checkpoint ? "pointer" : "";
    if (start == null) return;
    const { top, bottom } = plot.area;
    band.hidden = false;
    Object.assign(band.style, {
      left: `${Math.min(start, x)}px`,
      width: `${Math.abs(x - start)}px`,
      top: `${top}px`,
      height: `${bottom - top}px`,
    });
  });
  on("pointerup", (_, { x, checkpoint }) => {
    if (start != null && Math.abs(x - start) >= DRAG_PIXELS) {
      axis.point(null);
      axis.zoom(plot.stepAt(Math.min(start, x)), plot.stepAt(Math.max(start, x)));
    } else if (start != null && checkpoint) open(checkpoint[0]);
    drop();
  });
  on("pointercancel", drop);
  on("pointerleave", (event) => event.pointerType === "touch" || axis.point(null));
  on("blur", () => axis.point(null));
  on("dblclick", () => axis.zoom());

  function move(sign) {
    const [from, to] = plot.scene.range;
    const stride = Math.max(Math.round((to - from) / KEY_STOPS), 1);
    readout.show(
      axis.cursor == null
        ? sign > 0
          ? from
          : to
        : Math.min(Math.max(axis.cursor + sign * stride, from), to),
    );
  }

  function enter() {
    const checkpoint = axis.cursor != null && readout.checkpointAt(axis.cursor);
    if (checkpoint) open(checkpoint[0]);
  }

  on("keydown", (event) => {
    const sideways = (sign) => () => {
      if (!event.shiftKey) return move(sign);
      axis.point(null);
      axis.pan(sign / 4);
    };
    const act = {
      ArrowLeft: sideways(-1),
      ArrowRight: sideways(1),
      "+": () => axis.scale(0.5),
      "=": () => axis.scale(0.5),
      "-": () => axis.scale(2),
      0: () => axis.zoom(),
      Enter: enter,
      Escape: () => axis.point(null),
    }[event.key];
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act();
  });
}
