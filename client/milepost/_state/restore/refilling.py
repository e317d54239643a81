"""Putting loaded values into a template's containers."""

import copy
from argparse import Namespace
from collections import deque
from types import SimpleNamespace
from typing import Any

from milepost._state import containers
from milepost._state.instances import assign, attributes, own_dict

_NESTED = (dict, list, deque, set, tuple)
# Each kind of container in a template, and the loaded ones whose contents it can take.
_TAKES: list[tuple[Any, Any]] = [
    (dict, dict),
    (list | deque, list | deque | tuple),
    (tuple, tuple),
    (set, set | frozenset),
    (bytearray, bytes | bytearray),
    (Namespace | SimpleNamespace, Namespace | SimpleNamespace),
]


def update(kind: str, template: Any, current: dict[Any, Any], loaded: dict[Any, Any], borrowed: bool) -> Any:
    """The template with these entries: itself if it can change or need not, else a new one of its class."""
    changed = {key: value for key, value in loaded.items() if key not in current or value is not current[key]}
    if not changed:
        return template
    if isinstance(template, tuple):
        rebuilt = tuple.__new__(type(template), (current | changed).values())
        assign(rebuilt, attributes(template))
        return rebuilt
    if kind in containers.OBJECTS:
        if borrowed or (kind == "dataclass" and template.__dataclass_params__.frozen):
            base: Any = containers.BASES[kind]
            template, changed = base.__new__(type(template)), current | changed
        assign(template, changed)
    else:
        template = copy.copy(template) if borrowed else template
        mirrored = containers.mirrored(template) if isinstance(template, dict) else []
        for key, value in changed.items():
            template[key] = value
        if isinstance(mirrored, list):
            containers.mirror(template, mirrored)
    return template


def refill(template: Any, value: Any, seen: set[int] | None = None) -> Any:
    """Put loaded contents into the template's own containers, since the program may hold on to those.

    A container that the template has twice, as `[[]] * 2` does, is filled only for its first place.
    """
    seen = set() if seen is None else seen
    if id(template) in seen or not _can_take(template, value):
        return value
    seen.add(id(template))
    own = {key: each for key, each in containers.entries(template).items() if isinstance(each, _NESTED)}
    loaded = {
        key: refill(own[key], each, seen) if key in own else each
        for key, each in containers.entries(value).items()
    }
    if isinstance(template, tuple):
        return update("tuple", value, containers.entries(value), loaded, borrowed=False)
    if isinstance(template, bytearray):
        template[:] = value
    elif isinstance(template, dict):
        template.clear()
        for key, each in loaded.items():
            template[key] = each
    elif isinstance(template, list | deque | set):
        template.clear()
        (template.update if isinstance(template, set) else template.extend)(loaded.values())
    if own_dict(template) is not None and own_dict(value) is not value:
        assign(template, attributes(value))
    return template


def _can_take(template: Any, value: Any) -> bool:
    if not any(isinstance(template, own) and isinstance(value, given) for own, given in _TAKES):
        return False
    return not isinstance(template, deque) or template.maxlen is None or len(value) <= template.maxlen
