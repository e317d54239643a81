// The buttons that change something. For a token that may only read, there are none.

import { link } from "../address.js";
import { call, everything, runRoutes, url } from "../api.js";
import { h } from "../dom.js";
import * as consequences from "./consequences.js";
import { confirm } from "./dialog.js";
import { forksOf, parseReference } from "./lineage.js";

function button(view, selector, label, question, attributes = {}) {
  const writes = !view.session.reads.includes(view.project);
  return writes && h(selector, { ...attributes, onclick: () => confirm(question()) }, label);
}

const named = (view, version) => `${view.project}/${view.run}@${version}`;
const route = (view, version) => view.routes.v1 + url`/checkpoints/${version}`;
const ask = (view, version, what, query) =>
  view.get(`${view.routes.ui}/checkpoints/${version}/${what}`, query);

function nameField(attributes) {
  const input = h("input", {
    required: true,
    maxlength: 128,
    autocomplete: "off",
    spellcheck: "false",
    ...attributes,
  });
  return [input, () => input.value.trim()];
}

// A slash or a lone dot would turn the request into one for another route.
const isName = (text) => /^[\p{L}\p{N}_][\p{L}\p{N}_.,:=+-]*$/u.test(text);

const misnamed = (text, what) => ({
  says:
    text !== "" &&
    h("p.bad", `${what} has letters, digits and _ . , : = + -, and begins with a letter, digit or _.`),
  impossible: true,
});

export const cancelButton = (view) =>
  button(view, "button.danger", "Cancel run", () => ({
    title: `Cancel ${view.project}/${view.run}?`,
    foresee: async () => consequences.ofCancelling(await view.get(`${view.routes.ui}/if-cancelled`)),
    verb: "Cancel run",
    danger: true,
    act: () => call("PATCH", view.routes.v1, { body: { state: "cancelled" } }),
  }));

export const rewindButton = (view, entry, selector = "button") =>
  button(view, selector, `Rewind to checkpoint ${entry.version}`, () => ({
    title: `Rewind to ${named(view, entry.version)}?`,
    foresee: async () => consequences.ofRewind(entry, await ask(view, entry.version, "if-rewound")),
    verb: "Rewind",
    act: () => call("POST", `${view.routes.v1}/attempts`, { body: { version: entry.version } }),
  }));

export const tagButton = (view, { version }) =>
  button(view, "button", "Add a tag", () => {
    const [input, tag] = nameField();
    const move = h("input", { type: "checkbox" });
    return {
      title: `Tag ${named(view, version)}`,
      content: [
        h("p", "Retention never deletes a tagged checkpoint."),
        h("label.field", "Tag", input),
        h("label.check", move, "Take it off the run's other checkpoints"),
      ],
      async foresee() {
        if (!isName(tag())) return misnamed(tag(), "A tag");
        if (move.checked)
          return consequences.ofMovingTag(await ask(view, version, "if-tag-moved", { tag: tag() }));
      },
      verb: "Tag",
      act: () => call("PUT", route(view, version) + url`/tags/${tag()}`, { query: { move: move.checked } }),
    };
  });

export const untagButton = (view, { version }, tag) =>
  button(
    view,
    "button.remove",
    "×",
    () => ({
      title: `Take the tag ${tag} off ${named(view, version)}?`,
      foresee: async () => consequences.ofUntagging(await ask(view, version, "if-untagged", { tag })),
      verb: "Remove tag",
      danger: true,
      act: () => call("DELETE", route(view, version) + url`/tags/${tag}`),
    }),
    { "aria-label": `Remove tag ${tag}` },
  );

export const deleteButton = (view, { version }) =>
  button(view, "button.danger", "Delete", () => {
    // Without force, the service refuses if a tag or a fork has come since the dialog asked.
    let force = false;
    return {
      title: `Delete ${named(view, version)}?`,
      async foresee() {
        const [found, freed, forks] = await Promise.all([
          ask(view, version, "if-deleted"),
          view.get(`${view.routes.ui}/freed`, { version }),
          forksOf(view, version),
        ]);
        force = found.tags.length + found.forks.length > 0;
        return consequences.ofDelete(view.project, found, freed[version], forks);
      },
      verb: "Delete",
      danger: true,
      act: () => call("DELETE", route(view, version), { query: { force } }),
      after: () => location.replace(link([view.project, view.run, "checkpoints"])),
    };
  });

