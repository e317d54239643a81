"""Between an item tree and the flat, dotted names that torch's planners use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from milepost_core.format.tree import TENSOR, Item, Node, children, dotted

_DICTS = ("dict", "ordered_dict", "defaultdict", "counter")


def flatten(item: Item, name: str | None = None) -> Iterator[tuple[str, Item]]:
    """As a planner flattens its template: it opens every dict, and the lists that hold dicts or tensors."""
    if not isinstance(item, Node) or not _is_opened(item):
        yield name or "", item
        return
    for key, value in children(item):
        label = dotted((key,))
        yield from flatten(value, label if name is None else f"{name}.{label}")


def nest(flat: Item, paths: Mapping[str, Sequence[str | int]]) -> Item:
    """The tree that a planner flattened, given the path of each name."""
    assert isinstance(flat, Node)
    items: dict[Any, Item] = dict(children(flat))
    root: dict[Any, Any] = {}
    for name in [*filter(items.__contains__, paths), *(name for name in items if name not in paths)]:
        *parents, last = paths.get(name, [name])
        place = root
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = items[name]
    return _as_item(root)


def is_torch_tensor(item: Item) -> bool:
    return isinstance(item, Node) and item.kind == TENSOR and item.detail.get("framework") == "torch"


def _is_opened(item: Item) -> bool:
    if not isinstance(item, Node):
        return False
    inside = item.values or ()
    return item.kind in _DICTS or (
        item.kind == "list" and any(_is_opened(each) or is_torch_tensor(each) for each in inside)
    )


def _as_item(value: Any) -> Item:
    if not isinstance(value, dict):
        item: Item = value
        return item
    if value and all(type(key) is int for key in value):  # a planner makes text of every dict's keys
        return Node("list", None, [_as_item(value.get(at, {})) for at in range(max(value) + 1)])
    return Node("dict", None, [_as_item(each) for each in value.values()], list(value))
