// The tokens that reach a project.

import { url } from "../api.js";
import { h } from "../dom.js";
import { moment } from "../format.js";
import { confirmAsAdmin } from "../parts/admin.js";
import { when } from "../parts/cells.js";
import { select, textBox } from "../parts/controls.js";
import { projectFrame } from "../parts/header.js";
import { listing } from "../parts/listing.js";

const ROLES = [
  ["read", "read: look and load"],
  ["write", "write: also save, tag, promote and delete checkpoints"],
  ["admin", "admin: also manage tokens and webhooks, and delete runs"],
];

const isValid = (token) => token.revoked_at == null && !token.expired;

function status(token) {
  if (!isValid(token)) return token.revoked_at == null ? "expired" : "revoked";
  return token.expires_at == null ? "valid" : `valid until ${moment(token.expires_at)}`;
}

export async function tokensPage(view) {
  const { project } = view;
  const revoking = (token) =>
    isValid(token) &&
    h(
      "button.danger",
      { "aria-label": `Revoke ${token.name ?? token.id}`, onclick: () => revoke(project, token) },
      "Revoke",
    );
  const list = await listing(view, url`ui/projects/${project}/tokens`, {
    noun: "token",
    sort: "-created_at",
    text: (token) => [token.name, token.id, token.role, status(token)].join(" "),
    dim: (token) => !isValid(token),
    tools: h("button.primary.last", { onclick: () => create(project) }, "New token"),
    columns: (tokens) => [
      { key: "name", title: "Name", cell: (token) => h("span.name", token.name ?? "unnamed") },
      { key: "id", title: "Id", cell: (token) => h("code", token.id) },
      { key: "role", title: "Role" },
      tokens.some((token) => token.project !== project) && { key: "project", title: "Belongs to" },
      { key: "status", title: "Status", value: status },
      { key: "created_at", title: "Created", numeric: true, cell: (token) => when(token.created_at) },
      { heading: h("span.hidden", "Actions"), cell: (token) => h("div.buttons", revoking(token)) },
    ],
  });
  projectFrame(view, list);
}

function create(project) {
  const [name, role] = [textBox({ required: true, maxlength: 1024 }), select("Role", ROLES)];
  const days = h("input", { type: "number", min: 1, placeholder: "never" });
  confirmAsAdmin({
    title: `New token for ${project}`,
    content: [
      h("label.field", "Name", name),
      h("label.field", "Role", role),
      h("label.field", "Days until it expires", days),
    ],
    verb: "Create",
    async act(call) {
      const body = { name: name.value.trim(), role: role.value, expires_in_secs: days.value * 86400 || null };
      return {
        title: "The token",
        text: (await call("POST", url`v1/projects/${project}/tokens`, body)).token,
      };
    },
  });
}

function revoke(project, token) {
  const effect =
    token.project === project
      ? "Jobs, servers and sessions that use it are refused at once, in every project. This cannot be undone."
      : `It belongs to ${token.project}, and loses only its role in ${project}.`;
  confirmAsAdmin({
    title: `Revoke ${token.name ?? token.id}?`,
    content: h("p", effect),
    verb: "Revoke",
    danger: true,
    act: (call) => call("DELETE", url`v1/projects/${project}/tokens/${token.id}`),
  });
}
