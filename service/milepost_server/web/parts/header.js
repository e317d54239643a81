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

const TABS = { "": "Runs", "@best": "Best checkpoints", "@aliases": "Aliases" };
const ADMIN_TABS = { "@webhooks": "Webhooks", "@tokens": "Tokens", "@audit": "Audit log" };

export const mayWrite = ({ session, project }) => !session.reads.includes(project);

// Fills the page with the project's name, its tabs and this content.
export function projectFrame({ main, session, project, run = "" }, ...content) {
  const oversees = session.oversees?.includes(project) ?? true;
  const tab = ([part, name]) =>
    h("a", { href: link([project, part].filter(Boolean)), "aria-current": part === run && "page" }, name);
  const tabs = Object.entries({ ...TABS, ...(oversees && ADMIN_TABS) }).map(tab);
  fill(
    main,
    h("div.title", h("h1", project)),
    h("nav.tabs.project", { "aria-label": "Project" }, tabs),
    content,
  );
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
