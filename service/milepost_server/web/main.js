// Signs the visitor in, and shows the page that the address names.

import { here, redraw, remember } from "./address.js";
import { Problem, call } from "./api.js";
import { fill, h } from "./dom.js";
import { sentence } from "./format.js";
import { forgetTroubles, isOutage } from "./live.js";
import { aliasesPage } from "./pages/aliases.js";
import { auditPage } from "./pages/audit.js";
import { bestPage } from "./pages/best.js";
import { overlayPage } from "./pages/overlay.js";
import { projectsPage } from "./pages/projects.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { signIn, signInPage } from "./pages/sign-in.js";
import { tokensPage } from "./pages/tokens.js";
import { webhooksPage } from "./pages/webhooks.js";
import { forgetAdminToken } from "./parts/admin.js";
import { showAccount, showPlace } from "./parts/header.js";

// No run's name begins with an @.
const PROJECT_PAGES = new Map([
  ["@overlay", overlayPage],
  ["@best", bestPage],
  ["@aliases", aliasesPage],
  ["@webhooks", webhooksPage],
  ["@tokens", tokensPage],
  ["@audit", auditPage],
]);

const main = document.querySelector("main");
let leaving = new AbortController();
// Null when signed out.
let session = null;

// `refusal` is why a session has ended, or null if the visitor ended it.
async function show(refusal) {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  try {
    if (refusal === undefined) await authenticate();
  } catch (error) {
    refusal = error.message;
  }
  if (signal.aborted) return;
  const { parts, query } = here();
  const get = (path, query) => call("GET", path, { query, signal });
  const view = { main, signal, get, session, query, project: parts[0], run: parts[1], rest: parts.slice(2) };
  document.querySelector("dialog")?.close();
  forgetTroubles();
  main.replaceChildren();
  main.focus({ preventScroll: true });
  showAccount(session);
  showPlace(session ? parts : []);
  try {
    await pageFor(view)(view, refusal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return signOut(error.message);
    if (!("status" in error)) console.error(error);
    // What the page had begun to follow would fail alike, and say so a second time.
    leaving.abort();
    forgetTroubles();
    const again = h("button", { onclick: redraw }, "Try again");
    const title = error.status === 404 ? "Not found" : "This page cannot be shown";
    fill(main, h("section.card.alone", h("h1", title), h("p", sentence(error.message)), again));
    const failed = leaving;
    if (isOutage(error)) setTimeout(() => leaving === failed && redraw(), 3000);
  }
}

async function authenticate() {
  const ticket = here().query.get("ticket");
  if (ticket) remember({ ticket: null });
  session ??= await call("GET", "ui/session");
  if (!ticket) return;
  await signIn({ ticket });
  forgetAdminToken();
  session = await call("GET", "ui/session");
}

function pageFor({ session, project, run }) {
  if (!session) return signInPage;
  if (!project) return projectsPage;
  if (!run) return runsPage;
  if (!run.startsWith("@")) return runPage;
  if (!PROJECT_PAGES.has(run)) throw new Problem("there is no such page", 404);
  return PROJECT_PAGES.get(run);
}

function signOut(reason) {
  session = null;
  forgetAdminToken();
  show(reason);
}

addEventListener("hashchange", () => show());
addEventListener("signedout", (event) => signOut(event.detail));
show();
