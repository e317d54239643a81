"""Arithmetic on boxes, which are rectangular blocks of a tensor's elements."""

import itertools
import math
import operator
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A block of a tensor: where it starts along each axis, and how far it reaches."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        """The elements that are in both. Its size is 0 if there are none."""
        start = tuple(map(max, self.offset, other.offset))
        ends = (map(operator.add, *box) for box in (self, other))
        return Box(start, tuple(max(min(a, b) - at, 0) for at, a, b in zip(start, *ends, strict=True)))

    def slices(self, outer: "Box | None" = None) -> tuple[slice, ...]:
        """The slices that select this box from the whole tensor, or from an array that holds `outer`."""
        start = map(operator.sub, self.offset, outer.offset) if outer else self.offset
        return tuple(slice(at, at + length) for at, length in zip(start, self.shape, strict=True))


def strides(shape: tuple[int, ...]) -> list[int]:
    """In elements, for C order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def spanning(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold the elements from `start` to `stop`, in C order. The shape has an axis."""
    steps = strides(shape)
    while start < stop:
        offset = tuple(start // step % length for step, length in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // steps[axis], shape[axis] - offset[axis])
        yield Box(offset, (*(1,) * axis, count, *shape[axis + 1 :]))
        start += count * steps[axis]


def shared_runs(first: Box, second: Box) -> Iterator[tuple[int, int, int]]:
    """The runs of elements that both boxes hold in C order: where in the first, in the second, how many."""
    if first == second:
        yield 0, 0, first.size
    elif (both := first.overlap(second)).size:
        # Past the last axis along which the two differ, their elements follow each other alike.
        last = max(
            axis for axis, n in enumerate(both.shape) if n < max(first.shape[axis], second.shape[axis])
        )

        def starts(outer: Box) -> Iterator[int]:
            corners = Box(both.offset, (*both.shape[:last], *(1,) * (len(both.shape) - last)))
            axes = zip(corners.slices(outer), strides(outer.shape), strict=True)
            return map(sum, itertools.product(*(range(cut.start * n, cut.stop * n, n) for cut, n in axes)))

        yield from zip(starts(first), starts(second), itertools.repeat(math.prod(both.shape[last:])))


def covers(shape: tuple[int, ...], shards: Sequence[Box]) -> bool:
    """Whether shards that lie within a tensor hold each of its elements once."""
    if sum(shard.size for shard in shards) != math.prod(shape):
        return False
    if len(shards) < 2:
        return True
    # Move every cut along every axis to a random place. The volumes still add up if the shards tile the
    # tensor, and otherwise by a chance below 2**-56. Comparing shards in pairs would take quadratic time.
    moved: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(64))

    def volume(box: Box) -> int:
        sides = enumerate(zip(box.offset, box.shape, strict=True))
        return math.prod(moved[axis, at + n] - moved[axis, at] for axis, (at, n) in sides)

    return sum(map(volume, shards)) == volume(Box.whole(shape))
