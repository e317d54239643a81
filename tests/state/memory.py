"""A checkpoint held in memory, and a comparison that overlooks nothing."""

import collections
import dataclasses
import enum
import struct
import sys
import types
from argparse import Namespace

import msgpack
import numpy as np

from milepost._state.capture.snapshot import snapshot
from milepost._state.restore.plan import Restore
from milepost_core.format import dtypes, tree
from milepost_core.format.dtypes import TensorInfo


def ranges(info, elements):
    step = max(elements, info.nbytes // dtypes.itemsize(info.dtype) // 41) * dtypes.itemsize(info.dtype)
    return [(start, min(start + step, info.nbytes)) for start in range(0, info.nbytes, step)]


class Saved:
    """Bytes move in small ranges, of other sizes and in another order on the way back."""

    def __init__(self, record, settings=None, **options):
        taken = snapshot(record, settings, **options)
        self.sources = taken.tensors
        self.tensors = [TensorInfo(each.dtype, each.shape) for each in taken.tensors]
        self.tree = tree.parse(msgpack.unpackb(msgpack.packb(taken.tree)), len(self.tensors))
        assert msgpack.packb(self.tree) == msgpack.packb(taken.tree)
        self.data = [memoryview(bytearray(each.nbytes)) for each in self.tensors]
        for source, data in zip(taken.tensors, self.data, strict=True):
            for start, stop in ranges(source, 7):
                source.read(start, data[start:stop])

    @property
    def names(self):
        return list(tree.tensor_indexes(self.tree))

    def plan(self, **options):
        return Restore(self.tree, self.tensors, **options)

    def fetched(self, **options):
        sinks = self.plan(**options).sinks
        return [name for name, index in tree.tensor_indexes(self.tree).items() if index in sinks]

    def load(self, **options):
        restore = self.plan(**options)
        for index, write in restore.sinks.items():
            for start, stop in reversed(ranges(self.tensors[index], 5 + index % 7)):
                write(start, self.data[index][start:stop].toreadonly())
        return restore.finish()


def round_trip(value, **options):
    return Saved(value).load(**options)


def exact(value):
    """A form that is equal for two values only if their types, order and bits are."""
    cls, torch = type(value), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().resolve_neg()
        if not plain.is_complex():
            plain = plain.view(getattr(torch, f"int{8 * plain.element_size()}"))
        data = plain.clone(memory_format=torch.contiguous_format).reshape(-1).untyped_storage()
        return cls, value.dtype, tuple(value.shape), value.requires_grad, bytes(data.tolist())
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        return cls, value.dtype, value.shape, value.tobytes()
    if isinstance(value, enum.Enum | type):
        return cls, value
    attributes = exact(vars(value)) if cls is not dict and getattr(value, "__dict__", None) else None
    if isinstance(value, float | complex):
        return cls, struct.pack("dd", value.real, value.imag), attributes
    if isinstance(value, int):
        return cls, hex(value), attributes
    if isinstance(value, dict):
        items = [(exact(key), exact(each)) for key, each in value.items()]
        return cls, items, attributes, getattr(value, "default_factory", None)
    if isinstance(value, set | frozenset):
        return cls, sorted(repr(exact(each)) for each in value), attributes
    if isinstance(value, list | tuple | collections.deque):
        return cls, [exact(each) for each in value], attributes, getattr(value, "maxlen", None)
    if dataclasses.is_dataclass(value):
        return cls, [exact(getattr(value, field.name)) for field in dataclasses.fields(value)], attributes
    if isinstance(value, Namespace | types.SimpleNamespace):
        return cls, attributes
    return cls, value, repr(value), attributes
