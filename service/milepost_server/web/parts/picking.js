// Ticking rows of a table, and the button that acts on them.

import { h } from "../dom.js";

// `label` and `allows` take the number ticked, and `act` their keys. `changed` redraws the table.
export function picking({ key, label, allows, act, changed }) {
  const picked = new Set();
  const button = h("button.primary.last", { onclick: () => act([...picked]) });

  function set(rows, on) {
    for (const row of rows) picked[on ? "add" : "delete"](key(row));
    button.textContent = label(picked.size);
    button.disabled = !allows(picked.size);
  }

  // `rows` is a function, since the box may outlive the rows that it was drawn for.
  function box(name, rows) {
    const onchange = (event) => {
      set(rows(), event.target.checked);
      changed();
    };
    const checked = rows().length > 0 && rows().every((row) => picked.has(key(row)));
    return h("input", { type: "checkbox", "aria-label": name, checked, onchange });
  }

  set([]);
  return {
    button,
    column: (all) => ({
      heading: all ? box("Select all", all) : h("span.hidden", "Select"),
      cell: (row) => box(`Select ${key(row)}`, () => [row]),
    }),
  };
}
