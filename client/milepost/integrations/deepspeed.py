"""Saving and resuming a DeepSpeed engine. docs/distributed.md is the manual."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, Unpack

from milepost._integration import Label, RunHandle
from milepost.entry import CheckpointEntry
from milepost.errors import DeserializeError
from milepost.integrations import _folders
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun

__all__ = ["resume", "save_checkpoint"]

# The same in every save, so that each file follows its namesake and can be stored as a difference from it.
_TAG = "checkpoint"


def save_checkpoint(
    engine: Any,
    run: ExperimentRun | RemoteCheckpointRecorder,
    name: Label = None,
    *,
    client_state: dict[str, Any] | None = None,
    scratch: Label = None,
    **description: Unpack[Description],
) -> Future[CheckpointEntry]:
    """Call `engine.save_checkpoint`, copy what it writes, and upload that in the background.

        save_checkpoint(engine, run, client_state={"epoch": epoch})

    Every rank must call it. `step` defaults to the engine's. The files pass through the folder `scratch`, by
    default the system's temporary one. The rest is as for `recorder.record_async`.
    """

    def write(folder: Path) -> None:
        engine.save_checkpoint(str(folder), _TAG, client_state or {})

    description.setdefault("step", engine.global_steps)
    return _folders.save(RunHandle(run), write, scratch, name, description)


def resume(
    engine: Any,
    run: ExperimentRun | RemoteCheckpointRecorder,
    *,
    client_state: dict[str, Any] | None = None,
    name: Label = None,
    healthy: bool = False,
    scratch: Label = None,
) -> CheckpointEntry | None:
    """As `recorder.resume`, by way of `engine.load_checkpoint`. Every rank must call it.

    The keys of `client_state` get their values back. With another number of ranks than saved the checkpoint,
    it raises `DeserializeError`.
    """

    def read(folder: Path) -> None:
        path, saved = engine.load_checkpoint(str(folder))
        if path is None:
            raise DeserializeError("DeepSpeed finds no checkpoint for this engine among the files")
        if missing := (client_state or {}).keys() - saved.keys():
            raise DeserializeError(
                f"the checkpoint's client_state lacks {', '.join(sorted(map(repr, missing)))}"
            )
        if client_state:
            client_state.update({key: saved[key] for key in client_state})

    return _folders.resume(RunHandle(run), read, scratch, name, healthy, "latest")
