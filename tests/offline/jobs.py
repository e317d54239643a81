"""A job that knows nothing of modes, and what tests do with it. As a script, it kills itself in a save."""

import os
import signal
import sys

import numpy as np
from typer.testing import CliRunner

from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention, StepRecord
from milepost.cli.main import app


def state_at(step, size=1000):
    return {"w": np.random.default_rng(step).random(size, np.float32)}


def train(recorder, last, saves_every=2, mark=1.0):
    """Goes on from the latest checkpoint. `mark` is the gradient norm, which tells the jobs apart."""
    entry = recorder.resume(state := state_at(0))
    done = entry.step if entry else 0
    assert np.array_equal(state["w"], state_at(done)["w"])
    for step in range(done + 1, last + 1):
        recorder.run.log_step(StepRecord(step, mark, loss=1 / step))
        recorder.run.log_metrics(step, {"mark": mark})
        if step % saves_every == 0:
            recorder.record_async(state_at(step), step=step)
    recorder.wait()
    recorder.run.flush()
    return done


def sync(*arguments, exits=0):
    result = CliRunner().invoke(app, ["sync", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result.output


def steps(recorder, **filters):
    return [entry.step for entry in recorder.entries(**filters)]


def marks(run):
    return [record.grad_norm for record in run.steps()]


if __name__ == "__main__":
    name, last, mark = sys.argv[1:]
    run = ExperimentRun(name, config={"lr": 0.1}, retention=Retention(keep_last=2))
    train(recorder := RemoteCheckpointRecorder(run), int(last), mark=float(mark))
    recorder.record_async(state_at(99, 30_000_000), step=99)
    os.kill(os.getpid(), signal.SIGKILL)
