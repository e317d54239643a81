"""Bringing back the folders that a Trainer needs to go on."""

import contextlib
import json
import logging
import tempfile
from pathlib import Path

from transformers import Trainer

from milepost._integration import RunHandle, ranks
from milepost.entry import reference
from milepost.errors import InvalidRequest
from milepost.integrations.huggingface.callback import MilepostCallback
from milepost.integrations.huggingface.uploads import OPTIMIZER, STATE, folder_of
from milepost_core.protocol.catalog import Entry

# Without either of the last two, the Trainer would go on with a fresh optimizer and say nothing.
_NEEDED = (STATE, OPTIMIZER, "scheduler.pt")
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
    leads = ranks.rank() == 0
    entry = ranks.together(lambda: _origin(handle, healthy) if leads else None)[0]
    if entry is None:
        callback.resuming = None, 0
        return None
    folder = folder_of(output, entry.step) if entry.step is not None else output / "checkpoint-resumed"

    with contextlib.ExitStack() as marks:

        def fetch_and_mark() -> str:
            _fetch(handle, entry, folder)
            return Path(marks.enter_context(tempfile.NamedTemporaryFile(dir=output)).name).name

        # A machine that does not see rank 0's mark has a disk of its own.
        mark = output / ranks.together(lambda: fetch_and_mark() if leads else "")[0]
        lacking = trainer.args.local_process_index == 0 and not mark.exists()
        ranks.together(lambda: _fetch(handle, entry, folder) if lacking else None)
    callback.resuming = entry, json.loads((folder / STATE).read_bytes())["global_step"]
    return str(folder)


def _origin(handle: RunHandle, healthy: bool) -> Entry | None:
    needs = f"a folder with {', '.join(_NEEDED)}, which save_only_model does not write"
    return handle.origin(healthy, lambda entry: handle.file_names(entry).issuperset(_NEEDED), needs)


def _fetch(handle: RunHandle, entry: Entry, folder: Path) -> None:
    _download(handle, entry, folder)
    state = json.loads((folder / STATE).read_bytes())
    if not state.get("best_model_checkpoint"):
        return
    best = folder.with_name(Path(state["best_model_checkpoint"]).name)
    if best != folder:
        if (found := next(handle.history(best.name), None)) is None:
            _log.warning("milepost: %s, the best before %s, has been deleted", best.name, folder.name)
        else:
            _download(handle, found, best)
    # It names a path in the output folder of the job that saved it.
    state["best_model_checkpoint"] = str(best)
    (folder / STATE).write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")


def _download(handle: RunHandle, entry: Entry, folder: Path) -> None:
    fetched = handle.load_files(reference(entry), folder)
    # The Trainer picks among a folder's files, and may prefer one that another job left there.
    own = {Path(file.name).parts[0] for file in fetched.files}
    if others := [path for path in folder.iterdir() if path.name not in own]:
        aside = Path(tempfile.mkdtemp(prefix=f"not-of-{folder.name}-", dir=folder.parent))
        for path in others:
            path.rename(aside / path.name)
        _log.warning(
            "milepost: files in %s that are not of %s are now in %s", folder, reference(entry), aside
        )
