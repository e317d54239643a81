// Where a run or a checkpoint came from, and what descends from it or names it.

import { link } from "../address.js";
import { everything, url } from "../api.js";
import { h } from "../dom.js";
import { quoted } from "./snippet.js";

export const parseReference = (reference) => reference.split(/[/@]/);

export function checkpointLink(reference) {
  const [project, run, version] = parseReference(reference);
  return h("a", { href: link([project, run, "checkpoints", version]) }, reference);
}

// Without a version, those of the whole run.
export async function forksOf({ get, routes }, version) {
  const forks = await everything(get, `${routes.v1}/forks`);
  return forks.filter((fork) => !version || fork.parent.endsWith(`@${version}`));
}

// The names of the aliases on a run's checkpoints, by version.
export async function aliasesOf({ get, project, run }) {
  const names = new Map();
  for (const { name, checkpoint } of await everything(get, url`v1/projects/${project}/aliases`)) {
    const [, owner, version] = parseReference(checkpoint);
    if (owner === run) names.set(+version, [...(names.get(+version) ?? []), name]);
  }
  return names;
}

export const aliasBadges = (project, names = []) =>
  names.map((name) => h("span.badge.alias", `${project}@${name}`));

// These two give pairs for `facts`.
export function relatives({ parent }, forks) {
  const line = (fork) =>
    h(
      "div",
      h("a", { href: link([fork.project, fork.name]) }, `${fork.project}/${fork.name}`),
      h("span.muted", ` from @${parseReference(fork.parent)[2]}`),
    );
  return [
    ["Run's parent", parent && checkpointLink(parent)],
    ["Forks", forks.length ? forks.map(line) : "none"],
  ];
}

export function origin(provenance) {
  if (!provenance) return [["Command", h("span.muted", "not recorded")]];
  const { command, git_commit, git_branch, git_dirty, versions } = provenance;
  const libraries = Object.entries(versions).map((pair) => pair.join(" "));
  return [
    ["Command", command.length > 0 && h("code", command.map(quoted).join(" "))],
    [
      "Git commit",
      git_commit && [h("code", git_commit), git_dirty && h("span.bad", " with uncommitted changes")],
    ],
    ["Git branch", git_branch],
    ["Versions", libraries.length > 0 && libraries.join(", ")],
  ];
}
