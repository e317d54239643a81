"""From an entry to the dict that Lightning loads, whether the plugin saved it or it was pushed as a file."""

import contextlib
import pickle
import re
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from milepost._integration import RunHandle
from milepost.entry import reference
from milepost.errors import DeserializeError, InvalidRequest
from milepost.filesystem import MilepostFileSystem
from milepost.integrations.lightning import hyperparameters
from milepost.integrations.lightning.paths import details, is_resumable
from milepost.integrations.lightning.urls import SCHEME, is_url
from milepost_core.protocol.catalog import Entry

# Without a file's name after it.
_URL = re.compile(f"{SCHEME}([^/@]+(?:/[^/@]+(?:@[^/]+)?|@[^/]+))")
_GLOBAL = re.compile(r"([\w.]+):[A-Za-z_][\w.]*")


def url(entry: Entry) -> str:
    return SCHEME + reference(entry)


def named_by(path: str) -> str | None:
    """The checkpoint, such as `project/run@12`, if the path is its URL."""
    return match[1] if (match := _URL.fullmatch(path)) else None


def stored_at(path: str) -> str | None:
    """The checkpoint whose file a URL names. None for one of a folder's files, which Lightning can open."""
    with contextlib.suppress(FileNotFoundError):
        info = MilepostFileSystem().info(path) if is_url(path) else {}
        if info.get("kind") in ("record", "file"):
            return str(info["checkpoint"])
    return None


def is_lightnings(handle: RunHandle, entry: Entry, whole: bool) -> bool:
    """Whether a Trainer can load the entry; with `whole`, whether it can train on from it."""
    if details(entry):
        return is_resumable(entry) or not whole
    needed = {"pytorch-lightning_version", "optimizer_states" if whole else "state_dict"}
    with contextlib.suppress(DeserializeError):
        return needed <= set(handle.keys(reference(entry)))
    # Better an error from loading it than a silent step back to an older checkpoint.
    return entry.kind == "file" and any(name.endswith(".ckpt") for name in handle.file_names(entry))


def read(
    handle: RunHandle,
    source: str,
    map_location: Any = None,
    weights_only: bool | None = None,
    *,
    together: bool = False,
    builds_model: bool = False,
) -> tuple[dict[str, Any], Entry]:
    """Only a load that `builds_model` needs the hyperparameters."""
    source = reference(entry := handle.find(source))

    def as_record() -> dict[str, Any]:
        record, _ = handle.load(source, together=together, device=_device(map_location))
        return hyperparameters.restored(record)

    if entry.kind == "record":
        return as_record(), entry
    try:
        return _unpickled(handle, entry, map_location or "cpu", weights_only is not False, together), entry
    except pickle.UnpicklingError as error:
        place: str | None = "it"
        if not builds_model:
            # Our own reader puts plain values in the place of objects, which will do where nobody reads them.
            with contextlib.suppress(DeserializeError):
                place = _foreign(hyperparameters.without(checkpoint := as_record()))
        if place is None:
            return checkpoint, entry
        raise DeserializeError(
            f"{source} is a file with an object in {place} that only its own code could make. If you trust "
            f"the file, pass weights_only=False, or load what `milepost pull {source} FOLDER` writes"
        ) from error


def _unpickled(handle: RunHandle, entry: Entry, location: Any, weights_only: bool, together: bool) -> Any:
    source, names = reference(entry), handle.file_names(entry)
    files = [name for name in names if len(names) == 1 or name.endswith(".ckpt")]
    if len(files) != 1:
        raise DeserializeError(
            f"{source} is a folder with {len(files)} .ckpt files, and only the strategy that wrote it could "
            f"load it. Run `milepost pull {source} FOLDER`, and give the path of what you want from there"
        )
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        handle.load_files(source, Path(folder), files.__contains__, together)
        return torch.load(Path(folder, files[0]), location, weights_only=weights_only)


def _foreign(checkpoint: dict[str, Any]) -> str | None:
    """The path of the first value that stands for a pickled object, class, function or module."""
    for path, value in hyperparameters.within(checkpoint):
        if isinstance(value, dict) and "__class__" in value:
            return path
        if isinstance(value, str) and (match := _GLOBAL.fullmatch(value)) and match[1] in sys.modules:
            return path
        # A module comes as its state dict, but without the `_metadata` that a real one has.
        is_bare = type(value) is OrderedDict and path != "state_dict" and not hasattr(value, "_metadata")
        if is_bare and value and all(map(torch.is_tensor, value.values())):
            return path
    return None


def _device(map_location: Any) -> str | torch.device | None:
    """A record's tensors all go to one device, so a function or a dict is asked for that."""
    if callable(map_location):
        map_location = getattr(map_location(torch.empty(0).untyped_storage(), "cpu"), "device", None)
    elif isinstance(map_location, Mapping) and len(targets := set(map_location.values())) <= 1:
        map_location = next(iter(targets), None)
    if not isinstance(map_location, str | torch.device | None):
        raise InvalidRequest(f"map_location must give one device, such as 'cpu', not {map_location!r}")
    return map_location
