// What a run's job has said.

import { fill, h } from "../dom.js";
import { moment } from "../format.js";
import { follow } from "../live.js";
import { table } from "../parts/table.js";

const COLUMNS = [
  { key: "index", title: "Time", cell: (row) => h("span.nowrap.muted", moment(row.timestamp_secs)) },
  { key: "attempt", title: "Attempt", numeric: true },
  {
    key: "level",
    title: "Level",
    cell: ({ level }) => h(level === "error" ? "span.badge.bad" : "span.badge", level),
  },
  { key: "text", title: "Message", cell: (row) => h("code.text.wide", row.text) },
];

export function messagesTab(view) {
  const none = [
    "No messages. A job writes them with ",
    h("code", "run.log_info"),
    " and ",
    h("code", "run.log_error"),
    ".",
  ];
  const list = table({
    noun: "message",
    columns: () => COLUMNS,
    sort: "-index",
    text: (row) => `${row.level} ${row.text}`,
    none,
  });
  // Messages are only ever added, so each look starts from the last page of the one before.
  const messages = [];
  let [cursor, settled] = [null, 0];

  async function load() {
    while (true) {
      const { items, next } = await view.get(`${view.routes.v1}/messages`, { cursor, limit: 1000 });
      messages.splice(
        settled,
        Infinity,
        ...items.map((item, index) => ({ ...item, index: settled + index })),
      );
      if (!next) return list.show(messages);
      [cursor, settled] = [next, messages.length];
    }
  }

  fill(view.content, list.element);
  follow(view, load, view.stamp);
}