const aliasRoute = (root, project, name) => root + url`/projects/${project}/aliases/${name}`;

// Each change to an alias says where it expects the alias, so that none undoes what somebody did meanwhile.
async function foreseeMove({ get }, name, from, to) {
  const [project, run, version] = parseReference(to);
  const [entry, released] = await Promise.all([
    get(`${runRoutes(project, run).v1}/checkpoints/${version}`, { tensor_names: false }),
    from ? get(`${aliasRoute("ui", project, name)}/if-changed`, { to }) : [],
  ]);
  return consequences.ofMovingAlias(`${project}@${name}`, entry, from, released);
}

// `reference` is such as `project/run@12`.
export const promoteButton = (view, reference) =>
  button(view, "button", "Promote", () => {
    const [input, name] = nameField({ list: "alias-names", placeholder: "production" });
    const suggestions = h("datalist", { id: "alias-names" });
    const [project] = parseReference(reference);
    let [opened, expected] = [null, null];

    async function open() {
      const aliases = await everything(view.get, url`v1/projects/${project}/aliases`);
      suggestions.replaceChildren(...aliases.map((alias) => h("option", { value: alias.name })));
      return aliases;
    }

    function reopen(error) {
      opened = null;
      throw error;
    }

    return {
      title: `Promote ${reference}`,
      content: [h("label.field", "Alias", input), suggestions],
      async foresee() {
        opened ??= open().catch(reopen);
        const aliases = await opened;
        if (!isName(name())) return misnamed(name(), "An alias");
        const from = aliases.find((alias) => alias.name === name())?.checkpoint;
        expected = from ?? "none";
        return foreseeMove(view, name(), from, reference);
      },
      verb: "Promote",
      act: () =>
        call("PUT", aliasRoute("v1", project, name()), { body: { checkpoint: reference, expected } }).catch(
          reopen,
        ),
    };
  });

export function rollbackButton(view, name) {
  const path = aliasRoute("v1", view.project, name);
  let last;
  const question = () => ({
    title: `Roll back ${view.project}@${name}?`,
    async foresee() {
      last = (await everything(view.get, `${path}/history`)).at(-1);
      if (last.previous) return foreseeMove(view, name, last.checkpoint, last.previous);
      return { says: h("p", "It named no checkpoint before its last move."), impossible: true };
    },
    verb: "Roll back",
    act: () => call("PUT", path, { body: { rollback: true, expected: last.checkpoint ?? "none" } }),
  });
  return button(view, "button", "Roll back", question, { "aria-label": `Roll back ${name}` });
}

export function removeAliasButton(view, name) {
  const path = aliasRoute("v1", view.project, name);
  let expected;
  const question = () => ({
    title: `Remove ${view.project}@${name}?`,
    async foresee() {
      ({ checkpoint: expected } = await view.get(path));
      const released = await view.get(`${aliasRoute("ui", view.project, name)}/if-changed`);
      return consequences.ofRemovingAlias(`${view.project}@${name}`, expected, released);
    },
    verb: "Remove",
    danger: true,
    act: () => call("DELETE", path, { query: { expected } }),
  });
  return button(view, "button.danger", "Remove", question, { "aria-label": `Remove ${name}` });
}

export const annotateButton = (view) =>
  button(view, "button", "Edit labels and notes", () => {
    let { labels, notes } = view.state();
    const [labelField, noteField] = [
      h("textarea", { rows: 3 }, labels.join("\n")),
      h("textarea", { rows: 6 }, notes),
    ];

    // Only what was edited is sent, so that a colleague's edits meanwhile stay.
    async function act() {
      const typed = labelField.value.split("\n").map((line) => (labels.includes(line) ? line : line.trim()));
      const body = {
        add_labels: typed.filter((label) => label && !labels.includes(label)),
        remove_labels: labels.filter((label) => !typed.includes(label)),
      };
      if (noteField.value !== noteField.defaultValue.replace(/\r\n?/g, "\n")) {
        const seen = notes;
        ({ notes } = await view.get(view.routes.v1));
        if (notes !== seen)
          throw new Error(`the notes have meanwhile become “${notes}”. Save again to replace them`);
        body.notes = noteField.value;
      }
      await call("PATCH", view.routes.v1, { body });
    }

    return {
      title: `Labels and notes of ${view.project}/${view.run}`,
      content: [h("label.field", "Labels, one to a line", labelField), h("label.field", "Notes", noteField)],
      verb: "Save",
      act,
    };
  });
