// A project's aliases, and the history of one.

import { link } from "../address.js";
import { call, everything, url } from "../api.js";
import { h } from "../dom.js";
import { when } from "../parts/cells.js";
import { promoteButton } from "../parts/changes.js";
import { confirm } from "../parts/dialog.js";
import { mayWrite, projectFrame } from "../parts/header.js";
import { checkpointLink } from "../parts/lineage.js";
import { listing } from "../parts/listing.js";

const MOVE_COLUMNS = [
  { key: "number", title: "Moved", numeric: true, cell: (row) => when(row.moved_at) },
  { key: "moved_by", title: "By" },
];

const route = (view, name) => url`v1/projects/${view.project}/aliases/${name}`;
const actions = (buttons) => ({
  heading: h("span.hidden", "Actions"),
  cell: (row) => h("div.buttons", buttons(row)),
});

export async function aliasesPage(view) {
  if (view.rest.length) return historyPage(view, view.rest[0]);
  const name = ({ name }) => h("a.name", { href: link([view.project, "@aliases", name]) }, name);
  const list = await listing(view, url`v1/projects/${view.project}/aliases`, {
    noun: "alias",
    plural: "aliases",
    none: "There is no alias yet. Promote a checkpoint to make one.",
    sort: "name",
    text: (alias) => `${alias.name} ${alias.checkpoint}`,
    columns: () => [
      { key: "name", title: "Alias", cell: name },
      { key: "checkpoint", title: "Names", cell: (alias) => checkpointLink(alias.checkpoint) },
      ...MOVE_COLUMNS,
      mayWrite(view) && actions((alias) => [rollbackButton(view, alias), removeButton(view, alias)]),
    ],
  });
  const remark = [
    "An alias names one checkpoint, as in ",
    h("code", `${view.project}@production`),
    ". Open one for its history.",
  ];
  projectFrame(view, h("p.remark", remark), list);
}

async function historyPage(view, name) {
  const list = await listing(view, `${route(view, name)}/history`, {
    noun: "move",
    sort: "-number",
    text: (move) => [move.checkpoint, move.previous, move.moved_by].join(" "),
    identify: (move) => move.number,
    columns: () => [
      {
        key: "checkpoint",
        title: "To",
        cell: (move) => (move.checkpoint ? checkpointLink(move.checkpoint) : "removed"),
      },
      {
        key: "previous",
        title: "From",
        cell: (move) => (move.previous ? checkpointLink(move.previous) : "nothing"),
      },
      ...MOVE_COLUMNS,
      mayWrite(view) && actions((move) => move.checkpoint && promoteButton(view, move.checkpoint)),
    ],
  });
  projectFrame(view, h("div.title", h("h2", `The history of ${view.project}@${name}`)), list);
}

// Both changes say where they expect the alias, so that neither undoes what somebody did meanwhile.
function rollbackButton(view, { name }) {
  let last;
  const question = {
    title: `Roll back ${view.project}@${name}?`,
    verb: "Roll back",
    async foresee() {
      last = (await everything(view.get, `${route(view, name)}/history`)).at(-1);
      if (!last.previous)
        return { says: h("p", "It named no checkpoint before its last move."), impossible: true };
      return {
        says: h("p", `It will name ${last.previous} again. Servers that follow it will load that at once.`),
      };
    },
    act: () =>
      call("PUT", route(view, name), { body: { rollback: true, expected: last.checkpoint ?? "none" } }),
  };
  return h("button", { "aria-label": `Roll back ${name}`, onclick: () => confirm(question) }, "Roll back");
}

function removeButton(view, { name, checkpoint }) {
  const question = {
    title: `Remove ${view.project}@${name}?`,
    content: h(
      "p",
      `Loading it will fail, and its history stays. If nothing else keeps ${checkpoint}, or the checkpoint that it named before, retention will then delete them.`,
    ),
    verb: "Remove",
    danger: true,
    act: () => call("DELETE", route(view, name), { query: { expected: checkpoint } }),
  };
  return h("button.danger", { "aria-label": `Remove ${name}`, onclick: () => confirm(question) }, "Remove");
}
