// Asks before a change, and stays open with the reason if the change is refused.

import { redraw } from "../address.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";

// `foresee` gives the consequences, at first and whenever a field changes. It returns what it `says`, and may
// return `impossible`, or with `insist` the label of a box that must be ticked. Nothing is done without them.
export function confirm({ title, content, verb, danger = false, foresee, act, after = redraw }) {
  const [consequences, refusal] = [h("div.consequences", { role: "status" }), h("p.bad", { role: "alert" })];
  const go = h(danger ? "button.primary.danger" : "button.primary", verb);
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const form = h(
    "form",
    { onsubmit, oninput: ({ target }) => consequences.contains(target) || look() },
    h("h2", { id: "question" }, title),
    content,
    consequences,
    refusal,
    h("div.buttons", back, go),
  );
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);
  let looks = 0;

  async function look(refused = "") {
    const number = ++looks;
    go.disabled = true;
    refusal.textContent = refused;
    try {
      const { says, insist, impossible = false } = (await foresee?.()) ?? {};
      if (number !== looks) return;
      const box = h("input", { type: "checkbox", required: true });
      fill(consequences, says, insist && !impossible && h("label.check", box, insist));
      go.disabled = impossible;
    } catch (error) {
      if (number !== looks) return;
      const again = h("button", { type: "button", onclick: () => look() }, "Try again");
      fill(consequences, h("p", again));
      refusal.textContent = sentence(error.message);
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    try {
      await act();
      dialog.close();
      after();
    } catch (error) {
      look(sentence(error.message));
    }
  }

  fill(consequences, foresee && h("p.muted", "Asking the service what would follow…"));
  document.body.append(dialog);
  dialog.showModal();
  look();
}
