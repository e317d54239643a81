"""Bringing back the folders that a Trainer needs to go on."""

import json
import logging
import re
import tempfile
from pathlib import Path

from transformers import Trainer

from milepost._integration import RunHandle, ranks
from milepost.entry import reference
from milepost.errors import InvalidRequest
from milepost.integrations import _folders
from milepost.integrations.huggingface.callback import MilepostCallback
from milepost.integrations.huggingface.uploads import STATE, folder_of
from milepost_core.protocol.catalog import Entry

# Without an optimizer or a scheduler, the Trainer would go on with a fresh one and say nothing. DeepSpeed
# keeps both in its own files.
_DEEPSPEED = r"global_step\d+/.*model_states\.pt"
_NEEDED = (re.escape(STATE), rf"optimizer(\.pt|\.bin|_0.*)|{_DEEPSPEED}", rf"scheduler\.pt|{_DEEPSPEED}")
_log = logging.getLogger("milepost")


def resume_path(trainer: Trainer, *, healthy: bool = False) -> str | None:
    """Download the newest whole checkpoint (else the fork's parent), for `resume_from_checkpoint`.

        trainer.train(resume_from_checkpoint=resume_path(trainer))

    Returns None only when the run has no checkpoint at all. Every rank must call it. The attempt starts once
    `train` has loaded the folder.
    With `healthy`, it goes back to the last healthy checkpoint.

    Raises:
        InvalidRequest: The trainer has no `MilepostCallback`.
        DeserializeError: The run has checkpoints, but none that training can go on from.
    """
    callbacks = trainer.callback_handler.callbacks
    callback = next((each for each in callbacks if isinstance(each, MilepostCallback)), None)
    if callback is None:
        raise InvalidRequest("resume_path needs Trainer(callbacks=[MilepostCallback(run)])")
    handle, output = callback.handle, Path(str(trainer.args.output_dir))
    needs = f"a folder with {STATE}, an optimizer and a scheduler, which save_only_model does not write"
    entry = handle.agreed_origin(healthy, lambda entry: _is_whole(handle.file_names(entry)), needs)
    if entry is None:
        callback.resuming = None, 0
        return None
    folder = folder_of(output, entry.step) if entry.step is not None else output / "checkpoint-resumed"
    world, leads = ranks.world(), _download(handle, entry, folder)
    state = world.first(lambda: json.loads((folder / STATE).read_bytes()))
    if state.get("best_model_checkpoint"):
        best = folder.with_name(Path(state["best_model_checkpoint"]).name)
        if best != folder and (found := world.first(lambda: _find_best(handle, best, folder))):
            _download(handle, found, best, resumes=False)
        # It names a path in the output folder of the job that saved it.
        text = json.dumps(state | {"best_model_checkpoint": str(best)}, indent=2, sort_keys=True) + "\n"
        world.in_step(lambda: (folder / STATE).write_text(text) if leads else None)
    callback.resuming = entry, state["global_step"]
    return str(folder)


def _is_whole(names: set[str]) -> bool:
    return all(any(re.fullmatch(pattern, name) for name in names) for pattern in _NEEDED)


def _find_best(handle: RunHandle, best: Path, folder: Path) -> Entry | None:
    if (found := next(handle.history(best.name), None)) is None:
        _log.warning("milepost: %s, the best before %s, has been deleted", best.name, folder.name)
    return found


def _download(handle: RunHandle, entry: Entry, folder: Path, resumes: bool = True) -> bool:
    """Returns whether this is the first rank on its disk."""
    names = _folders.fetch(handle, entry, folder, resumes)
    ranks.world().in_step(lambda: _set_others_aside(entry, folder, names) if names else None)
    return names is not None


def _set_others_aside(entry: Entry, folder: Path, names: set[str]) -> None:
    """The Trainer picks among a folder's files, and may prefer one that another job left there."""
    own = {Path(name).parts[0] for name in names}
    if others := [path for path in folder.iterdir() if path.name not in own]:
        aside = Path(tempfile.mkdtemp(prefix=f"not-of-{folder.name}-", dir=folder.parent))
        for path in others:
            path.rename(aside / path.name)
        _log.warning(
            "milepost: files in %s that are not of %s are now in %s", folder, reference(entry), aside
        )
