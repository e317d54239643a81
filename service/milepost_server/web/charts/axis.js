// The step axis that a page's charts share: what is in view, and where the cursor is.

import { remember } from "../address.js";

const NARROWEST = 4;

export class Axis extends EventTarget {
  // The first and last step there is.
  extent = [0, 1];
  cursor = null;

  constructor(query) {
    super();
    const step = (name) => (/^\d{1,15}$/.test(query.get(name)) ? Number(query.get(name)) : null);
    // An end that is null moves with the run.
    [this.from, this.to] = [step("from"), step("to")];
  }

  get range() {
    const from = this.from ?? this.extent[0];
    const to = this.to ?? this.extent[1];
    // A single step stands in the middle.
    return to > from ? [from, to] : [Math.max(from - 1, 0), from + 1];
  }

  get zoomed() {
    return this.from != null || this.to != null;
  }

  zoom(from = null, to = null) {
    const [first, last] = this.extent;
    this.from = from > first ? Math.round(Math.min(from, last)) : null;
    this.to = to != null && to < last ? Math.round(Math.max(to, (this.from ?? first) + NARROWEST)) : null;
    remember({ from: this.from, to: this.to });
    this.dispatchEvent(new Event("zoom"));
  }

  // About the cursor, if there is one.
  scale(factor) {
    const [from, to] = this.range;
    const centre = this.cursor ?? (from + to) / 2;
    this.zoom(centre - (centre - from) * factor, centre + (to - centre) * factor);
  }

  pan(share) {
    const [from, to] = this.range;
    const shift = Math.min(Math.max((to - from) * share, this.extent[0] - from), this.extent[1] - to);
    this.zoom(from + shift, to + shift);
  }

  point(step) {
    this.cursor = step;
    this.dispatchEvent(new Event("point"));
  }
}
