// Where a run came from, the jobs that went on with it, and its forks.

import { everything } from "../api.js";
import { fill, h } from "../dom.js";
import { count, moment } from "../format.js";
import { follow } from "../live.js";
import { facts } from "../parts/cells.js";
import { aliasBadges, aliasesOf, checkpointLink, forksOf, origin, relatives } from "../parts/lineage.js";

export function lineageTab(view) {
  const card = (title, pairs) => h("section.card.padded", h("h2", title), facts(pairs));
  const checkpoint = (version) => checkpointLink(`${view.project}/${view.run}@${version}`);
  const alias = ([version, names]) => h("div", aliasBadges(view.project, names), " ", checkpoint(version));
  const later = ({ number, created_at, from_version, from_step, provenance }) =>
    card(`Attempt ${number}`, [
      ["Began", moment(created_at)],
      ["From", from_version ? checkpoint(from_version) : "no checkpoint"],
      ["At step", from_step != null && count(from_step)],
      ...origin(provenance),
    ]);

  async function load() {
    const [forks, aliases, attempts] = await Promise.all([
      forksOf(view),
      aliasesOf(view),
      everything(view.get, `${view.routes.v1}/attempts`),
    ]);
    const run = view.state();
    const own = card("This run", [
      ["Made", moment(run.created_at)],
      ["Made by", run.created_by],
      ...relatives(run, forks),
      ["Aliases", aliases.size > 0 && [...aliases].map(alias)],
      ...origin(run.provenance),
    ]);
    fill(view.content, own, attempts.slice(1).reverse().map(later));
  }

  follow(view, load, view.stamp);
}
