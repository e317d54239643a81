"""Cuts a byte range of a tensor into small boxes, so that no step needs a copy of the whole."""

from collections.abc import Iterator

from milepost_core.format.boxes import Box, spanning

SLAB_BYTES = 4 << 20


def spans(start: int, stop: int, width: int) -> Iterator[tuple[int, int]]:
    """A range of elements of this width, a slab at a time."""
    step = max(1, SLAB_BYTES // width)
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def pieces(shape: tuple[int, ...], width: int, offset: int, size: int) -> Iterator[tuple[Box, slice]]:
    """Boxes that cover `size` bytes from `offset`, each with its place in a buffer of those bytes."""
    position = 0
    for start, stop in spans(offset // width, (offset + size) // width, width):
        for box in spanning(shape, start, stop):
            yield box, slice(position, position := position + box.size * width)
