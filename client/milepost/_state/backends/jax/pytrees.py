"""Classes that are registered with JAX as pytree nodes."""

import itertools
import sys
from typing import Any, NamedTuple

from milepost._state import containers
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.instances import attributes


class Opened(NamedTuple):
    """One level of a pytree."""

    children: dict[Any, Any]
    structure: Any
    # Its static data is then only its keys.
    is_mapping: bool

    @property
    def static(self) -> Any:
        return self.structure.node_data()[1]


def open_node(value: object) -> Opened | None:
    """None unless JAX knows how to take the value apart."""
    jax = jax_arrays.imported()
    if jax is None or value is None or jax.tree_util.all_leaves([value]):
        return None
    depth = itertools.count()
    found, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(depth) > 0)
    keys, values = [path[0] for path, _ in found], [child for _, child in found]
    children = dict(zip(map(_label, keys), values, strict=True))
    if len(children) < len(values):
        children = dict(enumerate(values))
    is_mapping = bool(keys) and all(isinstance(key, jax.tree_util.DictKey) for key in keys)
    return Opened(children, structure, is_mapping)


def open_custom(value: object) -> Opened | None:
    """For the nodes that are no ordinary container, and so can only be rebuilt by their own code."""
    return open_node(value) if containers.kind_of(value) is None else None


def refill(template: Any, opened: Opened, children: list[Any]) -> Any:
    """A node like the template, with these children. Flax's NNX objects are mutable, and change in place."""
    value = opened.structure.unflatten(children)
    nnx: Any = sys.modules.get("flax.nnx")
    if not isinstance(template, getattr(nnx, "Pytree", ())):
        return value
    nnx.update(template, nnx.state(value))
    return template


def is_custom_class(cls: type) -> bool:
    """Whether it is registered with JAX, and is no ordinary container."""
    if (
        jax_arrays.imported() is None
        or issubclass(cls, dict | list | tuple)
        or containers.dataclass_fields(cls)
    ):
        return False
    try:
        return bool(_structure(cls, None, 0))
    except (RuntimeError, TypeError, ValueError):
        return False


def close_node(cls: type, static: Any, children: dict[Any, Any]) -> Any:
    """The inverse of `open_node`, through the function that the class gave JAX for that."""
    return _structure(cls, static, len(children)).unflatten(children.values())


def can_close(cls: type, static: Any, keys: tuple[Any, ...]) -> bool:
    """Whether this static data gives a node with these children. JAX asks of a class that it take any."""
    try:
        opened = open_node(close_node(cls, static, dict.fromkeys(keys, 0)))
    except Exception:
        return False
    return opened is not None and tuple(opened.children) == keys


def _structure(cls: type, static: Any, count: int) -> Any:
    trees = jax_arrays.imported().tree_util
    # The second name is that of JAX 0.6.
    make = getattr(trees.PyTreeDef, "from_node_data_and_children", None)
    make = make or trees.PyTreeDef.make_from_node_data_and_children
    return make(trees.default_registry, (cls, static), [trees.tree_structure(0)] * count)


def static_fields(value: object) -> list[str]:
    """The attributes of a dataclass that JAX says are not its data."""
    opened = open_node(value)
    if opened is None:
        return []
    names = attributes(value)
    return (
        [name for name in names if name not in opened.children]
        if opened.children.keys() <= names.keys()
        else []
    )


def _label(key: Any) -> Any:
    return next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), str(key))
