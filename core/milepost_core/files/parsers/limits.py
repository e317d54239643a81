"""How much a file may ask of a parser. Past any of these it is kept as plain bytes."""

import math
from typing import Any

from milepost_core.files.source import Malformed
from milepost_core.format import tree

MAX_TENSORS = 250_000
MAX_VALUES = 3_000_000
MAX_DIMENSIONS = 32
MAX_ELEMENT_BYTES = 1 << 20
# A folder's tree puts each file's own up to two levels down.
MAX_DEPTH = tree.MAX_DEPTH - 2
MAX_TEXT_BYTES = 64 << 20
MAX_HEADER_BYTES = 64 << 20

_MAX_ELEMENTS = 1 << 44
_GROWTH = 32
_GRACE_BYTES = 256 << 20
_GRACE_VALUES = 100_000


class Allowance:
    """A quantity that a file may use up."""

    __slots__ = ("_complaint", "_left")

    def __init__(self, total: int, complaint: str) -> None:
        self._left = total
        self._complaint = complaint

    @classmethod
    def of_values(cls, total: int = MAX_VALUES) -> "Allowance":
        return cls(total, "it holds too many values")

    @classmethod
    def of_tree(cls, file_size: int) -> "Allowance":
        """A pickle of a few bytes can name any number of values, and must not cost as much as a large one."""
        return cls.of_values(min(MAX_VALUES, _GRACE_VALUES + _GROWTH * file_size))

    @classmethod
    def of_text(cls) -> "Allowance":
        return cls(MAX_TEXT_BYTES, "it holds too much text")

    @classmethod
    def of_bytes(cls, file_size: int, complaint: str) -> "Allowance":
        return cls(_GRACE_BYTES + _GROWTH * file_size, complaint)

    def spend(self, amount: int = 1) -> None:
        self._left -= amount
        if self._left < 0:
            raise Malformed(self._complaint)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Malformed(f"it is nested more than {MAX_DEPTH} deep")


def checked_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise Malformed("a size or offset is not a whole number in range")
    return value


def checked_counts(values: Any) -> tuple[int, ...]:
    if type(values) not in (list, tuple):
        raise Malformed("a shape is not a list")
    if len(values) > MAX_DIMENSIONS:
        raise Malformed(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
    return tuple(map(checked_count, values))


def checked_shape(values: Any) -> tuple[int, ...]:
    shape = checked_counts(values)
    # Zeros are left out: NumPy refuses an empty array too if its other dimensions overflow.
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise Malformed("a tensor's shape is too large")
    return shape


def check_tree(root: tree.Item) -> None:
    """Refuse a tree that could not be stored or listed. One long key counts in every name beneath it."""
    names = Allowance(MAX_TEXT_BYTES, "its tensors' names are too long")
    tensors = Allowance(MAX_TENSORS, f"it holds more than {MAX_TENSORS:,} tensors")

    def visit(item: tree.Item, depth: int, name_length: int) -> None:
        if not isinstance(item, tree.Node):
            if type(item) is int and not -(2**63) <= item < 2**63:
                raise Malformed("an integer is out of range")
            return
        check_depth(depth)
        if item.kind in (tree.TENSOR, tree.BLOB):
            tensors.spend()
            names.spend(name_length)
        for key, value in tree.children(item):
            visit(key, depth + 1, 0)
            label = len(tree.dotted((key,))) if isinstance(value, tree.Node) else 0
            visit(value, depth + 1, name_length + label + 1)

    visit(root, 0, 0)
