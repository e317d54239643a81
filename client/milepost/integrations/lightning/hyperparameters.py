"""Hyperparameters on their way to a record and back. Resuming reads none; `load_from_checkpoint` does."""

import argparse
import copy
import dataclasses
import re
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from milepost._integration import is_storable
from milepost.entry import reference
from milepost.errors import DeserializeError
from milepost.integrations.lightning.modules import LOST, StoredModule, attributes_of
from milepost.integrations.lightning.paths import details
from milepost_core.protocol.catalog import Entry

_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_REPR = re.compile(r"<.* at 0x[0-9a-f]+>|<built-in function |^functools\.partial\(")
_SHOWN_CHARACTERS = 200
# The only functions that a checkpoint may name: they compute on tensors, and do nothing else.
_FUNCTIONS = {
    f"<function {home.__name__}.{name}>": value
    for home, kinds in [
        (torch.nn.init, (types.FunctionType,)),
        (torch.nn.functional, (types.FunctionType, types.BuiltinFunctionType)),
        (torch, (types.BuiltinFunctionType,)),
    ]
    for name, value in vars(home).items()
    if issubclass(type(value), kinds)
    and not name.startswith(("_", "from_"))
    and (
        str(value.__module__).startswith(("torch.nn.", "torch._C._nn"))
        or "_VariableFunctions" in value.__qualname__
    )
}
_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}


class _Unstorable(Exception):
    """Only pickle could save the value."""


def stored(checkpoint: Mapping[str, Any], warned: set[str]) -> dict[str, Any]:
    """The checkpoint as it is to be saved. It warns of each loss that is not yet in `warned`."""
    result = dict(checkpoint)
    for key in _KEYS:
        if key in checkpoint and not is_storable(checkpoint[key], plain=True):
            result[key] = {name: _or_text(key, name, each, warned) for name, each in checkpoint[key].items()}
    return result


def restored(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _restore(value) if key in _KEYS else value for key, value in checkpoint.items()}


def without(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """All of a checkpoint that a Trainer reads."""
    unread = (*_KEYS, "hparams_type", "datamodule_hparams_type")
    return {key: value for key, value in checkpoint.items() if key not in unread}


def require_whole(hyperparameters: Mapping[str, Any], given: Mapping[str, Any], entry: Entry) -> None:
    """Refuse to give a constructor a stand-in, unless the caller has `given` a value in its place."""
    if not isinstance(hyperparameters, dict):  # it is a config object, which was stored as it stood
        return
    is_lost = _is_marked if "format" in details(entry) else _looks_lost
    needed = {name: value for name, value in hyperparameters.items() if name not in given}
    if lost := [name for name, value in needed.items() if any(is_lost(each) for _, each in within(value))]:
        raise DeserializeError(
            f"{reference(entry)} cannot give back the hyperparameter {lost[0]!r}, of which it has only "
            f"{repr(hyperparameters[lost[0]])[:_SHOWN_CHARACTERS]}. "
            f"Pass it: load_from_checkpoint(path, {', '.join(f'{name}=...' for name in lost)})"
        )


def lost_in(checkpoint: Mapping[str, Any]) -> list[str]:
    """The paths of the hyperparameters that are only text, even after `restored`."""
    return [path for key in _KEYS for path, each in within(checkpoint.get(key), key) if _is_marked(each)]


def within(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A value and all that it holds, with their dotted paths."""
    yield path, value
    for name, each in _parts(value).items():
        yield from within(each, f"{path}.{name}".removeprefix("."))


def _or_text(key: str, name: str, value: Any, warned: set[str]) -> Any:
    try:
        if is_storable(converted := _store(value, ())):
            return converted
    except _Unstorable:
        pass
    shown = " ".join(repr(value).split())[:_SHOWN_CHARACTERS]
    if (path := f"{key}.{name}") not in warned:
        warned.add(path)
        warnings.warn(
            f"{path} is stored only as text, because only pickle could save {shown}. Resuming does not "
            f"need it. To load the model, pass it: load_from_checkpoint(path, {name}=...). "
            f"save_hyperparameters(ignore=[{name!r}]) silences this",
            stacklevel=2,
        )
    return f"{LOST}{shown}>"


def _store(value: Any, ancestors: tuple[int, ...]) -> Any:
    if id(value) in _NAMES:
        return _NAMES[id(value)]
    is_own_record = hasattr(type(value), "into_item") and not dataclasses.is_dataclass(value)
    if is_own_record or is_storable(value, plain=True):
        return value
    if id(value) in ancestors:
        raise _Unstorable
    ancestors = (*ancestors, id(value))
    if isinstance(value, torch.nn.Module) and (attributes := attributes_of(value)) is not None:
        return StoredModule(type(value), {name: _store(each, ancestors) for name, each in attributes.items()})
    if hasattr(type(value), "state_dict") or not _parts(value):
        raise _Unstorable
    return _mapped(value, lambda each: _store(each, ancestors))


def _restore(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        vars(value).update(_restore(vars(value)))
        return value
    return _FUNCTIONS.get(value, value) if type(value) is str else _mapped(value, _restore)


def _is_marked(value: Any) -> bool:
    return type(value) is str and value.startswith(LOST)


def _looks_lost(value: Any) -> bool:
    """Release 0.1.0 stored a module as its state dict, and a function as its repr."""
    is_state_dict = type(value) is OrderedDict and hasattr(value, "_metadata")
    return is_state_dict or (type(value) is str and bool(_REPR.search(value)))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_dataclass or isinstance(value, argparse.Namespace | types.SimpleNamespace | torch.nn.Module):
        return getattr(value, "__dict__", {})
    return {}


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A container with its parts converted. It is a copy, if any has changed."""
    parts = _parts(value)
    changed = {name: new for name, each in parts.items() if (new := convert(each)) is not each}
    if not changed:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (parts | changed).values())
    result = copy.copy(value)
    target: Any = result if isinstance(result, dict | list) else vars(result)
    for name, new in changed.items():
        target[name] = new
    return result
