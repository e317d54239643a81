// Code to copy. Each snippet names the service, so that it runs as pasted on any machine that has a token.

import { url } from "../api.js";
import { h } from "../dom.js";

export const serviceUrl = () => (location.origin + location.pathname).replace(/\/$/, "");

export const quoted = (text) => (/^[\w/:.,@=+-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`);

export const command = (words) => `MILEPOST_URL=${quoted(serviceUrl())} milepost ${words}`;

// curl cannot read a saved login. This is one command, so that `read` does not take a pasted line for the token.
export const curl = (options, path) =>
  `{ [ -n "$MILEPOST_TOKEN" ] || { printf 'Token: ' && read -rs MILEPOST_TOKEN; }; } &&
curl -H "Authorization: Bearer $MILEPOST_TOKEN" ${options} \\
  ${quoted(`${serviceUrl()}/${path}`)}`;

export const loginSnippet = () =>
  snippet(
    "Log in once, unless MILEPOST_TOKEN is set or you started the service on this machine",
    `milepost login ${quoted(serviceUrl())}`,
  );

// A visitor neither takes the run from its job nor ends it.
export function stepSnippets({ project, run }) {
  const python = `from milepost import ExperimentRun, StepRecord

with ExperimentRun("${project}/${run}", url="${serviceUrl()}", mode="attach") as run:
    for step in range(1, 101):
        run.log_step(StepRecord(step, grad_norm=1 / step**0.5, loss=1 / step))
        run.log_metrics(step, {"val/accuracy": 1 - 1 / step})`;
  return [
    loginSnippet(),
    snippet("This logs made-up values to the run. Copy its calls into your loop", python),
  ];
}

// Only a record can be loaded as objects. A checkpoint of any `kind` can be downloaded.
export function loadSnippets({ project, run }, version, kind) {
  const reference = `${project}/${run}@${version}`;
  const load = kind === "record" ? "state = milepost.load" : "folder = milepost.download";
  const download = url`v1/projects/${project}/runs/${run}/checkpoints/${version}/download`;
  return [
    loginSnippet(),
    snippet("Load it in Python", `import milepost\n\n${load}("${reference}", url="${serviceUrl()}")`),
    snippet(
      "Or write its files to a folder",
      command(`pull ${quoted(reference)} ${quoted(`${run}-${version}`)}`),
    ),
    snippet("Or with nothing but curl", curl("-fOJ", download)),
  ];
}

export function snippet(title, text) {
  const code = h("pre", { tabindex: 0 }, text);
  const button = h("button.quiet", { "aria-label": `Copy: ${title}`, onclick: copy }, "Copy");

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that is not on TLS or loopback has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }

  return h("figure.snippet", h("figcaption", title, button), code);
}
