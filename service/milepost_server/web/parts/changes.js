// The buttons that change something. For a token that may only read, there are none.

import { link } from "../address.js";
import { call, url } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { attempt } from "../live.js";
import { confirm } from "./dialog.js";

function button(view, selector, label, question, attributes = {}) {
  const writes = !view.session.reads.includes(view.project);
  return writes && h(selector, { ...attributes, onclick: () => confirm(question()) }, label);
}

const named = (view, version) => `${view.project}/${view.run}@${version}`;
const route = (view, version) => view.routes.v1 + url`/checkpoints/${version}`;

export const cancelButton = (view) =>
  button(view, "button.danger", "Cancel run", () => ({
    title: `Cancel ${view.project}/${view.run}?`,
    content: h(
      "p",
      "The job hears of it within seconds, and stops if it checks ",
      h("code", "run.cancelled"),
      ". Its checkpoints stay.",
    ),
    verb: "Cancel run",
    danger: true,
    act: () => call("PATCH", view.routes.v1, { body: { state: "cancelled" } }),
  }));

export const rewindButton = (view, { version, step }, selector = "button") =>
  button(view, selector, `Rewind to checkpoint ${version}`, () => ({
    title: `Rewind to ${named(view, version)}?`,
    content: [
      h(
        "p",
        "It becomes the latest, so the job's next ",
        h("code", "resume"),
        " goes on from ",
        step == null ? "it" : `step ${count(step)}`,
        ". What came after it is superseded, not deleted, and you can rewind to that again.",
      ),
      view.state().state === "running" &&
        h(
          "p.bad",
          "The job is still running. It is told to stop, and what it still saves and logs is superseded too.",
        ),
    ],
    verb: "Rewind",
    act: () => call("POST", `${view.routes.v1}/attempts`, { body: { version } }),
  }));

export const tagButton = (view, { version }) =>
  button(view, "button", "Add a tag", () => {
    const name = h("input", { required: true, maxlength: 128, autocomplete: "off", spellcheck: "false" });
    const move = h("input", { type: "checkbox" });
    return {
      title: `Tag ${named(view, version)}`,
      content: [
        h("p", "Retention never deletes a tagged checkpoint."),
        h("label.field", "Tag", name),
        h("label.check", move, "Take it off the run's other checkpoints"),
      ],
      verb: "Tag",
      async act() {
        // A slash or a lone dot would turn the request into one for another route.
        if (!/^[\p{L}\p{N}_][\p{L}\p{N}_.,:=+-]*$/u.test(name.value.trim())) {
          throw new Error(
            "a tag has letters, digits and _ . , : = + -, and begins with a letter, digit or _",
          );
        }
        await call("PUT", route(view, version) + url`/tags/${name.value.trim()}`, {
          query: { move: move.checked },
        });
      },
    };
  });

export const untagButton = (view, { version }, tag) =>
  button(
    view,
    "button.remove",
    "×",
    () => ({
      title: `Take the tag ${tag} off ${named(view, version)}?`,
      content: h("p", "If nothing else keeps the checkpoint, retention will then delete it."),
      verb: "Remove tag",
      danger: true,
      act: () => call("DELETE", route(view, version) + url`/tags/${tag}`),
    }),
    { "aria-label": `Remove tag ${tag}` },
  );

export const deleteButton = (view, { version, tags }) =>
  button(view, "button.danger", "Delete", () => {
    const force = h("input", { type: "checkbox", required: tags.length > 0 });
    const insist = h("label.check", { hidden: !tags.length }, force, "Delete it all the same");
    const needed = h("p.bad", { hidden: true });
    const showForks = ({ forks }) => {
      needed.textContent = `Forks that have saved nothing yet must resume from it: ${forks.join(", ")}.`;
      if (forks.length) [needed.hidden, insist.hidden, force.required] = [false, false, true];
    };
    attempt(view, () => view.get(`${route(view, version)}/guards`).then(showForks));
    return {
      title: `Delete ${named(view, version)}?`,
      content: [
        h("p", "This cannot be undone."),
        tags.length > 0 && h("p.bad", `It is tagged ${tags.join(", ")}.`),
        needed,
        insist,
      ],
      verb: "Delete",
      danger: true,
      act: () =>
        call("DELETE", route(view, version), { query: { force: force.checked } }).catch((error) => {
          if (error.status === 409) insist.hidden = false;
          throw error;
        }),
      after: () => location.replace(link([view.project, view.run, "checkpoints"])),
    };
  });
