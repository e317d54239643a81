// What the pointer and the keys do on a chart.

import { h } from "../dom.js";

// How far a pointer may slip in a click, and how far from it a spike is found. A finger is less exact.
const slack = (event) => (event.pointerType === "touch" ? 14 : 5);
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
    const y = event.clientY - box.top;
    const onMarks = Math.abs(y - plot.area.bottom) < 12;
    return { x, y, checkpoint: onMarks && readout.checkpointAt(plot.stepAt(x)) };
  }

  function read(event, { x, y, checkpoint }) {
    const spike = checkpoint
      ? null
      : readout.standout(plot.stepAt(x - slack(event)), plot.stepAt(x + slack(event)));
    readout.show(spike ?? plot.stepAt(x), y);
  }

  function drop() {
    [start, band.hidden] = [null, true];
  }

  on("pointerdown", (event, at) => {
    if (event.button) return;
    start = at.x;
    area.setPointerCapture(event.pointerId);
    read(event, at);
  });
  on("pointermove", (event, at) => {
    const { x, checkpoint } = at;
    read(event, at);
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
  on("pointerup", (event, { x, checkpoint }) => {
    if (start != null && Math.abs(x - start) >= slack(event)) {
      axis.point(null);
      axis.zoom(plot.stepAt(Math.min(start, x)), plot.stepAt(Math.max(start, x)));
    } else if (start != null && checkpoint) open(checkpoint[0]);
    drop();
  });
  // The finger has gone on to scroll the page.
  on("pointercancel", () => {
    drop();
    axis.point(null);
  });
  on("pointerleave", (event) => event.pointerType === "touch" || axis.point(null));
  on("blur", () => axis.point(null));
  on("dblclick", () => axis.zoom());

  function move(sign) {
    const [from, to] = plot.scene.range;
    const stride = Math.max(Math.round((to - from) / KEY_STOPS), 1);
    if (axis.cursor == null) return readout.show(sign > 0 ? from : to);
    const next = Math.min(Math.max(axis.cursor + sign * stride, from), to);
    const passed = sign > 0 ? [axis.cursor + 1, next] : [next, axis.cursor - 1];
    readout.show(readout.standout(...passed) ?? next);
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
