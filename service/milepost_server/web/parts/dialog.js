// Asks before a change, and stays open with the reason if the change is refused.

import { redraw } from "../address.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";

export function confirm({ title, content, verb, danger = false, act, after = redraw }) {
  const refusal = h("p.bad", { role: "alert" });
  const go = h(danger ? "button.primary.danger" : "button.primary", verb);
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "question" }, title),
    content,
    refusal,
    h("div.buttons", back, go),
  );
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);

  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    try {
      await act();
      dialog.close();
      after();
    } catch (error) {
      refusal.textContent = sentence(error.message);
      go.disabled = false;
    }
  }

  document.body.append(dialog);
  dialog.showModal();
}
