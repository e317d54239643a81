// What surrounds each of a run's tabs: its state, and the warning if it has diverged.

import { link } from "../address.js";
import { Problem, runRoutes } from "../api.js";
import { fill, h } from "../dom.js";
import { count, sentence, withoutEscapes } from "../format.js";
import { every, follow } from "../live.js";
import { stateBadge, when } from "../parts/cells.js";
import { annotateButton, cancelButton, rewindButton } from "../parts/changes.js";
import { checkpointLink } from "../parts/lineage.js";
import { chartsTab } from "./charts.js";
import { checkpointTab } from "./checkpoint.js";
import { checkpointsTab } from "./checkpoints.js";
import { configTab } from "./config.js";
import { diffTab } from "./diff.js";
import { lineageTab } from "./lineage.js";
import { messagesTab } from "./messages.js";

const TABS = {
  "": "Charts",
  checkpoints: "Checkpoints",
  config: "Config",
  messages: "Messages",
  lineage: "Lineage",
};
const CONTENTS = [
  [/^$/, chartsTab],
  [/^checkpoints$/, checkpointsTab],
  [/^checkpoints\/(\d+)$/, checkpointTab],
  [/^checkpoints\/(\d+)\/diff\/(\d+)$/, diffTab],
  [/^config$/, configTab],
  [/^messages$/, messagesTab],
  [/^lineage$/, lineageTab],
];

// The last run's analysis, which takes a while for a long history and is the same on every tab.
let known = {};

export async function runPage(page) {
  const routes = runRoutes(page.project, page.run);
  const path = page.rest.join("/");
  const [pattern, tab] = CONTENTS.find(([pattern]) => pattern.test(path)) ?? [];
  if (!tab) throw new Problem("there is no such page", 404);

  let run = await page.get(routes.v1);
  const written = () => [run.id, run.attempt, run.heartbeat_at].join();
  const slowly = every(30);
  const [title, remarks, warning, content] = [h("div.title"), h("div.remarks"), h("div"), h("div")];
  const view = {
    ...page,
    routes,
    content,
    state: () => run,
    analysis: () => (known.attempt === `${run.id}/${run.attempt}` ? known.analysis : null),
    // Every write moves the heartbeat. Tags and deletions do not, and show a little later.
    stamp: () => [written(), run.state, slowly()].join(),
  };

  async function analyze() {
    if (known.written !== written()) {
      const asked = { written: written(), attempt: `${run.id}/${run.attempt}` };
      known = { ...asked, analysis: await view.get(`${routes.v1}/steps/analysis`) };
    }
    const { divergence, last_healthy_version: version } = known.analysis;
    const healthy = divergence && version && (await lastHealthy(view, version));
    fill(warning, divergence && diverged(view, divergence, healthy));
  }

  // The remarks are apart from the heading, whose clock would end a selection in them.
  function describe() {
    fill(title, heading(view));
    fill(
      remarks,
      run.reason && h("p.reason", withoutEscapes(run.reason)),
      run.notes !== "" && h("p", run.notes),
    );
  }

  describe();
  fill(view.main, title, remarks, warning, tabs(view), content);
  follow(
    view,
    async () => {
      run = await view.get(routes.v1);
      describe();
    },
    every(2),
    { loaded: true },
  );
  await tab(view, ...path.match(pattern).slice(1).map(Number));
  follow(view, analyze, view.stamp);
}

function heading(view) {
  const { name, state, labels, attempt, parent, heartbeat_at } = view.state();
  return [
    h("h1", name),
    stateBadge(state),
    h(
      "span.muted",
      `attempt ${attempt} · seen `,
      when(heartbeat_at),
      parent && [" · fork of ", checkpointLink(parent)],
    ),
    labels.length > 0 &&
      h(
        "span.badges",
        labels.map((label) => h("span.badge.label", label)),
      ),
    h("div.buttons", annotateButton(view), ["running", "lost"].includes(state) && cancelButton(view)),
  ];
}

function tabs({ project, run, rest }) {
  const tab = ([part, name]) =>
    h(
      "a",
      {
        href: link([project, run, part].filter(Boolean)),
        "aria-current": part === (rest[0] ?? "") && "page",
      },
      name,
    );
  return h("nav.tabs", { "aria-label": "Run" }, Object.entries(TABS).map(tab));
}

// The analysis names it. Only if it has since been deleted or damaged is the history read again.
async function lastHealthy({ get, routes }, version) {
  const newest = async (query) =>
    (await get(`${routes.v1}/checkpoints`, { order: "newest", limit: 1, ...query })).items[0];
  const named = await newest({ cursor: version + 1 });
  return named?.version === version && !named.damaged ? named : newest({ healthy: true });
}

function diverged(view, { step, reason }, healthy) {
  const place = [view.project, view.run];
  const way = healthy && [
    " The last healthy checkpoint is ",
    h("a", { href: link([...place, "checkpoints", healthy.version]) }, `@${healthy.version}`),
    healthy.step == null ? "." : `, at step ${count(healthy.step)}.`,
  ];
  return h(
    "section.warning",
    { role: "alert" },
    h(
      "div",
      h("h2", `This run diverged at step ${count(step)}`),
      h("p", sentence(reason), way ?? " No checkpoint from before then is healthy."),
    ),
    h(
      "div.buttons",
      h("a.button", { href: link(place, { from: Math.max(step - 100, 0), to: step + 100 }) }, "Zoom to it"),
      healthy && rewindButton(view, healthy, "button.primary"),
    ),
  );
}
