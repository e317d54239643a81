"""The plugin through which Lightning saves, loads and removes checkpoints."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from milepost._integration import RunHandle, is_storable
from milepost.entry import reference
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost.integrations.lightning.paths import Paths
from milepost.integrations.lightning.scores import Scores
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry

SCHEME = "milepost://"
# Files that Lightning writes, reads back and removes within one call. They are no part of the run.
_SCRATCH = (".lr_find_", ".scale_batch_size_", ".temp.ckpt")


class PluginState:
    """What the plugin shares with the hooks that tie it to a Trainer."""

    def __init__(self, handle: RunHandle) -> None:
        self.handle, self.paths, self.scores = handle, Paths(handle), Scores()
        # The entry last loaded for each path, and the path that all ranks are about to resume from.
        self.loaded: dict[str, Entry] = {}
        self.agreed: dict[str, str] = {}

    def settle(self) -> None:
        self.handle.recorder.wait()
        self.paths.sweep()

    def describe(self, checkpoint: Mapping[str, Any], path: str | Path) -> Description:
        return Description(
            step=checkpoint.get("global_step"),
            metrics=self.scores.of(checkpoint, os.fspath(path)),
            metadata=self.paths.describe(os.path.abspath(path), resumable="optimizer_states" in checkpoint),
        )

    def source(self, path: str) -> str | None:
        self.handle.recorder.wait()
        path = self.agreed.pop(path, path)
        if path.startswith(SCHEME):
            return path.removeprefix(SCHEME)
        entry = self.paths.find(path)
        return reference(entry) if entry else None


class MilepostCheckpointIO(CheckpointIO):
    """Saves each checkpoint as a record, in the background. `fit` returns once all are stored."""

    def __init__(self, run: ExperimentRun | RemoteCheckpointRecorder) -> None:
        self.state = PluginState(RunHandle(run))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidRequest("MilepostCheckpointIO takes no storage_options")
        if is_scratch(path):
            TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        description = self.state.describe(checkpoint, path)
        save = self.state.handle.recorder.record_async(
            storable(checkpoint), os.path.basename(path), **description
        )
        self.state.paths.write(os.path.abspath(path), save)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`path` is one that was saved to, its file name alone, or such as `milepost://project/run@12`."""
        path = os.fspath(path)
        self.state.loaded.pop(path, None)
        together = path in self.state.agreed
        if not is_scratch(path) and (source := self.state.source(path)):
            if not isinstance(map_location, str | torch.device | None):
                raise InvalidRequest(f"map_location must be a device, not {map_location!r}")
            checkpoint, self.state.loaded[path] = self.state.handle.load(
                source, together=together, device=map_location
            )
            return dict(checkpoint)
        if not os.path.isfile(path):
            raise CheckpointNotFound(
                f"{self.state.handle.run.name} has no checkpoint that was saved as {path}, and it is not a "
                "file. To resume, pass ckpt_path=resume_path(trainer)"
            )
        location: Any = map_location or "cpu"
        options = {} if weights_only is None else {"weights_only": weights_only}  # Lightning 2.5 has none
        return TorchCheckpointIO().load_checkpoint(path, location, **options)

    def remove_checkpoint(self, path: str | Path) -> None:
        if is_scratch(path):
            TorchCheckpointIO().remove_checkpoint(path)
            self.state.handle.rejoin()  # this is the first that a parent hears when its ranks have ended
        else:
            self.state.paths.remove(os.path.abspath(path))

    def teardown(self) -> None:
        if sys.exception() is None:  # or else this would hide the error; ending the run waits then
            self.state.settle()


def is_scratch(path: str | Path) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)


def storable(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _storable(value) if _is_hparams(key) else value for key, value in checkpoint.items()}


def _is_hparams(key: object) -> bool:
    return key in ("hyper_parameters", "datamodule_hyper_parameters")


def _storable(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Resuming does not read hyperparameters, so one that only pickle could save may become text."""
    return {
        name: value if is_storable(value) else wire.plain(value, name, other=repr)
        for name, value in hparams.items()
    }
