// The projects that the token reaches.

import { link } from "../address.js";
import { url } from "../api.js";
import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { every, follow } from "../live.js";
import { sizeColumns, waiting, when } from "../parts/cells.js";
import { table } from "../parts/table.js";
import { welcome } from "./welcome.js";

const COLUMNS = [
  { key: "name", title: "Project", cell: ({ name }) => h("a.name", { href: link([name]) }, name) },
  { key: "runs", title: "Runs", numeric: true, cell: (row) => count(row.runs) },
  {
    key: "running",
    title: "Running",
    numeric: true,
    cell: (row) => (row.running ? h("span.state.running", count(row.running)) : "0"),
  },
  {
    key: "num_checkpoints",
    title: "Checkpoints",
    numeric: true,
    cell: (row) => ("num_checkpoints" in row ? count(row.num_checkpoints) : waiting()),
  },
  ...sizeColumns(),
  { key: "heartbeat_at", title: "Last seen", numeric: true, cell: (row) => when(row.heartbeat_at) },
];

export async function projectsPage(view) {
  const list = table({
    noun: "project",
    columns: () => COLUMNS,
    sort: "-heartbeat_at",
    text: (row) => row.name,
  });
  const [content, sizes] = [h("div"), new Map()];
  let projects = [];

  function show() {
    if (!projects.some((project) => project.runs)) return fill(content, welcome(projects[0]?.name));
    if (list.element.parentNode !== content) content.replaceChildren(list.element);
    list.show(projects.map((project) => ({ ...project, ...sizes.get(project.name) })));
  }

  async function load() {
    projects = await view.get("ui/projects");
    show();
  }

  // Sizes take longer, so they come one by one after the list.
  async function measure() {
    for (const { name } of projects) {
      sizes.set(name, await view.get(url`v1/projects/${name}/stats`));
      show();
    }
  }

  await load();
  fill(view.main, h("div.title", h("h1", "Projects")), content);
  follow(view, load, every(3), { loaded: true });
  const slowly = every(60);
  follow(view, measure, () =>
    [slowly(), ...projects.map(({ name, runs }) => `${name}:${runs}`).sort()].join(),
  );
}
