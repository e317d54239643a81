"""The plan of a joint save: which tensors the checkpoint has, and which rank uploads each shard."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from milepost._distributed.metadata import Part, Pick, RankMetadata
from milepost.errors import UnsupportedRecord
from milepost_core.engine.deltas import fingerprint_of
from milepost_core.format import tree, variants
from milepost_core.format.boxes import Box, covers
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.manifest import Chunk, Manifest, Shard, Span, StoredTensor
from milepost_core.format.tree import BLOB, TENSOR, Item, Node


@dataclass
class _Tensor:
    name: str
    info: TensorInfo
    digests: dict[Box, bytes] = field(default_factory=dict)
    holders: dict[Box, dict[int, Pick]] = field(default_factory=dict)


class SavePlan:
    """The same state is divided in the same way each time, as deltas need."""

    def __init__(self, metadata: Sequence[RankMetadata]) -> None:
        tensors, places = _identify(metadata)
        trees = [_renumber(of_rank.tree, iter(own)) for of_rank, own in zip(metadata, places, strict=True)]
        self.tree = variants.unite(trees)
        self.ranks = [variants.difference(self.tree, own) for own in trees]
        self.picks: list[list[Pick]] = [[] for _ in metadata]
        self._tensors: list[tuple[TensorInfo, list[tuple[Box, int, Pick]]]] = []
        loads = [0] * len(metadata)
        for tensor in tensors:
            if not covers(tensor.info.shape, list(tensor.holders)):
                raise UnsupportedRecord(
                    f"cannot store {tensor.name!r}: the ranks' shards do not make up its shape, "
                    f"{tensor.info.shape}. Every rank that has a shard of it must save it, under that name"
                )
            shards = []
            for box, holders in sorted(tensor.holders.items()):
                rank = min(holders, key=loads.__getitem__)
                loads[rank] += TensorInfo(tensor.info.dtype, box.shape).nbytes
                self.picks[rank].append(holders[rank])
                shards.append((box, rank, holders[rank]))
            self._tensors.append((tensor.info, shards))

    def manifest(self, parts: Sequence[Part]) -> Manifest:
        chunks: list[Chunk] = []
        uploaded: dict[tuple[int, Pick], tuple[StoredTensor, tuple[Span, ...]]] = {}
        for rank, part in enumerate(parts):
            for pick, stored in zip(part.picks, part.manifest.tensors, strict=True):
                spans = tuple(
                    span._replace(chunk=span.chunk + len(chunks)) for span in stored.shards[0].spans
                )
                uploaded[rank, pick] = stored, spans
            chunks += part.manifest.chunks
        tensors = []
        for info, shards in self._tensors:
            found = [(box, *uploaded[rank, pick]) for box, rank, pick in shards]
            prints = [stored.fingerprint for _, stored, _ in found]
            tensors.append(
                StoredTensor(
                    info.dtype,
                    info.shape,
                    tuple(Shard(*box, spans) for box, _, spans in found),
                    prints[0] if len(prints) == 1 else fingerprint_of(prints),
                    has_nan=any(stored.has_nan for _, stored, _ in found),
                    slot=found[0][1].slot if found else "",
                    moving=any(stored.moving for _, stored, _ in found),
                )
            )
        generation = max(part.manifest.generation for part in parts)
        return Manifest(self.tree, tensors, chunks, generation, ranks=self.ranks if any(self.ranks) else [])


def _identify(metadata: Sequence[RankMetadata]) -> tuple[list[_Tensor], list[list[int]]]:
    """The distinct tensors, and for each rank which of them each of its tensor nodes is."""
    # One name within one mesh is one tensor.
    named: dict[Hashable, _Tensor] = {}
    nodes: list[list[Hashable]] = [[] for _ in metadata]
    for rank, of_rank in enumerate(metadata):
        for name, _, node in tree.named_nodes(of_rank.tree):
            held = of_rank.tensors[index := node.detail["index"]]
            info = TensorInfo(held.dtype, held.shape)
            nodes[rank].append(key := (name, info, (rank,) if held.mesh is None else held.mesh))
            tensor = named.setdefault(key, _Tensor(name, info))
            for number, (box, digest) in enumerate(held.shards):
                if math.prod(box.shape):
                    tensor.digests[box] = bytes(digest)
                    tensor.holders.setdefault(box, {})[rank] = Pick(index, number)

    # Across meshes it is one if the contents agree.
    alike: dict[Hashable, _Tensor] = {}
    for label, tensor in named.items():
        first = named[label] = alike.setdefault(
            (tensor.name, tensor.info, frozenset(tensor.digests.items())), tensor
        )
        for box, holders in tensor.holders.items():
            first.holders[box] = first.holders[box] | holders

    # And two names for the same memory on every rank are one.
    tensors: list[_Tensor] = []
    tied: dict[Hashable, int] = {}
    places = {}
    for tensor in alike.values():
        memory = frozenset((box, *holder) for box, each in tensor.holders.items() for holder in each.items())
        places[id(tensor)] = tied.setdefault((tensor.info, memory or id(tensor)), len(tensors))
        if places[id(tensor)] == len(tensors):
            tensors.append(tensor)
    return tensors, [[places[id(named[key])] for key in keys] for keys in nodes]


def _renumber(item: Item, places: Iterator[int]) -> Item:
    if not isinstance(item, Node):
        return item
    if item.kind in (TENSOR, BLOB):
        return item._replace(detail=item.detail | {"index": next(places)})
    return item._replace(values=item.values and [_renumber(value, places) for value in item.values])
