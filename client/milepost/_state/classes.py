"""Stored class names, and finding the class for one without importing anything."""

import sys
import weakref
from collections.abc import Callable, Iterator

from milepost._state.instances import own_dict
from milepost.errors import InvalidRequest

_registered: dict[str, type] = {}
_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
# Classes that this process has saved: the only way back to one defined inside a function.
_seen: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def register(cls: type, name: str | None) -> None:
    name = _source_name(cls) if name is None else name
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidRequest(f"a record's name must be printable text, not {name!r}")
    # The same definition run again, as in a notebook, takes the name over.
    if (holder := _source_name(_registered.get(name, cls))) != _source_name(cls):
        raise InvalidRequest(f"the record name {name!r} already belongs to {holder}")
    _registered[name] = cls
    _names[cls] = name


def stored_name(cls: type) -> str:
    return _names.get(cls) or _source_name(cls)


def remember(cls: type) -> str:
    """The stored name of a class that is being saved."""
    name = stored_name(cls)
    _seen[name] = cls
    return name


class ClassFinder:
    """Finds classes for one load, and notes those that it could not."""

    def __init__(self) -> None:
        self.missing: dict[str, None] = {}
        self._offered: dict[str, type] = {}

    def offer(self, cls: type) -> None:
        """Prefer this class, which the template uses."""
        self._offered[stored_name(cls)] = cls

    def find(self, name: str, fits: Callable[[type], bool]) -> type | None:
        if (found := self.peek(name, fits)) is None:
            self.missing[name] = None
        return found

    def peek(self, name: str, fits: Callable[[type], bool]) -> type | None:
        for found in self._candidates(name):
            # Not isinstance(), which would ask a lazy proxy for its __class__.
            if issubclass(type(found), type) and fits(found):  # type: ignore[arg-type]
                return found  # type: ignore[return-value]
        return None

    def _candidates(self, name: str) -> Iterator[object]:
        yield self._offered.get(name)
        yield _registered.get(name)
        module, _, qualified = name.partition(":")
        found: object = sys.modules.get(module)
        for part in qualified.split("."):
            # Not getattr(): a lazy module imports what it is asked for.
            found = (own_dict(found) or {}).get(part)
        yield found
        yield _seen.get(name)


def _source_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
