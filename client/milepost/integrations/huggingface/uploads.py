"""Uploading the Trainer's checkpoint folders."""

import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from milepost._integration import RunHandle, listing, ranks
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, RecorderError
from milepost.recorder import Description

STATE = "trainer_state.json"
_UNFINISHED = "checkpoint-is-incomplete.txt"
_BEST = "best_model"
_log = logging.getLogger("milepost")


def folder_of(output: Path, step: int) -> Path:
    return output / f"checkpoint-{step}"


class Uploads:
    """Those of one call of `train`. Every rank calls each method, and sends its own files."""

    def __init__(self, handle: RunHandle, output: Path, step: int) -> None:
        self._handle, self._output = handle, output
        self._sent_step = step
        # Folders of an earlier job must not pass for this one's.
        self._earlier = {folder: listing(folder) for folder in output.glob("checkpoint-*") if folder.is_dir()}
        # The metrics of the evaluations at one step.
        self.scores: dict[int, dict[str, Any]] = {}

    def send(self, step: int, best: str | None) -> None:
        folder = folder_of(self._output, step)
        ranks.world().first(lambda: _require(folder))
        # The tag keeps it from retention, since load_best_model_at_end will want it after a resume.
        is_best = best is not None and Path(best).name == folder.name
        description = Description(step=step, metrics=self.scores.get(step), tags=[_BEST] * is_best)
        save = self._handle.save_folder(folder, folder.name, description, self._earlier.get(folder))
        if is_best and ranks.rank() == 0:
            save.add_done_callback(self._untag_others)
        self._sent_step = step

    def send_unannounced(self, step: int, best: str | None) -> None:
        """The save on SIGTERM tells no callback, and may have come a step ago."""
        recent = [each for each in (step, step - 1) if each > self._sent_step]
        if found := ranks.world().first(lambda: [each for each in recent if self._is_new(each)]):
            self.send(found[0], best)

    def _is_new(self, step: int) -> bool:
        folder = folder_of(self._output, step)
        files = listing(folder) if folder.is_dir() else {}
        return (
            files.get(STATE) not in (None, self._earlier.get(folder, {}).get(STATE))
            and _UNFINISHED not in files
        )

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


def _require(folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidRequest(
            f"the Trainer has already deleted {folder}; clear other jobs' folders from there"
        )
