// The service's answers about what a change would bring about, in words for a dialog.

import { h } from "../dom.js";
import { bytes, count, counted, listed } from "../format.js";

const NAMED_VERSIONS = 12;

const say = (...content) => h("p", content);
const warn = (...content) => h("p.bad", content);
const some = (items, line) => items.length > 0 && line(items);

function versions(numbers, run = "") {
  const names = numbers.map((version) => `${run}@${version}`);
  const many = `${counted(names.length, "checkpoint")} between ${names[0]} and ${names.at(-1)}`;
  return names.length > NAMED_VERSIONS ? many : listed(names);
}

function retention({ deleted, expiring, run }) {
  return [
    some(deleted, () =>
      warn(`Retention will then delete ${versions(deleted, run)}, which nothing else keeps.`),
    ),
    some(expiring, () =>
      warn(`Retention will delete ${versions(expiring, run)} later, after a grace period.`),
    ),
  ];
}

const spared = (...answers) =>
  answers.every(({ deleted, expiring }) => !deleted.length && !expiring.length) &&
  say("Retention will delete nothing because of this.");

const deletesAny = (answers) => answers.some(({ deleted }) => deleted.length > 0);

const silence = (state) =>
  state === "lost" ? "The job has fallen silent, but may be alive. " : "The job has not ended. ";

export function ofCancelling({ job, state }) {
  const told = {
    named: [
      silence(state),
      "It is told at its next heartbeat, and stops if it checks ",
      h("code", "run.cancelled"),
      ".",
    ],
    unnamed: [
      silence(state),
      "It writes without naming itself, as curl does, so it hears nothing unless it sends heartbeats. Stop it yourself.",
    ],
  };
  return { says: [say("The run is marked as cancelled. Its checkpoints stay."), job && warn(told[job])] };
}

export function ofRewind({ version, step }, found) {
  const { superseded, restored, latest, aliases, job, state } = found;
  const faults = [
    some(found.with_nan, (each) =>
      warn(`There is NaN in ${versions(each)}, and a job would resume with it.`),
    ),
    some(found.damaged, (each) => warn(`There is damage in ${versions(each)}, and a resume may fail.`)),
    found.diverged_step != null &&
      warn(`It was saved after the run diverged at step ${count(found.diverged_step)}.`),
  ].filter(Boolean);
  const told = {
    named: [
      "It is told at its next heartbeat, and stops if it checks ",
      h("code", "run.cancelled"),
      ". What it still writes in its old attempt is superseded.",
    ],
    unnamed:
      "It writes without naming itself, as curl does, so a rewind does not stop it. Unless its writes name their " +
      "attempt they join the new history, and its next save becomes the latest. Stop it first.",
  };
  const from = step == null ? "there" : `step ${count(step)}`;
  return {
    says: [
      faults,
      say(
        latest === version
          ? "It becomes the latest"
          : `@${latest}, which was saved with it, becomes the latest`,
        `, so the next resume goes on from ${from}. What was logged after it is superseded.`,
      ),
      some(superseded, () =>
        say(`This supersedes ${versions(superseded)}. A rewind brings back any that is still kept.`),
      ),
      some(restored, () => say(`This brings back ${versions(restored)}.`)),
      some(aliases, () =>
        warn(`A rewind moves no alias, so ${listed(aliases)} will name what is superseded.`),
      ),
      retention(found),
      job && warn(silence(state), told[job]),
    ],
    insist: (faults.length > 0 || found.deleted.length > 0) && "Rewind all the same",
  };
}

export function ofMovingTag(found) {
  if (!found.holders.length) return { says: say("No other checkpoint has this tag.") };
  return {
    says: [say(`The tag comes off ${versions(found.holders)}.`), retention(found), spared(found)],
    insist: !spared(found) && "Move it all the same",
  };
}

export const ofUntagging = (found) => ({ says: [retention(found), spared(found)] });

// `found.forks` are the forks that have saved nothing, and `forks` all that the token can see.
export function ofDelete(project, found, freed, forks) {
  const { tags, aliases, former_aliases: former, latest } = found;
  if (aliases.length) {
    const names = listed(aliases.map((alias) => `${project}@${alias}`));
    return {
      says: warn(`It cannot be deleted while it has an alias. Move or remove ${names} first.`),
      impossible: true,
    };
  }
  const others = forks
    .filter((fork) => fork.project !== project || !found.forks.includes(fork.name))
    .map((fork) => `${fork.project}/${fork.name}`);
  const next = latest[1] ? `goes on from @${latest[1]}` : "finds no checkpoint of this run";
  return {
    says: [
      say(
        `This cannot be undone. It frees ${bytes(freed)}; what other checkpoints need of it stays in the store.`,
      ),
      some(tags, () => warn(`It is tagged ${listed(tags)}.`)),
      some(found.forks, (each) =>
        warn(`Forks that have saved nothing yet must resume from it: ${each.join(", ")}.`),
      ),
      some(others, () =>
        warn(`It is the parent of ${listed(others)}. A fork keeps what it has saved itself.`),
      ),
      some(former, () => warn(`It will no longer be possible to roll ${listed(former)} back to it.`)),
      latest[0] !== latest[1] && warn(`It is the latest, so the next resume ${next}.`),
      found.is_followed && warn("A follower, such as an evaluator, has not finished with it."),
      retention(found),
    ],
    insist: tags.length + found.forks.length > 0 && "Delete it all the same",
  };
}

// `from` is the checkpoint that the alias names now, if it exists. `released` has an answer for each run.
export function ofMovingAlias(alias, entry, from, released) {
  const to = `${entry.run}@${entry.version}`;
  if (from === to) return { says: say(`${alias} names it already.`), impossible: true };
  const faults = [
    entry.has_nan && "has NaN",
    entry.damaged && "is damaged",
    entry.superseded && "is superseded",
  ].filter(Boolean);
  return {
    says: [
      some(faults, () => warn(`${to} ${listed(faults)}.`)),
      say(
        from
          ? `${alias} moves from ${from} to ${to}, and so does whatever loads or follows it. ` +
              "Retention keeps the old one for seven days, for a rollback."
          : `${alias} is made. The checkpoint that it names cannot be deleted.`,
      ),
      released.map((found) => retention({ ...found, expiring: [] })),
    ],
    insist: (faults.length > 0 || deletesAny(released)) && "Move it all the same",
  };
}

export const ofRemovingAlias = (alias, checkpoint, released) => ({
  says: [
    say(`${alias} names ${checkpoint}. Loading it by that alias will fail, and the history stays.`),
    released.map(retention),
    spared(...released),
  ],
  insist: deletesAny(released) && "Remove it all the same",
});
