"""Which plain values, such as a learning rate, differ between two checkpoints."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import msgpack

from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import BLOB, TENSOR, Item, Node, children, dotted
from milepost_core.protocol.fields import shortened

# A value's text before and after, or None where a checkpoint has no such value.
Change: TypeAlias = tuple[str | None, str | None]

_ABSENT = Node("absent")
_NAME_LENGTH, _TEXT_LENGTH, _LEAD_LENGTH = 1024, 200, 40
# Python refuses to write a very long integer in decimal.
_HEX_DIGITS = 1000


def compare(before: Manifest, after: Manifest) -> dict[str, Change]:
    """By dotted name, with `#2`, `#3`… where two read the same. A list of primitives is one value."""

    def walk(name: str, old: Item, new: Item) -> Iterator[tuple[str, Change]]:
        leaves = [_leaf(old, before), _leaf(new, after)]
        if _exact(leaves[0]) != _exact(leaves[1]):
            yield name or "value", _excerpts(*leaves)
        olds, news = _members(old), _members(new)
        for place, (key, _) in (olds | news).items():
            inner = shortened(f"{name}.{dotted((key,))}" if name else dotted((key,)), _NAME_LENGTH)
            yield from walk(inner, *(side[place][1] if place in side else _ABSENT for side in (olds, news)))

    changes, seen = {}, Counter[str]()
    for name, change in walk("", before.tree, after.tree):
        seen[name] += 1
        changes[name if seen[name] == 1 else f"{name}#{seen[name]}"] = change
    return changes


def _is_branch(item: Item) -> bool:
    if not isinstance(item, Node) or item.values is None:
        return False
    return item.keys is not None or any(isinstance(value, Node) for value in item.values)


def _members(item: Item) -> dict[bytes, tuple[Item, Item]]:
    if not (isinstance(item, Node) and _is_branch(item)):
        return {}
    return {_exact(key): (key, value) for key, value in children(item)}


def _leaf(item: Item, manifest: Manifest) -> Item:
    """The item as a plain value. Tensors and the bytes of files are compared elsewhere."""
    if not isinstance(item, Node):
        return item
    if item.kind == BLOB and not manifest.files:
        blob = manifest.tensors[item.detail["index"]]
        return Node("bytes", f"{blob.nbytes:,} long, fingerprint {blob.fingerprint}")
    return _ABSENT if item.kind in (TENSOR, BLOB) or _is_branch(item) else item


def _exact(item: Item) -> bytes:
    """Python's own equality has 1 equal to True, and NaN unequal to itself."""
    packed: bytes = msgpack.packb(item)
    return packed


def _excerpts(old: Item, new: Item) -> Change:
    """Of long texts, the part where they first differ."""
    texts = [None if item is _ABSENT else _text(item) for item in (old, new)]
    if texts[0] == texts[1]:
        texts = [repr(old), repr(new)]
    a, b = (text or "" for text in texts)
    shared = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = shared - _LEAD_LENGTH if shared > _TEXT_LENGTH - _LEAD_LENGTH else 0
    before, after = (text and shortened("..." * bool(start) + text[start:], _TEXT_LENGTH) for text in texts)
    return before, after


def _text(item: Item) -> str:
    match item:
        case Node(kind, _, list(values)):
            return repr(values) if kind == "list" else f"{kind}({repr(values)[1:-1]})"
        case Node("int", str(digits)) if len(digits) < _HEX_DIGITS:
            return str(int(digits, 16))
        case Node(kind, {"name": label} | {"item": label}) | Node(kind, label):
            return f"{kind}({label})"
    return repr(item)
