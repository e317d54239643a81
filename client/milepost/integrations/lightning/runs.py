"""Runs that are given by name, as in a LightningCLI config, where no `with` block can end them."""

import atexit
import os

from milepost._integration import RunHandle
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun

# The logger and the plugin must share one opening of a run, or they would be two jobs.
_opened: dict[tuple[str, str | None], ExperimentRun] = {}
_failures: dict[ExperimentRun, BaseException] = {}


def handle_of(run: str | ExperimentRun | RemoteCheckpointRecorder) -> RunHandle:
    if not isinstance(run, str):
        return RunHandle(run)
    if (key := (run, os.environ.get("MILEPOST_URL"))) not in _opened:
        _opened[key] = ExperimentRun(run)
    return RunHandle(_opened[key])


def note_outcome(run: ExperimentRun, error: BaseException | None) -> None:
    """A run ends with its process, which cannot see an error that Lightning has turned into `sys.exit`."""
    _failures.pop(run, None)
    if error is not None and run in _opened.values():
        _failures[run] = error
        atexit.unregister(_end_failed)
        atexit.register(_end_failed)  # last, so that it comes before the run's own


def _end_failed() -> None:
    for run, error in _failures.items():
        run.__exit__(type(error), error, None)
