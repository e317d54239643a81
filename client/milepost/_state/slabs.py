"""Cuts a byte range of a tensor into small boxes, so that no step needs a copy of the whole."""

import math
from collections.abc import Iterator
from typing import TypeAlias

SLAB_BYTES = 4 << 20

# An index: some positions, then one slice. What it selects is consecutive in C order.
Box: TypeAlias = tuple[int | slice, ...]


def spans(start: int, stop: int, width: int) -> Iterator[tuple[int, int]]:
    """A range of elements of this width, a slab at a time."""
    step = max(1, SLAB_BYTES // width)
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def pieces(shape: tuple[int, ...], width: int, offset: int, size: int) -> Iterator[tuple[Box, slice]]:
    """Boxes that cover `size` bytes from `offset`, each with its place in a buffer of those bytes."""
    position = 0
    for start, stop in spans(offset // width, (offset + size) // width, width):
        for box, count in _boxes(shape, start, stop, ()):
            yield box, slice(position, position + count * width)
            position += count * width


def _boxes(shape: tuple[int, ...], start: int, stop: int, outer: Box) -> Iterator[tuple[Box, int]]:
    inner = shape[1:]
    row = math.prod(inner)
    first, last = -(-start // row), stop // row  # the rows that are covered whole
    if first > last:
        yield from _boxes(inner, start - last * row, stop - last * row, (*outer, last))
        return
    if start < first * row:
        yield from _boxes(inner, start - (first - 1) * row, row, (*outer, first - 1))
    if first < last:
        yield (*outer, slice(first, last)), (last - first) * row
    if last * row < stop:
        yield from _boxes(inner, 0, stop - last * row, (*outer, last))
