"""Uploading the Trainer's checkpoint folders."""

import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from milepost._integration import RunHandle, ranks
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, RecorderError

STATE, OPTIMIZER = "trainer_state.json", "optimizer.pt"
_UNFINISHED = "checkpoint-is-incomplete.txt"
_BEST = "best_model"
_log = logging.getLogger("milepost")


def folder_of(output: Path, step: int) -> Path:
    return output / f"checkpoint-{step}"


class Uploads:
    """Those of one call of `train`. Every rank calls each method, and rank 0 sends."""

    def __init__(self, handle: RunHandle, output: Path, step: int, only_model: bool) -> None:
        self._handle, self._output, self._only_model = handle, output, only_model
        self._sent_step = step
        # Folders of an earlier job must not pass for this one's.
        self._earlier = {folder: _written(folder) for folder in output.glob("checkpoint-*")}
        # The metrics of the evaluations at one step.
        self.scores: dict[int, dict[str, Any]] = {}

    def send(self, step: int, best: str | None) -> None:
        folder = folder_of(self._output, step)
        # Each rank writes its own generators, maybe later than rank 0 and maybe on another machine.
        own = folder / f"rng_state_{ranks.rank()}.pth"
        generators = ranks.together(lambda: own.read_bytes() if own.exists() else None)
        ranks.together(lambda: self._send(folder, step, best, generators) if ranks.rank() == 0 else None)
        self._sent_step = step

    def send_unannounced(self, step: int, best: str | None) -> None:
        """The save on SIGTERM tells no callback, and may have come a step ago."""
        recent = [each for each in (step, step - 1) if each > self._sent_step]
        if found := ranks.together(lambda: [each for each in recent if self._is_new(each)])[0]:
            self.send(found[0], best)

    def _is_new(self, step: int) -> bool:
        folder = folder_of(self._output, step)
        return (
            _written(folder) not in (None, self._earlier.get(folder)) and not (folder / _UNFINISHED).exists()
        )

    def _send(self, folder: Path, step: int, best: str | None, generators: list[bytes | None]) -> None:
        if not folder.is_dir():
            raise InvalidRequest(
                f"the Trainer has already deleted {folder}; clear other jobs' folders from there"
            )
        if not self._only_model and not (folder / OPTIMIZER).exists():
            raise InvalidRequest(f"{folder} has no {OPTIMIZER}; sharded checkpoints are not supported")
        for rank, content in enumerate(generators[1:], 1):
            if content is not None:
                (folder / f"rng_state_{rank}.pth").write_bytes(content)
        # The tag keeps it from retention, since load_best_model_at_end will want it after a resume.
        is_best = best is not None and Path(best).name == folder.name
        save = self._handle.recorder.record_files_async(
            folder, folder.name, step=step, metrics=self.scores.get(step), tags=[_BEST] * is_best
        )
        if is_best:
            save.add_done_callback(self._untag_others)

    def _untag_others(self, save: Future[CheckpointEntry]) -> None:
        if save.exception() is None and not save.result().superseded:
            try:
                self._handle.move_tag(save.result(), _BEST, briefly=True)
            except RecorderError as error:
                _log.warning("milepost: an earlier checkpoint keeps the tag %s for now: %s", _BEST, error)


def tag_best(handle: RunHandle, best: str | None) -> None:
    """After a rewind, the tag may be on a superseded entry, and not on the one that the Trainer will want."""
    found = next(handle.history(Path(best).name), None) if best else None
    if found is not None and found.run == handle.run.name and _BEST not in found.tags:
        handle.move_tag(found, _BEST)


def _written(folder: Path) -> int | None:
    state = folder / STATE
    return state.stat().st_mtime_ns if state.exists() else None
