// Changes that need the admin role. A session never has it, so they are made with the token itself.

import { redraw } from "../address.js";
import { call } from "../api.js";
import { h } from "../dom.js";
import { confirm } from "./dialog.js";
import { snippet } from "./snippet.js";

// Only here, so that it is gone when the page is closed or loaded again.
let token = null;

export function forgetAdminToken() {
  token = null;
}

// As `confirm`, but `act` gets the function to call the service with. It may return a secret to show once,
// as its `title` and `text`.
export function confirmAsAdmin({ content, act, ...question }) {
  const typed = h("input", {
    type: "password",
    required: !token,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  });
  const asking = h(
    "label.field",
    { hidden: Boolean(token) },
    "Admin token",
    typed,
    h("small.muted", "This page keeps it in memory until you close or reload it."),
  );
  let secret;

  async function callAsAdmin(method, path, body) {
    token ??= typed.value.trim();
    try {
      return await call(method, path, { body, token });
    } catch (error) {
      if (typed.required || [401, 403].includes(error.status)) {
        [token, asking.hidden, typed.required] = [null, false, true];
      }
      throw error;
    }
  }

  confirm({
    ...question,
    content: [content, asking],
    async act() {
      secret = await act(callAsAdmin);
    },
    after: () => (secret ? reveal(secret) : redraw()),
  });
}

function reveal({ title, text }) {
  const content = h(
    "div.padded",
    h("h2", "Copy it now"),
    h("p", "The dashboard will not show it again."),
    snippet(title, text),
    h("div.buttons", h("button.primary", { onclick: () => dialog.close() }, "Done")),
  );
  const dialog = h("dialog.secret", { "aria-label": title, onclose: () => dialog.remove() }, content);
  document.body.append(dialog);
  dialog.showModal();
}
