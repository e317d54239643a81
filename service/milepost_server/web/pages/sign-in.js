// Asks for a token. It goes to the service once, and the page keeps nothing of it.

import { redraw } from "../address.js";
import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";

export const signIn = (proof) =>
  call("POST", "ui/session", { query: { path: location.pathname }, body: proof });

export function signInPage({ main }, refusal) {
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const problem = h("p.bad", { role: "alert" }, refusal && sentence(refusal));

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn({ token: token.value });
      if (!(await call("GET", "ui/session")))
        throw new Error("the browser did not keep the cookie; allow cookies for this site");
      redraw();
    } catch (error) {
      problem.textContent = sentence(error.message);
    }
  }

  fill(
    main,
    h(
      "form.card.alone",
      { onsubmit },
      h("h1", "Sign in"),
      h("label.field", "Token", token),
      problem,
      h("button.primary", "Sign in"),
      h(
        "p.muted",
        "Or run ",
        h("code", "milepost ui"),
        ", which opens this page signed in. An admin can make you a token with ",
        h("code", "milepost token create"),
        ".",
      ),
    ),
  );
  token.focus();
}
