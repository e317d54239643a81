"""Whether a tensor's shards make it up."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A block of a tensor: where it starts along each axis, and how far it reaches."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)


def covers(shape: tuple[int, ...], shards: Sequence[Box]) -> bool:
    """Whether shards that lie within a tensor hold each of its elements once."""
    if sum(math.prod(shard.shape) for shard in shards) != math.prod(shape):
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
