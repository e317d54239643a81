// A run's config.

import { fill, h } from "../dom.js";
import { flatten } from "../format.js";
import { follow } from "../live.js";
import { table } from "../parts/table.js";

const COLUMNS = [
  { key: "key", title: "Setting", cell: (row) => h("code.text", row.key) },
  { key: "value", title: "Value", cell: (row) => h("code.text", row.value) },
];

export function configTab(view) {
  const none = ["No config. Pass ", h("code", "config="), " to ", h("code", "ExperimentRun"), "."];
  const list = table({
    noun: "setting",
    columns: () => COLUMNS,
    text: (row) => `${row.key} ${row.value}`,
    none,
  });
  fill(view.content, list.element);
  const show = () => list.show(flatten(view.state().config).map(([key, value]) => ({ key, value })));
  follow(view, show, view.state);
}
