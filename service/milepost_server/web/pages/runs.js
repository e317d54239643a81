// A project's runs.

import { link } from "../address.js";
import { url } from "../api.js";
import { fill, h } from "../dom.js";
import { every, follow } from "../live.js";
import { projectFrame } from "../parts/header.js";
import { picking } from "../parts/picking.js";
import { columnsButton, pickedKeys, shownColumns } from "../parts/run-columns.js";
import { runSearch } from "../parts/run-search.js";
import { welcome } from "./welcome.js";

const MOST_OVERLAID = 40;

export async function runsPage(view) {
  const { project } = view;
  const [content, stored] = [h("div"), new Map()];
  let runs = [];
  const picks = picking({
    key: (row) => row.name,
    label: (size) =>
      size > MOST_OVERLAID
        ? `Overlay at most ${MOST_OVERLAID}`
        : `Overlay ${size > 1 ? size : "selected"} runs`,
    allows: (size) => size > 1 && size <= MOST_OVERLAID,
    act: (names) =>
      location.assign(
        link(
          [project, "@overlay"],
          names.map((name) => ["run", name]),
        ),
      ),
    changed: () => list.show(),
  });
  const shown = () => shownColumns(project, runs, list.state.sort);
  const list = runSearch(view, {
    route: url`ui/projects/${project}/table`,
    query: () => ({ column: pickedKeys() }),
    noun: "run",
    none: "No run matches.",
    sort: "-heartbeat_at",
    identify: (row) => row.name,
    tools: [columnsButton(view, shown), picks.button],
    columns: () => [picks.column(() => runs), ...shown()],
    arrived(rows, hasNone) {
      runs = rows;
      addSizes();
      if (hasNone) fill(content, welcome(project));
      else if (list.element.parentNode !== content) content.replaceChildren(list.element);
    },
  });

  function addSizes() {
    for (const run of runs) if (stored.has(run.name)) run.stored_bytes = stored.get(run.name);
  }

  // What the runs store takes longer to work out, so it comes after them.
  async function measure() {
    const names = runs.map((run) => run.name);
    if (!names.length) return;
    const sizes = new Map(
      Object.entries(await view.get(url`ui/projects/${project}/stored`, { name: names })),
    );
    for (const name of names) stored.set(name, sizes.get(name) ?? 0);
    addSizes();
    list.show();
  }

  await list.load();
  projectFrame(view, content);
  follow(view, list.load, every(5), { loaded: true });
  follow(view, measure, () =>
    runs
      .map((run) => `${run.name}:${run.version}:${run.logical_bytes}`)
      .sort()
      .join(),
  );
}
