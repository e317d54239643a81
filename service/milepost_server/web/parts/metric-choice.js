// Which metrics the table of checkpoints has columns for. The address holds the choice.

import { remember } from "../address.js";
import { fill, h } from "../dom.js";
import { count } from "../format.js";

const AT_FIRST = 8;

export function metricChoice(view, changed) {
  const [summary, boxes] = [h("summary"), h("div")];
  const element = h("details.metric-choice", { hidden: true }, summary, boxes);
  let chosen = view.query.has("metric") && view.query.getAll("metric");
  let [known, names] = [null, []];

  function choose(name, on) {
    chosen = on ? [...names, name] : names.filter((each) => each !== name);
    // An empty name stands for a choice of none.
    remember({ metric: chosen.length ? chosen : [""] });
    changed();
  }

  function shown(entries) {
    const found = new Set(entries.flatMap((entry) => Object.keys(entry.metrics)));
    const leading = [view.state().retention.metric, view.query.get("sort")?.replace(/^-?metric:/, "")];
    const every = [...new Set([...leading.filter((name) => found.has(name)), ...[...found].sort()])];
    names = chosen ? every.filter((name) => chosen.includes(name)) : every.slice(0, AT_FIRST);
    element.hidden = !every.length;
    fill(summary, `Metrics: ${count(names.length)} of ${count(every.length)} shown`);
    if (known !== every.join("\t")) boxes.replaceChildren(...every.map(box));
    known = every.join("\t");
    return names;
  }

  function box(name) {
    const onchange = (event) => choose(name, event.target.checked);
    return h("label.check", h("input", { type: "checkbox", checked: names.includes(name), onchange }), name);
  }

  return { element, shown };
}
