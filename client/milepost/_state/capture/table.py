"""The tensor table of a snapshot: one place for each distinct tensor, in the precision to be stored."""

import math
from collections.abc import Hashable

import numpy as np

from milepost._state import casts
from milepost._state.backends.live import LiveArray, SplitArray
from milepost._state.backends.numpy import NumpyArray
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.nodes import Refusal
from milepost_core.engine.tensors import TensorSource
from milepost_core.format import dtypes
from milepost_core.format.manifest import ShardOf
from milepost_core.format.tree import BLOB, TENSOR, Node


class TensorTable:
    def __init__(self, float_dtype: str | None) -> None:
        self.sources: list[TensorSource] = []
        self.split: dict[int, ShardOf] = {}
        self.elsewhere: set[int] = set()
        self._float_dtype = float_dtype
        # Each source keeps its array alive, so no address in here is reused.
        self._indexes: dict[Hashable, int] = {}
        self._frozen: set[int] = set()

    def note_frozen(self, owner: object) -> None:
        self._frozen |= torch_tensors.frozen_addresses(owner)

    def add_tensor(self, array: LiveArray) -> Node:
        index = self._indexes.get(array.identity)
        if index is None:
            index = len(self.sources)
            if isinstance(array, SplitArray):
                self._add_shards(array)
            else:
                self.sources.append(self._source(array))
            if 0 not in array.shape:
                self._indexes[array.identity] = index
        detail = {"index": index, **array.detail}
        if self.sources[index].dtype != array.dtype:
            detail["dtype"] = array.dtype
        return Node(TENSOR, detail)

    def add_blob(self, data: bytes | bytearray) -> Node:
        private = NumpyArray(np.frombuffer(bytes(data), np.uint8))
        self.sources.append(TensorSource("uint8", private.shape, private.read))
        return Node(BLOB, {"index": len(self.sources) - 1, "type": type(data).__name__})

    def _add_shards(self, array: SplitArray) -> None:
        first = len(self.sources)
        self.sources += [self._source(shard) for _, shard in array.shards]
        offsets: list[tuple[int, ...] | None] = [offset for offset, _ in array.shards]
        if not offsets:
            shape = array.shape if array.group is None else (0,)
            self.sources.append(TensorSource(self._stored_dtype(array), shape, array.read))
        if array.group is not None:
            for index, offset in enumerate(offsets or [None], first):
                self.split[index] = ShardOf(first, array.shape, offset, array.group)
        if array.is_elsewhere:
            self.elsewhere.add(first)

    def _stored_dtype(self, array: LiveArray) -> str:
        """A tensor with no dimensions is often a count, and casting it would save nothing."""
        is_cast = dtypes.is_float(array.dtype) and array.shape
        return self._float_dtype if self._float_dtype and is_cast else array.dtype

    def _source(self, array: LiveArray) -> TensorSource:
        dtype, read, target = array.dtype, array.read, self._stored_dtype(array)
        frozen = torch_tensors.is_frozen(array, self._frozen)
        if target == dtype:
            return TensorSource(dtype, array.shape, read, frozen, None, array.is_thread_bound)
        if damage := casts.find_damage(read, math.prod(array.shape), dtype, target):
            raise Refusal(damage, "Use FullPrecisionSettings, or a float_dtype with a wider range")
        return TensorSource(
            target, array.shape, casts.cast_reader(read, dtype, target), frozen, None, array.is_thread_bound
        )
