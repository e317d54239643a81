// One checkpoint: what it holds, and how to get it.

import { link } from "../address.js";
import { pages } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, count, exact, flatten, moment } from "../format.js";
import { attempt, follow } from "../live.js";
import { facts, flags, storedAs, value, waiting } from "../parts/cells.js";
import { deleteButton, promoteButton, rewindButton, tagButton, untagButton } from "../parts/changes.js";
import { downloadLink } from "../parts/download.js";
import { aliasBadges, aliasesOf, forksOf, origin, relatives } from "../parts/lineage.js";
import { reasons, verdicts } from "../parts/retention.js";
import { loadSnippets } from "../parts/snippet.js";
import { table } from "../parts/table.js";
import { TENSOR_COLUMNS } from "../parts/tensors.js";

export async function checkpointTab(view, version) {
  const route = `${view.routes.v1}/checkpoints`;
  const entry = await view.get(`${route}/${version}`, { tensor_names: false });
  const [download, reference] = [`${route}/${version}/download`, `${entry.run}@${version}`];
  const [kept, freed] = [h("span", waiting()), h("span", waiting())];
  const [aliases, comparison, lineage, contents] = [h("span.badges"), h("span.contents"), h("div"), h("div")];
  const tag = (name) => h("span.badge.tag", name, untagButton(view, entry, name));
  fill(
    view.content,
    h(
      "div.title",
      h("h2", `Checkpoint ${version}`),
      h("span.badges", entry.tags.map(tag), flags(entry)),
      aliases,
      h(
        "div.buttons",
        comparison,
        tagButton(view, entry),
        promoteButton(view, reference),
        rewindButton(view, entry),
        deleteButton(view, entry),
        downloadLink("a.button.primary", download, "Download", reference),
      ),
    ),
    h(
      "div.columns",
      h("section.card.padded", summary(entry, kept, freed), h("h3", "Lineage"), lineage),
      h("section.card.padded", loadSnippets(view, version, entry.kind)),
    ),
    contents,
  );
  follow(
    view,
    async () => fill(aliases, aliasBadges(view.project, (await aliasesOf(view)).get(version))),
    view.stamp,
  );
  attempt(view, async () => fill(kept, reasons((await verdicts(view)).get(version))));
  attempt(view, async () =>
    fill(freed, bytes((await view.get(`${view.routes.ui}/freed`, { version }))[version])),
  );
  attempt(view, async () => fill(lineage, await ancestry(view, entry)));
  attempt(view, async () => {
    const previous = await predecessor(view, entry);
    const href = link([view.project, view.run, "checkpoints", previous, "diff", version]);
    fill(comparison, previous && h("a.button", { href }, `Compare with ${previous}`));
  });
  attempt(view, async () => {
    const { tensors, files } = await view.get(`${view.routes.ui}/checkpoints/${version}/contents`);
    fill(contents, files.length > 0 && fileTable(files, download), tensorTable(tensors));
  });
}

// The version before it of the same name and kind. What a rewind left behind does not lead to what came next.
async function predecessor({ get, routes }, { version, name, kind, superseded }) {
  const older = (path, query) => get(path, { ...query, cursor: query.cursor ?? version });
  for await (const items of pages(older, `${routes.v1}/checkpoints`, { order: "newest", name, superseded })) {
    const found = items.find((other) => other.name === name && other.kind === kind);
    if (found) return found.version;
  }
}

function summary(entry, kept, freed) {
  return facts([
    ["Name", entry.name],
    ["Step", count(entry.step)],
    ["Saved", `${moment(entry.timestamp_secs)}, in attempt ${entry.attempt}`],
    ["Kind", `${entry.kind}, ${storedAs(entry)}`],
    ["Size", `${bytes(entry.full_bytes)}; saving it added ${bytes(entry.stored_bytes)} to the store`],
    ["Freed if deleted", freed],
    ["Kept because", kept],
    ...Object.entries(entry.metrics).map(([name, given]) => [h("code", name), value(given, exact)]),
    ...flatten(entry.metadata).map(([name, text]) => [h("code", name), text]),
  ]);
}

async function ancestry(view, entry) {
  const [forks, attempts] = await Promise.all([
    forksOf(view, entry.version),
    view.get(`${view.routes.v1}/attempts`, { cursor: entry.attempt - 1, limit: 1 }),
  ]);
  const { provenance } = entry.attempt === 1 ? view.state() : attempts.items[0];
  return facts([["Saved by", entry.created_by], ...relatives(view.state(), forks), ...origin(provenance)]);
}

function tensorTable(tensors) {
  const list = table({
    noun: "tensor",
    columns: () => TENSOR_COLUMNS,
    text: (row) => `${row.name} ${row.dtype}`,
  });
  list.show(tensors);
  return list.element;
}

function fileTable(files, download) {
  const href = (file) => `${download}?${new URLSearchParams({ file: file.name })}`;
  const columns = [
    {
      key: "name",
      title: "File",
      cell: (file) => downloadLink("a.text", href(file), file.name, file.name),
    },
    {
      key: "format",
      title: "Format",
      cell: (file) => file.format ?? ["plain bytes", file.note && h("span.muted", `: ${file.note}`)],
    },
    { key: "size", title: "Size", numeric: true, cell: (file) => bytes(file.size) },
  ];
  const list = table({ noun: "file", columns: () => columns, text: (file) => file.name, prefix: "file-" });
  list.show(files);
  return list.element;
}
