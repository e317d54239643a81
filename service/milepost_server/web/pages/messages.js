// What a run's job has said, newest first. Rows are only ever added, so a reader keeps their place.

import { remember } from "../address.js";
import { fill, h } from "../dom.js";
import { count, counted, moment, withoutEscapes } from "../format.js";
import { follow } from "../live.js";
import { empty } from "../parts/cells.js";

const ROWS_AT_A_TIME = 100;

const row = ({ timestamp_secs, attempt, level, text }) =>
  h(
    "tr",
    h("td.nowrap.muted", moment(timestamp_secs)),
    h("td.nowrap.muted", `attempt ${attempt}`),
    h("td", h(level === "error" ? "span.badge.bad" : "span.badge", level)),
    h("td", h("code.text.wide", text)),
  );

export function messagesTab(view) {
  const label = "Filter messages";
  const filter = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value: view.query.get("filter"),
    oninput,
  });
  const [body, note, total] = [h("tbody"), h("div", empty("Loading…")), h("span.muted")];
  const older = h("button", { hidden: true, onclick: showOlder }, "Show older");
  const messages = [];
  // Those that match the filter and have no row yet, oldest first.
  let unshown = [];
  // Each look starts from the last page of the one before.
  let [cursor, settled, seen] = [null, 0, 0];

  function matching(some) {
    const words = filter.value.toLowerCase().split(/\s+/);
    return some.filter(({ level, text }) =>
      words.every((word) => `${level} ${text}`.toLowerCase().includes(word)),
    );
  }

  function oninput() {
    remember({ filter: filter.value });
    start();
  }

  function start() {
    unshown = matching(messages.slice(0, seen));
    body.replaceChildren();
    showOlder();
  }

  function showOlder() {
    body.append(...unshown.splice(-ROWS_AT_A_TIME).reverse().map(row));
    tally();
  }

  function showNewer(fresh) {
    const first = body.firstChild;
    const top = first.getBoundingClientRect().top;
    for (const message of matching(fresh)) body.prepend(row(message));
    // A reader who can see the first row and has selected nothing is watching for new ones.
    if (top < 0 || !getSelection().isCollapsed) scrollBy(0, first.getBoundingClientRect().top - top);
    tally();
  }

  function tally() {
    const shown = body.childElementCount;
    const none = [
      "No messages. A job writes them with ",
      h("code", "run.log_info"),
      " and ",
      h("code", "run.log_error"),
      ".",
    ];
    fill(note, !shown && empty(messages.length ? "No message matches." : none));
    fill(
      total,
      unshown.length > 0 && `The newest ${count(shown)} of `,
      counted(shown + unshown.length, "message"),
    );
    older.hidden = !unshown.length;
  }

  async function load() {
    while (true) {
      const { items, next } = await view.get(`${view.routes.v1}/messages`, { cursor, limit: 1000 });
      const fresh = items.slice(messages.length - settled);
      messages.push(...fresh.map((item) => ({ ...item, text: withoutEscapes(item.text) })));
      if (!next) break;
      [cursor, settled] = [next, messages.length];
    }
    const fresh = messages.slice(seen);
    seen = messages.length;
    if (body.firstChild) showNewer(fresh);
    else start();
  }

  fill(
    view.content,
    h(
      "section.card",
      h("div.tools", filter),
      h("table.messages", { "aria-label": "Messages" }, body),
      note,
      h("div.pager", total, older),
    ),
  );
  follow(view, load, view.stamp);
}
