// What shows in place of an empty list: how to send the first checkpoint.

import { url } from "../api.js";
import { h } from "../dom.js";
import { command, curl, loginSnippet, serviceUrl, snippet } from "../parts/snippet.js";

const TRAINING = `    for step in range(1, 101):
        run.log_step(StepRecord(step, grad_norm=1 / step**0.5, loss=1 / step))
`;

// A run that exists may have a real curve, so nothing is logged to it.
export function welcome(project = "demo", existing = null) {
  const run = existing ?? "first";
  const python = `from milepost import ExperimentRun, RemoteCheckpointRecorder${existing ? "" : ", StepRecord"}

with ExperimentRun("${project}/${run}", url="${serviceUrl()}") as run:
${existing ? "" : TRAINING}    state = {"weights": [0.1, 0.2]}  # or {"model": model, "optimizer": optimizer}
    RemoteCheckpointRecorder(run).record(state${existing ? "" : ', step=step, metrics={"val_loss": 0.02}'})`;
  const upload = url`v1/projects/${project}/runs/${run}/checkpoints?filename=hello.txt`;
  return h(
    "section.card.padded.welcome",
    h("h2", "Send your first checkpoint"),
    h(
      "p.muted",
      "Nothing is here yet. This page will show it as soon as it arrives. ",
      `These examples save made-up data to ${project}/${run}, and need a token that may write.`,
    ),
    loginSnippet(),
    snippet("Then, from Python", python),
    snippet(
      "Or any file or folder",
      `echo hello > hello-milepost.txt\n${command(`push hello-milepost.txt ${project}/${run}`)}`,
    ),
    snippet(
      "Or with nothing but curl; a file is -T FILE -X POST",
      curl("-sS --fail-with-body --data-binary hello", upload),
    ),
  );
}
