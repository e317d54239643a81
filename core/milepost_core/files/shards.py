"""Reading a tensor whose shards lie in several files."""

import operator
from collections.abc import Mapping

import numpy as np

from milepost_core.files.contents import Found
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box, spanning, strides


def joined(shape: tuple[int, ...], shards: Mapping[Box, Found]) -> Found:
    """The shards cover the shape exactly, and have one dtype."""
    dtype = next(iter(shards.values())).dtype
    width = dtypes.itemsize(dtype)

    def read(offset: int, out: memoryview) -> None:
        elements = np.frombuffer(out, dtypes.bits_dtype(width))
        first, done = offset // width, 0
        for wanted in spanning(shape, first, first + len(elements)):
            target = elements[done : done + wanted.size].reshape(wanted.shape)
            for box, shard in shards.items():
                # `wanted` is one run of the tensor, so what a shard has of it is one run of the shard.
                if (both := wanted.overlap(box)).size:
                    part = np.empty(both.size, elements.dtype)
                    shard.read(_start(both, box) * width, part.view(np.uint8).data)
                    target[both.slices(wanted)] = part.reshape(both.shape)
            done += wanted.size

    return Found(dtype, shape, read, None)


def run_start(box: Box, shape: tuple[int, ...]) -> int | None:
    """The element at which a box begins, if it is one run of a tensor of this shape."""
    if not box.size:
        return 0
    extent = 1 + sum((length - 1) * step for length, step in zip(box.shape, strides(shape), strict=True))
    return _start(box, Box.whole(shape)) if extent == box.size else None


def _start(inner: Box, outer: Box) -> int:
    return sum(map(operator.mul, map(operator.sub, inner.offset, outer.offset), strides(outer.shape)))
