"""Writing a checkpoint as the file that `torch.save` would have made of it."""

import contextlib
import importlib
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._load import driver
from milepost._session.connection import Connection
from milepost._state import containers
from milepost._state.instances import assign, attributes
from milepost.entry import CheckpointEntry, reference
from milepost.errors import InvalidRequest
from milepost_core.files import layout
from milepost_core.files.folder import StagedFolder, writing
from milepost_core.files.parsers.safetensors_writer import CODES
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import TENSOR, Item, Node, children
from milepost_core.protocol.catalog import Selector

_IN_TORCH = {*CODES, "complex128"}
_SUFFIXES = (".pt", ".pth", ".ckpt")
# Lightning gives these to a constructor, which needs the objects themselves.
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
# Among them, the plugin stores a module as this Record, and a function or a lost value as such a text.
_MODULE, _TEXTS = "milepost.lightning:Module", ("<function torch.", "<not stored: ")


def write(
    connection: Connection,
    client: RunClient,
    found: download.Checkpoint,
    folder: Path,
    keys: tuple[str, ...] | None,
    prefix: str | None,
    overwrite: bool,
) -> CheckpointEntry:
    torch, entry = _imported("torch", "a torch file"), found.entry
    tree = layout.narrowed(driver.tree_for(found.view, 1), keys, prefix)
    if any(_detail(each).get("form") == "omegaconf" for each in _within(tree)):
        with contextlib.suppress(ModuleNotFoundError):  # the load then warns that dicts stand in
            importlib.import_module("omegaconf")
    plugin = None
    if entry.kind == "record" and _needs_plugin(tree):
        plugin = _imported("milepost.integrations.lightning.hyperparameters", "these hyperparameters")
    tree = _for_torch(tree, found.view.outline.tensors)
    suffix = PurePosixPath(entry.name or "").suffix
    name = layout.stem_of(entry.run, entry.version) + (suffix if suffix in _SUFFIXES else ".pt")
    with writing(folder), contextlib.closing(StagedFolder(folder, [name], overwrite)) as staged:
        picked = Selector(version=entry.version)
        state, result = driver.load(connection, client, picked, tree, device="cpu", strict=keys is None)
        if plugin:
            state = plugin.restored(state)
            for lost in plugin.lost_in(state):
                warnings.warn(f"the file has only a text for {lost}; pass it to the loader", stacklevel=2)
        with staged.draft(name).open("wb") as file:
            try:
                torch.save(_portable(state), file)
            except (pickle.PicklingError, AttributeError) as error:
                raise InvalidRequest(
                    f"torch cannot save {reference(entry)} ({error}); leave that value out with keys"
                ) from error
        staged.publish()
    return result


def _imported(module: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidRequest(f"writing {what} needs {error.name}, which is not installed") from None


def _detail(item: Item) -> dict[str, Any]:
    return item.detail if isinstance(item, Node) and isinstance(item.detail, dict) else {}


def _within(item: Item) -> Iterator[Item]:
    yield item
    for value in (item.values or ()) if isinstance(item, Node) else ():
        yield from _within(value)


def _needs_plugin(tree: Item) -> bool:
    """Only the Lightning plugin can read its own stand-ins, and importing it takes seconds."""
    return isinstance(tree, Node) and any(
        each.startswith(_TEXTS) if isinstance(each, str) else _MODULE in _detail(each).get("records", ())
        for key, value in children(tree)
        if key in _HYPERPARAMETERS
        for each in _within(value)
    )


def _for_torch(item: Item, table: Sequence[TensorInfo], keeps_objects: bool = False) -> Item:
    """Records stay items, and arrays of numbers become tensors: `torch.load` refuses any other by default."""
    if not isinstance(item, Node):
        return item
    detail = _detail(item)
    if "records" in detail and not keeps_objects:
        item = item._replace(detail=(detail := detail | {"records": []}))
    if item.kind == TENSOR and table[detail["index"]].dtype in _IN_TORCH:
        return item._replace(detail=detail | {"framework": "torch"})
    if not item.values or detail.get("form") not in (None, "object"):
        return item
    values = [
        _for_torch(each, table, keeps_objects or key in _HYPERPARAMETERS) for key, each in children(item)
    ]
    return item._replace(values=values)


def _portable(value: Any, keeps_objects: bool = False) -> Any:
    """NumPy's numbers become Python's, and a container of a class that pickle cannot name becomes plain."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        return value.item()
    if (kind := containers.kind_of(value)) is None:
        return value
    cls, parts = type(value), containers.take_apart(kind, value)
    keys = parts.keys or [None] * len(parts.values)
    values = [
        _portable(each, keeps_objects or key in _HYPERPARAMETERS)
        for key, each in zip(keys, parts.values, strict=True)
    ]
    # A SimpleNamespace stands in for a dataclass that is not imported.
    if not _has_name(cls) or (cls is SimpleNamespace and not keeps_objects):
        kind = "dict" if kind in containers.MAPPINGS else kind
        return containers.put_together(kind, containers.BASES[kind], parts._replace(values=values))
    if all(new is old for new, old in zip(values, parts.values, strict=True)):
        return value
    made = containers.put_together(kind, cls, parts._replace(values=values))
    if kind not in containers.OBJECTS:
        assign(made, attributes(value))  # such as a state dict's `_metadata`
    return made


def _has_name(cls: type) -> bool:
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls
