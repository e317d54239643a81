"""Looking through a template, at everything that it holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import Any

from milepost._distributed import ranks
from milepost._state import containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.backends.jax import pytrees
from milepost._state.instances import attributes
from milepost._state.nodes import Refusal
from milepost._state.record import has_state_dict, is_derived, is_record, loads_state_dict


def walk(value: object) -> Iterator[object]:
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


def is_data(kind: str, template: Any) -> bool:
    """Whether a container is a value that may have grown, such as a list of losses, and not a structure."""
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


def _inside(value: object) -> list[Any]:
    if leaves.is_primitive(value):
        return []
    if opened := pytrees.open_custom(value):
        return list(opened.children.values())
    entries = containers.entries(value)
    return [*entries, *entries.values()] if isinstance(value, dict) else list(entries.values())
