// A project's webhooks, and their messages that have not arrived.

import { url } from "../api.js";
import { h } from "../dom.js";
import { count, moment } from "../format.js";
import { confirmAsAdmin } from "../parts/admin.js";
import { tags, when } from "../parts/cells.js";
import { textBox } from "../parts/controls.js";
import { projectFrame } from "../parts/header.js";
import { listing } from "../parts/listing.js";

const EVENTS = ["checkpoint.saved", "run.diverged", "run.failed", "run.lost", "run.finished", "alias.moved"];

const FAILURE_COLUMNS = [
  { key: "type", title: "Event" },
  { key: "webhook", title: "Webhook", cell: (row) => h("code", row.webhook) },
  { key: "error", title: "Error", cell: (row) => h("span.text", row.error) },
  { key: "created_at", title: "Queued", numeric: true, cell: (row) => when(row.created_at) },
  { key: "tries", title: "Tries", numeric: true, cell: (row) => count(row.tries) },
  {
    key: "next_try_at",
    title: "Next try",
    numeric: true,
    cell: (row) => (row.next_try_at ? moment(row.next_try_at) : "given up"),
  },
];

export async function webhooksPage(view) {
  const { project } = view;
  const removing = (hook) =>
    h("button.danger", { "aria-label": `Remove ${hook.id}`, onclick: () => remove(project, hook) }, "Remove");
  const [hooks, failures] = await Promise.all([
    listing(view, url`ui/projects/${project}/webhooks`, {
      noun: "webhook",
      text: (hook) => [hook.url, hook.id, ...hook.events].join(" "),
      tools: h("button.primary.last", { onclick: () => add(project) }, "Add a webhook"),
      columns: () => [
        { key: "url", title: "Host", cell: (hook) => h("span.name", hook.url) },
        { key: "id", title: "Id", cell: (hook) => h("code", hook.id) },
        { heading: "Events", cell: (hook) => h("span.badges", tags(hook.events)) },
        { key: "created_at", title: "Added", numeric: true, cell: (hook) => when(hook.created_at) },
        { key: "created_by", title: "By" },
        { heading: h("span.hidden", "Actions"), cell: (hook) => h("div.buttons", removing(hook)) },
      ],
    }),
    listing(view, url`ui/projects/${project}/failures`, {
      noun: "failure",
      none: "No message is failing.",
      prefix: "failures-",
      sort: "-created_at",
      text: (row) => [row.type, row.webhook, row.error].join(" "),
      identify: (row) => row.id,
      columns: () => FAILURE_COLUMNS,
    }),
  ]);
  projectFrame(
    view,
    h("p.remark", "A URL shows only up to its host, since the rest may be a secret."),
    hooks,
    h("div.title", h("h2", "Messages that have not arrived")),
    failures,
  );
}

function add(project) {
  const address = textBox({ type: "url", required: true, placeholder: "https://hooks.slack.com/services/…" });
  const boxes = EVENTS.map((value) => h("input", { type: "checkbox", value, checked: true }));
  confirmAsAdmin({
    title: `Add a webhook to ${project}`,
    content: [h("label.field", "URL", address), boxes.map((box) => h("label.check", box, box.value))],
    verb: "Add",
    async act(call) {
      const body = { url: address.value, events: boxes.filter((box) => box.checked).map((box) => box.value) };
      const { secret } = await call("POST", url`v1/projects/${project}/webhooks`, body);
      return { title: "The secret that signs its messages", text: secret };
    },
  });
}

function remove(project, hook) {
  confirmAsAdmin({
    title: `Remove the webhook to ${hook.url}?`,
    content: h("p", "The messages that wait for it are dropped."),
    verb: "Remove",
    danger: true,
    act: (call) => call("DELETE", url`v1/projects/${project}/webhooks/${hook.id}`),
  });
}
