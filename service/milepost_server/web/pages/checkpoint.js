// One checkpoint: what it holds, and how to get it.

import { link } from "../address.js";
import { fill, h } from "../dom.js";
import { bytes, count, flatten, moment, saving } from "../format.js";
import { attempt } from "../live.js";
import { facts, flags, storedAs, value, waiting } from "../parts/cells.js";
import { deleteButton, rewindButton, tagButton, untagButton } from "../parts/changes.js";
import { reasons, verdicts } from "../parts/retention.js";
import { snippet } from "../parts/snippet.js";
import { table } from "../parts/table.js";
import { TENSOR_COLUMNS } from "../parts/tensors.js";

export async function checkpointTab(view, version) {
  const route = `${view.routes.v1}/checkpoints`;
  const [entry, earlier] = await Promise.all([
    view.get(`${route}/${version}`, { tensor_names: false }),
    view.get(route, { order: "newest", cursor: version, limit: 1 }),
  ]);
  const [download, previous] = [`${route}/${version}/download`, earlier.items[0]?.version];
  const [kept, contents] = [h("span", waiting()), h("div")];
  const tag = (name) => h("span.badge.tag", name, untagButton(view, entry, name));
  const comparison = link([view.project, view.run, "checkpoints", previous, "diff", version]);
  fill(
    view.content,
    h(
      "div.title",
      h("h2", `Checkpoint ${version}`),
      h("span.badges", entry.tags.map(tag), flags(entry)),
      h(
        "div.buttons",
        previous && h("a.button", { href: comparison }, `Compare with ${previous}`),
        tagButton(view, entry),
        rewindButton(view, entry),
        deleteButton(view, entry),
        h("a.button.primary", { href: download, download: true }, "Download"),
      ),
    ),
    h(
      "div.columns",
      h("section.card.padded", summary(entry, kept)),
      h("section.card.padded", loading(entry)),
    ),
    contents,
  );
  attempt(view, async () => fill(kept, reasons((await verdicts(view)).get(version))));
  attempt(view, async () => {
    const { tensors, files } = await view.get(`${view.routes.ui}/checkpoints/${version}/contents`);
    fill(contents, files.length > 0 && fileTable(files, download), tensorTable(tensors));
  });
}

function summary(entry, kept) {
  const saved =
    entry.stored_bytes < entry.full_bytes
      ? `, a saving of ${saving(entry.stored_bytes, entry.full_bytes)}`
      : "";
  return facts([
    ["Name", entry.name],
    ["Step", count(entry.step)],
    ["Saved", `${moment(entry.timestamp_secs)}, in attempt ${entry.attempt}`],
    ["Kind", `${entry.kind}, ${storedAs(entry)}`],
    ["Size", `${bytes(entry.full_bytes)}; it added ${bytes(entry.stored_bytes)} to the store${saved}`],
    ["Kept because", kept],
    ...Object.entries(entry.metrics).map(([name, given]) => [h("code", name), value(given)]),
    ...flatten(entry.metadata).map(([name, text]) => [h("code", name), text]),
  ]);
}

function loading({ run, version, kind }) {
  const load =
    kind === "record"
      ? `state = recorder.load(version=${version})`
      : `recorder.load_files("checkpoint", version=${version})`;
  const python = `from milepost import ExperimentRun, RemoteCheckpointRecorder

run = ExperimentRun("${run}", mode="read")
recorder = RemoteCheckpointRecorder(run)
${load}`;
  return [
    snippet("Load it in Python", python),
    snippet("Or write it to a folder", `milepost pull ${run}@${version}`),
  ];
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
      cell: (file) => h("a.text", { href: href(file), download: true }, file.name),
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
