"""Matching a module's keys to stored ones, whichever of the two was inside a wrapper."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

# What torch.compile, DDP and DataParallel, FSDP, activation checkpointing and Fabric put into keys.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


def match(wanted: list[Any], stored: list[Any]) -> dict[Any, Any]:
    """The stored key for each of a module's keys that has one."""
    have = set(stored)
    matches = {key: key for key in wanted if key in have}
    if len(matches) == len(wanted):
        return matches
    # A model may have a child that is called `module`, so a prefix on all keys is tried as a whole first.
    texts = [key for key in wanted if isinstance(key, str)]
    for names in ({k: f"module.{k}" for k in texts}, {k: k[7:] for k in texts if k.startswith("module.")}):
        matches = max(matches, {key: name for key, name in names.items() if name in have}, key=len)
    ours, theirs = _by_unwrapped(wanted), _by_unwrapped(stored)
    taken = set(matches.values())
    rest = {key: theirs[bare] for bare, key in ours.items() if bare in theirs and theirs[bare] not in taken}
    found = rest | matches
    return {key: found[key] for key in wanted if key in found}


def versions(current: Mapping[Any, Any], stored: Any) -> dict[Any, Any]:
    """The stored `_metadata` under the module's own names. It tells submodules which layout they get."""
    saved = stored if isinstance(stored, dict) else {}
    unwrapped = {_unwrapped(name): entry for name, entry in saved.items()}
    own = getattr(current, "_metadata", None) or {}
    if saved.keys() == own.keys():
        return saved
    return {name: unwrapped.get(_unwrapped(name), entry) for name, entry in own.items()}


def _by_unwrapped(keys: list[Any]) -> dict[Any, Any]:
    """It leaves out the keys that read the same without their wrappers."""
    counts = Counter(map(_unwrapped, keys))
    return {bare: key for key in keys if counts[bare := _unwrapped(key)] == 1}


def _unwrapped(key: Any) -> Any:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS) if isinstance(key, str) else key
