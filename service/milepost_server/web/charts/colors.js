// Colours come from the style sheet, so that charts follow light and dark.

import { h } from "../dom.js";

const LINE_COLORS = 10;
const DASHES = [[], [6, 3], [2, 3], [9, 3, 2, 3]];

export const color = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const lineColor = (index) => color(`line-${index % LINE_COLORS}`);

// When the colours run out, they come round again with dashes.
export const lineDash = (index) => DASHES[Math.floor(index / LINE_COLORS) % DASHES.length];

export function swatch(index, faint = false) {
  const borderTopStyle = ["solid", "dashed", "dotted", "double"][DASHES.indexOf(lineDash(index))];
  return h("span.swatch", {
    style: {
      borderTopColor: `var(--line-${index % LINE_COLORS})`,
      borderTopStyle,
      opacity: faint ? 0.35 : 1,
    },
  });
}
