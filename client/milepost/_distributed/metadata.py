"""What one rank holds of a checkpoint, and the part of that which it uploads."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import blake3

from milepost_core.engine import chunking, workers
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.tensors import Snapshot, SplitSource, TensorSource
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import Item

_WINDOW_BYTES = 1 << 20


class Pick(NamedTuple):
    """A shard in a rank's memory: its tensor's place in the rank's table, and its own within that."""

    tensor: int
    shard: int


@dataclass(frozen=True, slots=True)
class HeldTensor(TensorInfo):
    # The ranks among which it is divided; None for an ordinary tensor.
    mesh: tuple[int, ...] | None
    # Each shard, with a digest that tells a replica from another value of the same name.
    shards: list[tuple[Box, bytearray]]


@dataclass(frozen=True, slots=True)
class RankMetadata:
    """A snapshot without its bytes."""

    tree: Item
    tensors: list[HeldTensor]

    @classmethod
    def of(cls, snapshot: Snapshot, ranks: int = 1) -> "RankMetadata":
        """Only what may have replicas among that many ranks is hashed."""
        tensors, digests = [], []
        for tensor in snapshot.tensors:
            mesh = tensor.mesh if isinstance(tensor, SplitSource) else None
            shards = [(Box(offset, shard.shape), bytearray()) for offset, shard in _shards(tensor)]
            tensors.append(HeldTensor(tensor.dtype, tensor.shape, mesh, shards))
            if ranks > len(mesh or [0]):
                digests += [(each[1], out) for each, (_, out) in zip(_shards(tensor), shards, strict=True)]
        workers.run(digests, lambda: functools.partial(_hash, Buffer(_WINDOW_BYTES)), snapshot.threads)
        return cls(snapshot.tree, tensors)

    def picks(self) -> list[Pick]:
        return [Pick(i, j) for i, tensor in enumerate(self.tensors) for j in range(len(tensor.shards))]


@dataclass(frozen=True, slots=True)
class Part:
    """What a rank has uploaded. Its manifest has each of the picks as a tensor."""

    picks: Sequence[Pick]
    manifest: Manifest
    delta_from: int | None


def narrow(snapshot: Snapshot, picks: Sequence[Pick]) -> Snapshot:
    """The picked shards, as tensors in their own right."""
    names = chunking.source_names(snapshot)
    return Snapshot(
        None,
        [
            dataclasses.replace(_shards(snapshot.tensors[i])[j][1], key=f"{names[i]}#{j}" if j else names[i])
            for i, j in picks
        ],
    )


def _shards(tensor: TensorSource) -> Sequence[tuple[tuple[int, ...], TensorSource]]:
    return tensor.shards if isinstance(tensor, SplitSource) else [((0,) * len(tensor.shape), tensor)]


def _hash(buffer: Buffer, task: tuple[TensorSource, bytearray]) -> None:
    shard, out = task
    size, itemsize = shard.nbytes, dtypes.itemsize(shard.dtype)
    step, digest = max(_WINDOW_BYTES // itemsize, 1) * itemsize, blake3.blake3()
    for offset in range(0, size, step):
        shard.read(offset, part := buffer.take(min(step, size - offset)).data)
        digest.update(part)
    out += digest.digest(16)
