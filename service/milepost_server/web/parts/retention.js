// A run's retention in words: its rules, and why it keeps each checkpoint.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, exact } from "../format.js";
import { waiting } from "./cells.js";

export async function verdicts({ routes, signal }) {
  const { items } = await call("POST", `${routes.v1}/prune`, { body: { dry_run: true }, signal });
  return new Map(items.map((verdict) => [verdict.version, verdict]));
}

export function reasons(verdict) {
  if (!verdict) return waiting();
  const text = verdict.reasons.join("; ");
  return verdict.keep ? text : h("span.bad", `will be deleted: ${text}`);
}

export function rules({ keep_last, keep_best, metric, mode, keep_every_steps, keep_within_secs }) {
  const kept = [
    keep_last && `the last ${count(keep_last)}`,
    keep_best && `the best ${count(keep_best)} by ${mode === "min" ? "lowest" : "highest"} ${metric}`,
    keep_every_steps && `one every ${count(keep_every_steps)} steps`,
    keep_within_secs != null && `those of the last ${exact(keep_within_secs)} seconds`,
  ].filter(Boolean);
  return `Retention keeps ${kept.length ? new Intl.ListFormat("en").format([...kept, "all that have a tag or an alias"]) : "everything"}.`;
}
