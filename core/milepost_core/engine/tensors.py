"""What the save and load pipelines know of a tensor: a type, a shape and a way to move its bytes.

Bytes are little-endian, in C order. Both pipelines call from several threads at once, on ranges that
do not overlap, are aligned to whole elements, and are no longer than a chunk.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from milepost_core.engine import workers
from milepost_core.format import tree
from milepost_core.format.chunk import Bytes
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.manifest import Manifest, ShardOf
from milepost_core.format.members import Files
from milepost_core.format.tree import Item
from milepost_core.protocol.catalog import Entry, EntryDetail

# (offset, buffer): fill the whole buffer with the tensor's bytes from that offset.
Read: TypeAlias = Callable[[int, memoryview], None]
# (offset, data): put the data at that offset of the tensor. The data is valid only during the call.
Write: TypeAlias = Callable[[int, memoryview], None]
# During the block, nothing changes the memory that it gives. It gives None if the bytes have left memory.
Lend: TypeAlias = Callable[[], AbstractContextManager[Bytes | None]]


@dataclass(frozen=True, slots=True)
class FreshMemory:
    """A `Write` into memory that nobody sees unless the load succeeds, so that chunks may be decoded there.

    A tensor that the user already has gets only bytes that have been checked.
    """

    data: Bytes
    # What keeps the memory alive.
    owner: object

    def __call__(self, offset: int, data: memoryview) -> None:
        self.data[offset : offset + len(data)] = np.frombuffer(data, np.uint8)


@dataclass(frozen=True, slots=True)
class TensorSource(TensorInfo):
    read: Read
    # Not expected to change between saves, so better not grouped with tensors that do.
    frozen: bool = False
    # What it is called from one save to the next, if not its name in the tree.
    key: str | None = None
    # Only the thread that took the snapshot may read it.
    is_thread_bound: bool = False
    # Set if the bytes are a private copy, which need not be copied again.
    lend: Lend | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A record ready to be stored. The tree is a private copy; the tensors may still be the live ones."""

    tree: Item
    tensors: list[TensorSource]
    files: Files | None = None
    # The tensors that are only shards, by their places.
    split: Mapping[int, ShardOf] = field(default_factory=dict)
    # Those of them that lie wholly on ranks of which this is not one.
    elsewhere: Collection[int] = ()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def is_thread_bound(self) -> bool:
        return any(tensor.is_thread_bound for tensor in self.tensors)

    @property
    def threads(self) -> int:
        """How many may read it."""
        return 1 if self.is_thread_bound else workers.cores()

    def reading_from(self, places: Iterable[tuple[Read, Lend | None]]) -> "Snapshot":
        """The same, with each tensor's bytes somewhere else."""
        tensors = [
            TensorSource(tensor.dtype, tensor.shape, read, tensor.frozen, tensor.key, lend=lend)
            for tensor, (read, lend) in zip(self.tensors, places, strict=True)
        ]
        return replace(self, tensors=tensors)


def detail_of(entry: Entry, contents: Manifest | Snapshot) -> EntryDetail:
    files = contents.files.describe() if contents.files else []
    return EntryDetail(**vars(entry), tensor_names=list(tree.tensor_indexes(contents.tree)), files=files)
