"""What the rest of this package knows of an array, whichever framework it belongs to."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from milepost_core.format.chunk import Bytes


class LiveArray(ABC):
    """An array in memory. `read` and `write` move its bytes, little-endian in C order, from any thread."""

    __slots__ = ("detail", "device", "dtype", "identity", "shape", "value")

    value: Any  # the framework's own object
    dtype: str
    shape: tuple[int, ...]
    device: Any
    # What a tensor node needs beside its index: `framework`, and whatever that framework adds.
    detail: dict[str, Any]
    # Equal for two views of the same elements in the same order. Valid only while this object lives.
    identity: Hashable

    @property
    @abstractmethod
    def writable(self) -> bool:
        """Whether every element can be given its own value in place."""

    @property
    def is_thread_bound(self) -> bool:
        """Whether only the thread that trains may touch it, as with Apple's GPUs."""
        return False

    @abstractmethod
    def read(self, offset: int, buffer: memoryview) -> None: ...

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None: ...

    def memory(self) -> Bytes | None:
        """Its bytes, if they lie in the host's memory just as `write` takes them."""
        return None

    def written(self) -> None:  # noqa: B027
        """Called once after the last write."""


class SplitArray(LiveArray):
    """An array of which this process has only some shards, each at an offset.

    `group` is the first of the ranks that hold it once between them, or None if this one has all of it.
    """

    __slots__ = ("group", "is_elsewhere", "shards")

    def __init__(
        self,
        like: LiveArray,
        shape: tuple[int, ...],
        shards: Sequence[tuple[tuple[int, ...], LiveArray]],
        group: int | None = 0,
    ) -> None:
        self.value, self.shape, self.group = self, shape, group
        # This rank is not among those that hold it.
        self.is_elsewhere = False
        self.dtype, self.device, self.detail = like.dtype, like.device, dict(like.detail)
        self.shards = [(offset, shard) for offset, shard in shards if 0 not in shard.shape]
        self.identity = (shape, *((offset, shard.identity) for offset, shard in self.shards))
        if not self.shards:
            self.identity = id(self)

    @property
    def writable(self) -> bool:
        return True

    def read(self, offset: int, buffer: memoryview) -> None:
        raise NotImplementedError("only its shards have bytes")

    def write(self, offset: int, data: memoryview) -> None:
        raise NotImplementedError("only its shards have bytes")


def can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True
