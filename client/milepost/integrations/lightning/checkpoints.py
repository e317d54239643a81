"""The plugin through which Lightning saves, loads and removes checkpoints."""

import json
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from milepost._integration import RunHandle
from milepost.entry import CheckpointEntry, reference
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost.integrations.lightning import hyperparameters, reading
from milepost.integrations.lightning.packages import CheckpointIO, TorchCheckpointIO
from milepost.integrations.lightning.paths import Paths
from milepost.integrations.lightning.runs import handle_of
from milepost.integrations.lightning.scores import Scores
from milepost.integrations.lightning.urls import absolute, is_elsewhere, name_of
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol.catalog import Entry

# What Lightning saves just before it has SLURM requeue the job.
HPC = "hpc_ckpt_"
# The weights that spawned ranks hand to their parent.
_HANDOVER = ".temp.ckpt"
# Files that Lightning writes, reads back and removes within one call. They are no part of the run.
_SCRATCH = (".lr_find_", ".scale_batch_size_", _HANDOVER)


class PluginState:
    """What the plugin shares with the hooks that tie it to a Trainer."""

    def __init__(self, handle: RunHandle) -> None:
        self.handle, self.paths, self.scores = handle, Paths(handle), Scores()
        # The entry last loaded for each path, and the path that all ranks are about to resume from.
        self.loaded: dict[str, Entry] = {}
        self.agreed: dict[str, str] = {}
        # What a keyword such as "best" has meant to this rank, until the ranks have agreed.
        self.picked: str | None = None
        self._warned: set[str] = set()

    def passes_on(self, path: str | Path) -> bool:
        """Whether the path is left to Lightning, to write a file of its own format there."""
        return is_scratch(path) or is_elsewhere(path, self.handle.run.name)

    def settle(self) -> None:
        self.handle.recorder.wait()
        self.paths.sweep()

    def storable(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        return hyperparameters.stored(checkpoint, self._warned)

    def saved(self, path: str | Path, save: Future[CheckpointEntry]) -> None:
        self.paths.write(absolute(path), save)
        if os.path.basename(path).startswith(HPC):  # the job is about to be killed
            self.handle.recorder.wait()

    def describe(self, checkpoint: Mapping[str, Any], path: str | Path) -> Description:
        return Description(
            step=checkpoint.get("global_step"),
            metrics=self.scores.of(checkpoint, os.fspath(path)),
            metadata=self.paths.describe(absolute(path), resumable="optimizer_states" in checkpoint),
        )

    def source(self, path: str) -> str | None:
        self.handle.recorder.wait()
        path = self.agreed.pop(path, path)
        if source := reading.named_by(path):
            return source
        entry = self.paths.find(path)
        return reference(entry) if entry else reading.stored_at(path)


class MilepostCheckpointIO(CheckpointIO):
    """Saves each checkpoint as a record, in the background. `fit` returns once all are stored.

    Args:
        run: A run, its recorder, or its name. One given by name ends with the process.
    """

    def __init__(self, run: str | ExperimentRun | RemoteCheckpointRecorder) -> None:
        self.state = PluginState(handle_of(run))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidRequest("MilepostCheckpointIO takes no storage_options")
        if self.state.passes_on(path):
            TorchCheckpointIO().save_checkpoint(checkpoint, path)
            if note := _note_beside(path):
                note.write_text(
                    json.dumps({"moves": self.state.paths.moves, "taken": [*self.state.paths.taken]})
                )
            return
        description = self.state.describe(checkpoint, path)
        save = self.state.handle.recorder.record_async(
            self.state.storable(checkpoint), name_of(path), **description
        )
        self.state.saved(path, save)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`path` is one that was saved to, its file name alone, or such as `milepost://project/run@12`."""
        path = os.fspath(path)
        self.state.loaded.pop(path, None)
        together = path in self.state.agreed
        if not is_scratch(path) and (source := self.state.source(path)):
            checkpoint, self.state.loaded[path] = reading.read(
                self.state.handle, source, map_location, weights_only, together=together
            )
            return checkpoint
        if "://" not in path and not os.path.isfile(path):
            raise CheckpointNotFound(
                f"{self.state.handle.run.name} has no checkpoint that was saved as {path}, and it is not a "
                "file. To resume, pass ckpt_path=resume_path(trainer)"
            )
        location: Any = map_location or "cpu"
        options = {} if weights_only is None else {"weights_only": weights_only}  # Lightning 2.5 has none
        return TorchCheckpointIO().load_checkpoint(path, location, **options)

    def remove_checkpoint(self, path: str | Path) -> None:
        if self.state.passes_on(path):
            TorchCheckpointIO().remove_checkpoint(path)
            self.state.handle.rejoin()  # this is the first that a parent hears when its ranks have ended
            if (note := _note_beside(path)) and note.exists():
                self.state.paths.adopt(**json.loads(note.read_text()))
                note.unlink()
        else:
            self.state.paths.remove(absolute(path))

    def teardown(self) -> None:
        if sys.exception() is None:  # or else this would hide the error; ending the run waits then
            self.state.settle()


def _note_beside(path: str | Path) -> Path | None:
    """Where spawned ranks tell their parent what its `best_model_path` means."""
    return Path(path).with_suffix(".json") if os.path.basename(path) == _HANDOVER else None


def is_scratch(path: str | Path) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)
