"""Sharded states without a framework."""

import numpy as np

from milepost._state.backends.live import SplitArray
from milepost._state.backends.numpy import NumpyArray


def whole(seed, shape=(480, 600)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def shard(array, rank, size, axis=0, group=0):
    step = -(-array.shape[axis] // size)
    own = array.take(range(array.shape[axis])[rank * step : (rank + 1) * step], axis)
    offset = tuple(rank * step if each == axis else 0 for each in range(array.ndim))
    return SplitArray(local := NumpyArray(own), array.shape, [(offset, local)], group)


def blank(rank, size, axis=0, group=0):
    return shard(np.zeros_like(whole(0)), rank, size, axis, group)


def same(first, second):
    return [(at, each.value.tobytes()) for at, each in first.shards] == [
        (at, each.value.tobytes()) for at, each in second.shards
    ]
