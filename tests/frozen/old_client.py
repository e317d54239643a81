"""A program that was written against 0.1.0. It runs on each release's own client."""

import os
import sys
from pathlib import Path

import numpy as np

from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention, StepRecord

name, folder = sys.argv[1], Path(sys.argv[2])
assert sys.modules["milepost"].__file__.startswith(os.environ["PYTHONPATH"])

with ExperimentRun(name, config={"lr": 0.1}, retention=Retention(keep_last=3)) as run:
    recorder, state = RemoteCheckpointRecorder(run), {"w": np.zeros(1_000_000, np.float32)}
    first = recorder.resume(state).step + 1
    for step in (first, first + 1):
        state["w"][::100] += 1
        run.log_step(StepRecord(step, 1.0, loss=0.5))
        run.log_metrics(step, {"acc": step})
        recorder.record_async(state, step=step)
    recorder.wait()
    recorder.tag(recorder.latest().version, "old")
    recorder.load_files(folder)
    assert recorder.diff(1, recorder.latest()).changed == ["w"]
    assert np.array_equal(recorder.load(tag="old")["w"], state["w"])
    assert run.analyze().passes() and run.stats().num_checkpoints == 3 and run.prune(dry_run=True)
