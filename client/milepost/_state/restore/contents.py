"""Looking through a template, at everything that it holds."""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from typing import Any

from milepost._distributed import ranks
from milepost._state import containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.backends.jax import pytrees
from milepost._state.backends.torch import loaders
from milepost._state.capture.snapshot import snapshot
from milepost._state.forms import registry
from milepost._state.instances import attributes
from milepost._state.nodes import Refusal
from milepost._state.record import has_state_dict, is_derived, is_record, loads_state_dict
from milepost._state.restore.build import call_user
from milepost.errors import UnsupportedRecord
from milepost_core.format.tree import Path


def walk(value: object) -> Iterator[Any]:
    """A value and everything in it, keys included."""
    stack, visited = [value], {}
    while stack:
        if id(each := stack.pop()) not in visited:
            visited[id(each)] = each  # kept alive, since a pytree may make its children on request
            yield each
            stack += _inside(each)


def world_of(state: object) -> ranks.World:
    """JAX's processes count as ranks only for a state that spans them. Otherwise each may act by itself."""
    jax = jax_arrays.imported()
    if jax and jax.distributed.is_initialized() and any(map(jax_arrays.spans_processes, walk(state))):
        return ranks.JaxWorld()
    return ranks.world()


def shared_jax_parts(template: object) -> dict[int, object]:
    """The containers of JAX arrays that a template holds twice, as after `ema = params`, by their ids.

    Each place needs values of its own, so these must not be restored in place.
    """
    if jax_arrays.imported() is None:
        return {}
    everything = {id(each): each for each in walk(template)}
    held = [child for each in everything.values() for child in _inside(each)]
    return {
        id(part): part
        for key, count in Counter(map(id, held)).items()
        if count > 1
        for part in walk(everything.get(key))
        if any(map(jax_arrays.is_array, walk(part)))
    }


def current_state(value: Any, path: Path, otherwise: Any) -> Any:
    """Its `state_dict()`, if it has one that can be asked for without side effects."""
    if has_state_dict(type(value)) and not loaders.is_data_loader(value):
        return call_user(f"{type(value).__name__}.state_dict", path, value.state_dict)
    return otherwise


def is_same(one: object, other: object) -> bool:
    """Whether two values are equal or, if they compare by identity, would be stored alike."""
    with contextlib.suppress(UnsupportedRecord):
        return bool(one == other or snapshot(one, None).tree == snapshot(other, None).tree)
    return False


def is_data(kind: str, template: Any, stored_count: int) -> bool:
    """Whether a container is a value that may have grown, such as a list of losses, and not a structure."""
    if kind in ("deque", "list") and len(template) != stored_count:
        if kind == "deque":
            return not any(loads_state_dict(type(each)) for each in walk(template))
        return all(_is_plain(each) or _is_object(each) for each in walk(template))
    if (
        kind in ("list", "tuple")
        and len(template) == stored_count
        and any(isinstance(each, deque) for each in template)
    ):
        return False  # each is checked for room
    if kind in containers.OBJECTS:
        return kind != "dataclass" and not attributes(template)
    if kind in containers.MAPPINGS and not isinstance(template, Counter | defaultdict):
        return kind != "namedtuple" and not template
    if kind in containers.SETS or kind in ("range", "slice"):
        return True
    return all(_is_plain(each) for each in walk(template))


def is_scalar(value: object) -> bool:
    if value is None or isinstance(value, int | float | complex | str | bytes | type | Enum):
        return True
    try:
        return (leaves.to_leaf(value) or frameworks.to_leaf(value)) is not None
    except Refusal:
        return True


def _is_plain(value: object) -> bool:
    cls = type(value)
    if loads_state_dict(cls) or has_state_dict(cls) or (is_record(cls) and not is_derived(cls)):
        return False
    kind = containers.kind_of(value)
    if kind == "dataclass" and pytrees.open_node(value):
        return False
    return is_scalar(value) or kind is not None


def _is_object(value: object) -> bool:
    """Whether it is stored as its attributes."""
    cls = type(value)
    return registry.FORMS["object"].fits(cls) and not (
        has_state_dict(cls) or is_record(cls) or is_scalar(value)
    )


def _inside(value: object) -> list[Any]:
    if leaves.is_primitive(value):
        return []
    if opened := pytrees.open_custom(value):
        return list(opened.children.values())
    if containers.kind_of(value) is None:
        return list(attributes(value).values()) if _is_object(value) else []
    entries = containers.entries(value)
    return [*entries, *entries.values()] if isinstance(value, dict) else list(entries.values())
