"""The trees of several ranks as one tree, and for each rank what its own has instead."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgpack

from milepost_core.format.tree import Item, Node, children, parse

_OPEN_KINDS = ("dict", "ordered_dict")


class Replace(NamedTuple):
    item: Item


class Edit(NamedTuple):
    """Patch the values at some positions; then, with `only`, keep just those positions, in that order."""

    inner: "list[tuple[int, Patch]]"
    only: list[int] | None


Patch: TypeAlias = Replace | Edit | None


def unite(trees: Sequence[Item]) -> Item:
    """The first tree, with the keys that only the dicts of the others have."""
    first = trees[0]
    if not isinstance(first, Node) or first.kind not in _OPEN_KINDS or len(set(map(_exact, trees))) == 1:
        return first
    found: dict[bytes, tuple[Item, list[Item]]] = {}
    for tree in trees:
        if isinstance(tree, Node) and tree.kind == first.kind:
            for key, value in children(tree):
                found.setdefault(_exact(key), (key, []))[1].append(value)
    return first._replace(
        keys=[key for key, _ in found.values()], values=[unite(values) for _, values in found.values()]
    )


def difference(shared: Item, own: Item) -> Patch:
    if _exact(shared) == _exact(own):
        return None
    if not (isinstance(shared, Node) and isinstance(own, Node)) or (places := _places(shared, own)) is None:
        return Replace(own)
    values = shared.values or []
    patches = [
        (at, difference(values[at], value)) for at, value in zip(places, own.values or (), strict=True)
    ]
    only = None if places == list(range(len(values))) else places
    return Edit([each for each in patches if each[1] is not None], only)


def apply(tree: Item, patch: Patch) -> Item:
    if not isinstance(patch, Edit):
        return tree if patch is None else patch.item
    assert isinstance(tree, Node)
    values, keys = list(tree.values or ()), tree.keys
    for at, inner in patch.inner:
        values[at] = apply(values[at], inner)
    if patch.only is not None:
        values, keys = [values[at] for at in patch.only], keys and [keys[at] for at in patch.only]
    return tree._replace(values=values, keys=keys)


def replaced(patch: Patch) -> Iterator[tuple[int, ...]]:
    """The positions of the top-level values in which the patch has others; `()` for the tree itself."""
    if isinstance(patch, Replace):
        yield ()
    elif patch is not None:
        yield from ((at,) for at, inner in patch.inner if any(True for _ in replaced(inner)))


def keys_of(tree: Item) -> Any:
    """All that `unite` could add to another tree, without the values."""
    if not isinstance(tree, Node) or tree.kind not in _OPEN_KINDS:
        return None
    return tree.kind, tree.keys, [keys_of(value) for value in tree.values or ()]


def parse_patch(data: Any, tree: Item, tensor_count: int, depth: int = 0) -> Patch:
    """Raises ValueError or TypeError unless it can be applied to the tree."""
    if data is None:
        return None
    if len(data) == 1:
        return Replace(parse(data[0], tensor_count, depth))
    inner, only = data
    values = tree.values if isinstance(tree, Node) else None
    edited = [at for at, _ in inner]
    for places in (edited, only or []):
        if not values or len({at for at in places if type(at) is int and 0 <= at < len(values)}) < len(
            places
        ):
            raise ValueError("a rank's patch names a place that the tree does not have")
    assert values is not None
    return Edit([(at, parse_patch(each, values[at], tensor_count, depth + 1)) for at, each in inner], only)


def _places(shared: Node, own: Node) -> list[int] | None:
    """Where each of a rank's own values stands in the shared node; None if it is better replaced whole."""
    if not shared.values or own.values is None or _exact(Node(*shared[:2])) != _exact(Node(*own[:2])):
        return None
    if shared.keys is None or own.keys is None:
        is_structure = any(isinstance(value, Node) for value in own.values)
        return (
            list(range(len(own.values))) if is_structure and len(own.values) == len(shared.values) else None
        )
    known = {_exact(key): at for at, key in enumerate(shared.keys)}
    places = [known[key] for key in map(_exact, own.keys) if key in known]
    return places if len(set(places)) == len(own.keys) else None


def _exact(item: Item) -> bytes:
    """Python's own equality has 1 equal to True, and NaN unequal to itself."""
    packed: bytes = msgpack.packb(item)
    return packed
