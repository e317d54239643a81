"""Where the bytes of a tensor, or of a box cut from it, lie in chunks."""

import itertools
import math
from collections.abc import Iterator

from milepost_core.format import dtypes
from milepost_core.format.boxes import Box
from milepost_core.format.manifest import Shard, Span, StoredTensor


def placements(tensor: StoredTensor, box: Box | None = None) -> Iterator[tuple[Span, int]]:
    """Each run of the box's bytes in a chunk, with its offset in the box. By default the box is the whole."""
    box = box or Box.whole(tensor.shape)
    itemsize = dtypes.itemsize(tensor.dtype)
    for shard in tensor.shards:
        spans, span, passed = iter(shard.spans), Span(0, 0, 0), 0
        for source, target, length in _runs(shard, box, itemsize):
            while length:
                while source >= passed + span.length:
                    passed, span = passed + span.length, next(spans)
                size = min(length, passed + span.length - source)
                yield Span(span.chunk, span.offset + source - passed, size), target
                source, target, length = source + size, target + size, length - size


def _runs(shard: Shard, box: Box, itemsize: int) -> Iterator[tuple[int, int, int]]:
    """The stretches of bytes that both hold, in order: where in the shard, where in the box, and how long."""
    if (shard.offset, shard.shape) == box:
        yield 0, 0, math.prod(box.shape) * itemsize
        return
    shared = [
        range(max(a, b), min(a + m, b + n))
        for a, m, b, n in zip(shard.offset, shard.shape, box.offset, box.shape, strict=True)
    ]
    if not all(shared):
        return
    # Past the last axis along which the two differ, their elements follow each other alike.
    last = max(
        axis for axis, both in enumerate(shared) if len(both) < max(shard.shape[axis], box.shape[axis])
    )
    length = math.prod(map(len, shared[last:])) * itemsize
    axes = [*shared[:last], shared[last][:1]]

    def starts(outer: Shard | Box) -> Iterator[int]:
        strides = [math.prod(outer.shape[axis + 1 :]) * itemsize for axis in range(len(axes))]
        steps = [
            [(i - at) * n for i in axis] for axis, at, n in zip(axes, outer.offset, strides, strict=False)
        ]
        return map(sum, itertools.product(*steps))

    yield from zip(starts(shard), starts(box), itertools.repeat(length))
