// Who deleted, rewound or changed what in a project.

import { pages, url } from "../api.js";
import { h } from "../dom.js";
import { flatten, moment } from "../format.js";
import { every, follow } from "../live.js";
import { projectFrame } from "../parts/header.js";
import { table } from "../parts/table.js";

// Ids that tell a reader nothing.
const INTERNAL = ["request_id", "run_id", "id"];

const details = (event) =>
  flatten(event.details)
    .filter(([key, text]) => !INTERNAL.includes(key) && text !== "null")
    .map((pair) => pair.join(": "))
    .join(", ");

const COLUMNS = [
  { key: "number", title: "When", best: "max", cell: (event) => h("span.nowrap", moment(event.at)) },
  { key: "by", title: "By" },
  { key: "action", title: "Action" },
  { key: "subject", title: "Subject", cell: (event) => h("span.text", event.subject) },
  { heading: "Details", cell: (event) => h("span.text.wide.muted", details(event)) },
];

export async function auditPage(view) {
  const list = table({
    noun: "event",
    sort: "-number",
    text: (event) => [event.by, event.action, event.subject, details(event)].join(" "),
    identify: (event) => event.number,
    columns: () => COLUMNS,
  });
  let events = [];

  // The log only grows, and comes newest first, so a later look stops at the first event that is known.
  async function load() {
    const [known, fresh] = [events[0]?.number ?? 0, []];
    for await (const page of pages(view.get, url`ui/projects/${view.project}/audit`)) {
      fresh.push(...page.filter((event) => event.number > known));
      if (page.at(-1)?.number <= known) break;
    }
    events = [...fresh, ...events];
    list.show(events);
  }

  await load();
  projectFrame(view, list.element);
  follow(view, load, every(5), { loaded: true });
}
