// What shows in place of an empty list: how to send the first checkpoint.

import { h } from "../dom.js";
import { serviceUrl, snippet } from "../parts/snippet.js";

export function welcome(project = "demo", run = "first") {
  const python = `from milepost import ExperimentRun, RemoteCheckpointRecorder

with ExperimentRun("${project}/${run}") as run:
    state = {"weights": [0.1, 0.2]}  # or {"model": model, "optimizer": optimizer}
    RemoteCheckpointRecorder(run).record(state, step=1)`;
  const curl = `curl --fail-with-body -H "Authorization: Bearer $MILEPOST_TOKEN" -X POST -T model.safetensors \\
  "${serviceUrl()}/v1/projects/${project}/runs/${run}/checkpoints?filename=model.safetensors&step=1"`;
  return h(
    "section.card.padded.welcome",
    h("h2", "Send your first checkpoint"),
    h("p.muted", "Nothing is here yet. This page will show it as soon as it arrives."),
    snippet(
      "Unless the service runs on your machine and account, log in once",
      `milepost login ${serviceUrl()}`,
    ),
    snippet("Then, from Python", python),
    snippet("Or any file or folder", `milepost push model.safetensors ${project}/${run} --step 1`),
    snippet("Or with nothing but curl", curl),
  );
}
