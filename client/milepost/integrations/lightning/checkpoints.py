"""The plugin through which Lightning saves, loads and removes checkpoints."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from milepost._catalog import locate
from milepost._load import driver as loading
from milepost._state.capture.snapshot import snapshot
from milepost.entry import reference
from milepost.errors import CheckpointNotFound, InvalidRequest, UnsupportedRecord
from milepost.integrations._arguments import as_recorder
from milepost.integrations.lightning.paths import Paths
from milepost.integrations.lightning.scores import Scores
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry

SCHEME = "milepost://"
# Files that Lightning writes, reads back and removes within one call. They are no part of the run.
_SCRATCH = (".lr_find_", ".scale_batch_size_", ".temp.ckpt")


class MilepostCheckpointIO(CheckpointIO):
    """Saves each checkpoint as a record, in the background. `fit` returns once all are stored."""

    def __init__(self, run: ExperimentRun | RemoteCheckpointRecorder) -> None:
        self._recorder = as_recorder(run)
        self._connection = self._recorder._connection
        self._paths = Paths(self._connection)
        # The entry last loaded for each path, and the paths that stand for rank 0's choice.
        self._loaded: dict[str, Entry] = {}
        self._agreed: dict[str, str] = {}
        self._scores = Scores()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidRequest("MilepostCheckpointIO takes no storage_options")
        if _is_scratch(path):
            TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        metrics, path = self._scores.of(checkpoint, os.fspath(path)), os.path.abspath(path)
        save = self._recorder.record_async(
            {key: _storable(value) if _is_hparams(key) else value for key, value in checkpoint.items()},
            os.path.basename(path),
            step=checkpoint.get("global_step"),
            metrics=metrics,
            metadata=self._paths.describe(path, resumable="optimizer_states" in checkpoint),
        )
        self._paths.write(path, save)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`path` is one that was saved to, its file name alone, or such as `milepost://project/run@12`."""
        path = os.fspath(path)
        self._loaded.pop(path, None)
        if not _is_scratch(path) and (source := self._source(self._agreed.get(path, path))):
            if not isinstance(map_location, str | torch.device | None):
                raise InvalidRequest(f"map_location must be a device, not {map_location!r}")
            where = locate(self._connection.link, source)
            checkpoint, self._loaded[path] = loading.load(self._connection, *where, device=map_location)
            return dict(checkpoint)
        if not os.path.isfile(path):
            raise CheckpointNotFound(
                f"{self._recorder.run.name} has no checkpoint that was saved as {path}, and it is not a "
                "file. To resume, pass ckpt_path=resume_path(trainer)"
            )
        location: Any = map_location or "cpu"
        return TorchCheckpointIO().load_checkpoint(path, location, weights_only=weights_only)

    def remove_checkpoint(self, path: str | Path) -> None:
        if _is_scratch(path):
            TorchCheckpointIO().remove_checkpoint(path)
        else:
            self._paths.remove(os.path.abspath(path))

    def teardown(self) -> None:
        if sys.exception() is None:  # or else this would hide the error; ending the run waits then
            self._settle()

    def _settle(self) -> None:
        self._recorder.wait()
        self._paths.sweep()

    def _source(self, path: str) -> str | None:
        self._recorder.wait()
        if path.startswith(SCHEME):
            return path.removeprefix(SCHEME)
        entry = self._paths.find(path)
        return reference(entry) if entry else None


def _is_scratch(path: str | Path) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)


def _is_hparams(key: object) -> bool:
    return key in ("hyper_parameters", "datamodule_hyper_parameters")


def _storable(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Resuming does not read hyperparameters, so one that only pickle could save may become text."""
    kept = dict(hparams)
    for name, value in kept.items():
        try:
            snapshot(value, None)
        except UnsupportedRecord:
            kept[name] = wire.plain(value, name, other=repr)
    return kept
