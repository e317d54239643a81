"""Taking a prefix, such as `model.` or `module.`, off the names in a tree."""

from milepost_core.format.selection import Omitted
from milepost_core.format.tree import Item, Node, children, dotted, named_nodes
from milepost_core.protocol.errors import InvalidRequest


def stripped(tree: Item, prefix: str) -> Node:
    """What lies under the prefix moves to the top, and other names stay. `model` means `model.`."""
    prefix += "." * prefix[-1:].isalnum()
    moved, rest = _split(tree, prefix)
    if not moved:
        some = ", ".join(name for (name, _, _), _ in zip(named_nodes(tree), range(3), strict=False))
        raise InvalidRequest(f"no name begins with {prefix!r}; the first are {some or 'none'}")
    entries: dict[str, tuple[Item, Item]] = {}
    for key, value in [*moved, *rest]:
        if (name := dotted((key,))) in entries:
            raise InvalidRequest(f"without {prefix!r}, two values would be named {name!r}; pick one by keys")
        entries[name] = key, value
    return _as_dict(list(entries.values()))


def _split(item: Item, prefix: str) -> tuple[list[tuple[Item, Item]], list[tuple[Item, Item]]]:
    """The entries that the prefix leads to, under their new keys; and the item's other entries."""
    moved: list[tuple[Item, Item]] = []
    rest: list[tuple[Item, Item]] = []
    for key, value in children(item) if isinstance(item, Node) else ():
        if isinstance(value, Omitted):
            continue
        name = dotted((key,))
        if not prefix:
            moved.append((key, value))
        elif name.startswith(prefix) and name != prefix:
            moved.append((name.removeprefix(prefix), value))
        elif prefix.startswith(f"{name}.") and (inner := _split(value, prefix[len(name) + 1 :]))[0]:
            moved += inner[0]
            rest += [(key, _as_dict(inner[1]))] if inner[1] else []
        else:
            rest.append((key, value))
    return moved, rest


def _as_dict(entries: list[tuple[Item, Item]]) -> Node:
    return Node("dict", None, [value for _, value in entries], [key for key, _ in entries])
