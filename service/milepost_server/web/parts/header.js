// The bar at the top: where the visitor is, and what they may do.

import { link } from "../address.js";
import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { attempt } from "../live.js";

export function showPlace(parts) {
  const names = parts.slice(0, 2).map((part) => part.replace("@", ""));
  const crumb = (name, index) =>
    parts[index] === name ? h("a", { href: link(parts.slice(0, index + 1)) }, name) : h("span", name);
  fill(document.getElementById("crumbs"), names.map(crumb));
  document.title = [...names.toReversed(), "Milepost"].join(" · ");
}

export function showAccount(session) {
  const signOut = () => attempt(new AbortController(), endSession);
  fill(
    document.getElementById("account"),
    session && [
      !session.writes && h("span.badge", "read only"),
      h("button.quiet", { onclick: signOut }, "Sign out"),
    ],
  );
}

async function endSession() {
  await call("DELETE", "ui/session", { query: { path: location.pathname } });
  dispatchEvent(new CustomEvent("signedout"));
}
