// Form controls.

import { h } from "../dom.js";

// `options` are pairs of a value and its text.
export function select(label, options, chosen, onchange) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { "aria-label": label, onchange }, options.map(option));
}

export const alike = (values) => values.map((value) => [value, value]);

export const textBox = (attributes) =>
  h("input", { autocomplete: "off", spellcheck: "false", ...attributes });
