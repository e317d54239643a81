// Ticking rows of a table, and the button that acts on them. The address holds the ticks.

import { here, remember } from "../address.js";
import { h } from "../dom.js";

// `label` and `allows` take the number ticked, and `act` their keys as text. `changed` redraws the table.
export function picking({ key, label, allows, act, changed }) {
  const picked = new Set(here().query.getAll("pick"));
  const go = h("button.primary", { onclick: () => act([...picked]) });
  // A ticked row may be on another page, or gone.
  const clear = h("button.quiet", { onclick: () => set([...picked], false) }, "Untick all");

  function set(keys, on) {
    for (const each of keys) picked[on ? "add" : "delete"](each);
    remember({ pick: [...picked] });
    showButtons();
    changed();
  }

  function showButtons() {
    go.textContent = label(picked.size);
    go.disabled = !allows(picked.size);
    clear.hidden = !picked.size;
  }

  // `rows` is a function, since the box may outlive the rows that it was drawn for.
  function box(name, rows) {
    const keys = () => rows().map((row) => String(key(row)));
    const checked = keys().length > 0 && keys().every((each) => picked.has(each));
    const onchange = (event) => set(keys(), event.target.checked);
    return h("input", { type: "checkbox", "aria-label": name, checked, onchange });
  }

  showButtons();
  return {
    button: h("span.buttons", clear, go),
    column: (all) => ({
      heading: all ? box("Select all", all) : h("span.hidden", "Select"),
      cell: (row) => box(`Select ${key(row)}`, () => [row]),
    }),
  };
}
