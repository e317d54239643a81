"""Saving and resuming under Lightning Fabric, with any strategy. docs/lightning.md is the manual."""

from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from milepost._integration import Label, RunHandle, ranks, require_version
from milepost.entry import CheckpointEntry
from milepost.integrations import _folders
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun

if TYPE_CHECKING:
    from lightning.fabric import Fabric

__all__ = ["resume", "save"]

_NAME = "fabric.ckpt"


def save(
    fabric: "Fabric",
    state: dict[str, Any],
    run: ExperimentRun | RemoteCheckpointRecorder,
    name: Label = None,
    *,
    scratch: Label = None,
    **description: Unpack[Description],
) -> Future[CheckpointEntry]:
    """In place of `fabric.save`: copy the state, and upload it in the background. Every rank must call it.

        save(fabric, {"model": model, "optimizer": optimizer}, run, step=step)

    With FSDP and DeepSpeed, the strategy's own files pass through the folder `scratch`, by default the
    system's temporary one. The rest is as for `recorder.record_async`.
    """
    if not _needs_files(fabric):
        return RunHandle(run).joint_save_later(state, name, description)
    parent = ranks.world().first(lambda: _folders.parent_of(scratch))  # the strategy uses rank 0's path
    return _folders.save(
        RunHandle(run), lambda folder: fabric.save(folder / _NAME, state), parent, name, description
    )


def resume(
    fabric: "Fabric",
    state: dict[str, Any],
    run: ExperimentRun | RemoteCheckpointRecorder,
    *,
    name: Label = None,
    healthy: bool = False,
    scratch: Label = None,
) -> CheckpointEntry | None:
    """In place of `fabric.load`, and otherwise as `recorder.resume`. Every rank must call it."""
    if not _needs_files(fabric):
        return RunHandle(run).recorder.resume(state, name=name, healthy=healthy)

    def read(folder: Path) -> None:
        fabric.load(folder / _NAME, state)

    parent = ranks.world().first(lambda: _folders.parent_of(scratch))
    return _folders.resume(RunHandle(run), read, parent, name, healthy, r"fabric\.ckpt(/.*)?")


def _needs_files(fabric: "Fabric") -> bool:
    """Only these strategies can tell how their shards make up the tensors."""
    # By name, because `lightning.fabric` and `lightning_fabric` each have classes of their own.
    classes = {cls.__name__: cls for cls in type(fabric.strategy).__mro__}
    require_version(classes["Strategy"].__module__.partition(".")[0])
    return "DeepSpeedStrategy" in classes or "FSDPStrategy" in classes
