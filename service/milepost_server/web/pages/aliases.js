// A project's aliases, and the history of one.

import { link } from "../address.js";
import { url } from "../api.js";
import { h } from "../dom.js";
import { when } from "../parts/cells.js";
import { promoteButton, removeAliasButton, rollbackButton } from "../parts/changes.js";
import { mayWrite, projectFrame } from "../parts/header.js";
import { checkpointLink } from "../parts/lineage.js";
import { listing } from "../parts/listing.js";

const MOVE_COLUMNS = [
  { key: "number", title: "Moved", numeric: true, cell: (row) => when(row.moved_at) },
  { key: "moved_by", title: "By" },
];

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
      mayWrite(view) && actions(({ name }) => [rollbackButton(view, name), removeAliasButton(view, name)]),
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
  const list = await listing(view, url`v1/projects/${view.project}/aliases/${name}/history`, {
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
