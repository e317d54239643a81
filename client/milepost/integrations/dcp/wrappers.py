"""Saving and loading on all ranks at once. Every rank must make the same calls, in the same order."""

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Unpack

from milepost._integration import Label, RunHandle, Selectors
from milepost.entry import CheckpointEntry
from milepost.recorder import Description, RemoteCheckpointRecorder


def save(
    state: Any, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
) -> CheckpointEntry:
    """Save the ranks' states as one entry, and return it once all of it is durable.

        dcp.save({"model": model, "optimizer": optimizer}, recorder, step=step)

    The arguments and the errors are those of `recorder.record`. If one rank raises, all do.
    """
    return RunHandle(recorder).joint_save(state, name, description)


def async_save(
    state: Any, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
) -> Future[CheckpointEntry]:
    """As `save`, but copy this rank's part and return a future. It is spooled in an outage."""
    return RunHandle(recorder).joint_save_later(state, name, description)


def async_save_files(
    folder: str | os.PathLike[str],
    recorder: RemoteCheckpointRecorder,
    name: Label = None,
    **description: Unpack[Description],
) -> Future[CheckpointEntry]:
    """As `async_save`, for the files that the ranks have written into their folders, on one disk or many."""
    return RunHandle(recorder).save_folder(Path(folder), name, description)


def load(
    state: Any,
    recorder: RemoteCheckpointRecorder,
    name: Label = None,
    *,
    strict: bool = True,
    **selectors: Unpack[Selectors],
) -> CheckpointEntry:
    """Restore the same version into every rank's `state`, in place. Unlike `resume`, it starts no attempt.

    The other arguments and the errors are those of `recorder.load`. If one rank raises, all do.
    """
    return RunHandle(recorder).joint_load(state, name, selectors, strict)
