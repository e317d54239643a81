"""Saving and resuming all that an `Accelerator` has prepared. docs/distributed.md is the manual."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, Unpack

from milepost._integration import Label, RunHandle
from milepost.entry import CheckpointEntry
from milepost.integrations import _folders
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun

__all__ = ["resume", "save_state"]


def save_state(
    accelerator: Any,
    run: ExperimentRun | RemoteCheckpointRecorder,
    name: Label = None,
    *,
    scratch: Label = None,
    **description: Unpack[Description],
) -> Future[CheckpointEntry]:
    """Call `accelerator.save_state`, copy what it writes, and upload that in the background.

        save_state(accelerator, run, step=step)

    Every rank must call it. The files pass through the folder `scratch`, by default the system's temporary
    one. The other arguments and the errors are those of `recorder.record_async`.
    """

    def write(folder: Path) -> Path:
        return Path(accelerator.save_state(str(folder)))  # with automatic naming, it picks another

    return _folders.save(RunHandle(run), write, scratch, name, description)


def resume(
    accelerator: Any,
    run: ExperimentRun | RemoteCheckpointRecorder,
    *,
    name: Label = None,
    healthy: bool = False,
    scratch: Label = None,
) -> CheckpointEntry | None:
    """As `recorder.resume`, by way of `accelerator.load_state`. Every rank must call it, after `prepare`."""

    def read(folder: Path) -> None:
        accelerator.load_state(str(folder))

    return _folders.resume(RunHandle(run), read, scratch, name, healthy, r"random_states_0\.pkl")
