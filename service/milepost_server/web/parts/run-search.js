// A table of the runs that match, which the service filters, sorts and pages. The address holds the filters.

import { here, remember } from "../address.js";
import { fill, h } from "../dom.js";
import { attempt } from "../live.js";
import { alike, select, textBox } from "./controls.js";
import { confirm } from "./dialog.js";
import { STATISTICS, choosing, titleOf } from "./run-columns.js";
import { table } from "./table.js";

const STATES = [["", "Any state"], ...alike(["running", "finished", "failed", "cancelled", "lost"])];
const HEALTH = [
  ["", "Diverged or not"],
  ["true", "Diverged"],
  ["false", "Not diverged"],
];

const isChip = (name) => name === "label" || name === "where" || name.startsWith("config.");
const filters = () =>
  [...here().query].filter(([name]) => isChip(name) || name === "state" || name === "diverged");

// `query` gives further parameters for the `route`. `arrived` is called with each page of rows.
export function runSearch(view, { route, query, arrived, tools, ...options }) {
  const chips = h("span.chips");
  const menu = (name, label, choices) =>
    select(label, choices, view.query.get(name), (event) => narrow({ [name]: event.target.value }));
  const list = table({
    ...options,
    ask: () => attempt(view, load),
    tools: [
      menu("state", "State", STATES),
      menu("diverged", "Divergence", HEALTH),
      choosing(view, "Add a filter", (choices) => askForFilter(choices, narrow)),
      chips,
      tools,
    ],
  });
  let [last, waiting] = [Promise.resolve(), null];

  function narrow(values) {
    remember(values);
    showChips();
    list.change();
  }

  function showChips() {
    const chip = ([name, value]) => {
      const text = describe(name, value);
      const onclick = () =>
        narrow({
          [name]: here()
            .query.getAll(name)
            .filter((each) => each !== value),
        });
      return h("span.badge.tag", text, h("button.remove", { "aria-label": `Remove ${text}`, onclick }, "×"));
    };
    fill(
      chips,
      filters()
        .filter(([name]) => isChip(name))
        .map(chip),
    );
  }

  // One request at a time, so that answers come in order and quick typing does not flood the service.
  function load() {
    waiting ??= last.then(request);
    last = waiting.catch(() => {});
    return waiting;
  }

  async function request() {
    waiting = null;
    const asked = Object.fromEntries(filters().map(([name]) => [name, here().query.getAll(name)]));
    const { items, ...place } = await view.get(route, { ...asked, ...list.state, ...query() });
    arrived?.(items, place.total === 0 && !filters().length && !list.state.filter);
    list.show(items, place);
  }

  showChips();
  return { ...list, load };
}

function describe(name, value) {
  if (name === "label") return `label ${value}`;
  if (name === "where") return value.replace(/^.+(?= \S+ \S+$)/s, titleOf);
  return `${name.replace("config.", "")} = ${value}`;
}

function askForFilter({ labels, settings, metrics }, narrow) {
  const subjects = [
    ...labels.map((name) => [`label:${name}`, `has the label ${name}`]),
    ...settings.map((name) => [`config:${name}`, `setting ${name}`]),
    ...metrics.flatMap((name) => STATISTICS.map((kind) => [`${kind}:${name}`, `${kind} ${name}`])),
    ["step", "last step"],
  ];
  const subject = select("Filter by", subjects, null, adapt);
  const sign = select("Comparison", alike(["=", "<", "<=", ">", ">="]));
  const value = textBox({ "aria-label": "Value", placeholder: "Value" });

  function adapt() {
    sign.hidden = value.hidden = subject.value.startsWith("label:");
  }

  function chosen() {
    const [, kind, name] = subject.value.match(/^(\w+):?(.*)/s);
    const typed = value.value.trim();
    if (kind === "label") return ["label", name];
    if (kind === "config" && sign.value === "=") return [`config.${name}`, typed];
    if (!/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(typed))
      throw new Error("give a number, such as 0.9 or 1e-3");
    return ["where", `${subject.value} ${sign.value} ${typed}`];
  }

  adapt();
  confirm({
    title: "Show only runs where",
    content: [subject, sign, value],
    verb: "Add",
    act() {
      const [name, text] = chosen();
      narrow({ [name]: [...new Set([...here().query.getAll(name), text])] });
    },
    after() {},
  });
}
