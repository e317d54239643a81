"""Decides whether a save is full or a delta, and what each of its chunks is subtracted from."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from milepost_core.engine import chunking, workers
from milepost_core.engine.chunking import Cut
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.tensors import Snapshot, TensorSource
from milepost_core.format import tree
from milepost_core.format.chunk import digest_of
from milepost_core.format.manifest import Chunk, Manifest, fingerprint_of

# An optimizer's moments change so much from save to save that a difference seldom pays. So only a few of
# their large chunks are cached, as a trial, and the rest once a difference from one of those has paid.
_MOMENT = re.compile(r"(^|[./])((max_)?exp_avg(_sq)?|momentum_buffer|mu|nu)($|[./])")
_TRIAL_CHUNKS, _LARGE_BYTES = 8, 1 << 20


@dataclass(frozen=True, slots=True)
class Policy:
    full_every: int = 10
    threshold_bytes: int = 1 << 20


class Baseline:
    """An earlier save of some tensors, as far as the next save of them cares."""

    def __init__(self, manifest: Manifest, version: int, delta_from: int | None) -> None:
        self.full_version = version if delta_from is None else delta_from
        self.generation = manifest.generation
        self.chunks = {chunk.slot: chunk for chunk in manifest.chunks}
        self.tensors = {tensor.slot: tensor for tensor in manifest.tensors if tensor.nbytes}

    def replaces(self, older: "Baseline") -> bool:
        """Whether this has most of the older one's bytes under the same names, and so is its successor."""
        shared = sum(tensor.nbytes for key, tensor in older.tensors.items() if key in self.tensors)
        return 2 * shared >= sum(tensor.nbytes for tensor in older.tensors.values())


@dataclass(frozen=True, slots=True)
class Plan:
    cuts: list[Cut]
    tensor_slots: list[str]
    moving: Set[int]
    # The slots whose chunk is worth caching, should it turn out to be the base for later saves.
    to_cache: Set[str]
    # The digests of the save before, which the service probably still has.
    stored: Set[str]
    # The rest is set for a delta save. `bases` maps a slot to a digest in the cache.
    bases: dict[str, str] = field(default_factory=dict)
    generation: int = 0
    delta_from: int | None = None
    # The slots that keep their base only if the difference pays.
    on_trial: Set[str] = frozenset()


def plan(snapshot: Snapshot, baselines: Sequence[Baseline], policy: Policy, cache: ChunkCache) -> Plan:
    """Plan a save, given earlier ones, newest first."""
    tensors, names = snapshot.tensors, chunking.source_names(snapshot)
    keys = [chunking.slot_of([tensor.dtype, name]) for name, tensor in zip(names, tensors, strict=True)]

    def shared_bytes(candidate: Baseline) -> int:
        return sum(
            tensor.nbytes for key, tensor in zip(keys, tensors, strict=True) if key in candidate.tensors
        )

    baseline = max(baselines, key=shared_bytes, default=None)
    before = {i: baseline.tensors[key] for i, key in enumerate(keys) if baseline and key in baseline.tensors}
    moving = {index for index, old in before.items() if old.moving}
    worth_deltas = snapshot.nbytes > policy.threshold_bytes and policy.full_every > 1
    earlier = baseline.chunks if baseline else {}
    stored = {chunk.digest for chunk in earlier.values()}

    def moments(cuts: list[Cut]) -> list[str]:
        """The slots of moments, unless a difference has paid for one."""
        slots = [cut.slot for cut in cuts if _is_moment(names[cut.pieces[0].tensor], cut.size)]
        return [] if any(slot in earlier and _is_difference(earlier[slot]) for slot in slots) else slots

    if baseline and worth_deltas and baseline.generation + 1 < policy.full_every:
        # The groups stay as they were, so that each lines up with its base.
        cuts = chunking.cut(snapshot, names, moving)
        bases = {}
        for cut in cuts:
            if (chunk := baseline.chunks.get(cut.slot)) and (
                base := next(filter(cache.has, (chunk.base, chunk.digest)), None)
            ):
                bases[cut.slot] = base
        if bases:
            # A slot whose base was evicted is not cached again: that would evict another.
            to_cache = {cut.slot for cut in cuts if cut.slot in bases or cut.slot not in baseline.chunks}
            on_trial, generation = set(moments(cuts)), baseline.generation + 1
            to_cache -= on_trial
            return Plan(
                cuts, keys, moving, to_cache, stored, bases, generation, baseline.full_version, on_trial
            )

    def note_if_moved(index: int) -> None:
        if _fingerprint(tensors[index]) != before[index].fingerprint:
            moving.add(index)

    still = [index for index, old in before.items() if not old.moving and chunking.is_small(tensors[index])]
    workers.run(still, lambda: note_if_moved, snapshot.threads)
    cuts = chunking.cut(snapshot, names, moving)
    to_cache = {cut.slot for cut in cuts} - _beyond_trial(moments(cuts)) if worth_deltas else set()
    return Plan(cuts, keys, moving, to_cache, stored)


def unlikely_bases(manifest: Manifest) -> set[str]:
    """The digests of a checkpoint's chunks that a process which loads it need not cache."""
    moments = {
        span.chunk: manifest.chunks[span.chunk]
        for name, index in tree.tensor_indexes(manifest.tree).items()
        for shard in manifest.tensors[index].shards
        for span in shard.spans
        if _is_moment(name, manifest.chunks[span.chunk].size)
    }
    chunks = [moments[index] for index in sorted(moments)]
    return set() if any(map(_is_difference, chunks)) else _beyond_trial([chunk.digest for chunk in chunks])


def _is_moment(name: str, chunk_bytes: int) -> bool:
    return chunk_bytes >= _LARGE_BYTES and _MOMENT.search(name) is not None


def _is_difference(chunk: Chunk) -> bool:
    return chunk.base != chunk.digest


def _beyond_trial(moments: list[str]) -> set[str]:
    return set(moments) - set(moments[:: -(-len(moments) // _TRIAL_CHUNKS) or 1])


def _fingerprint(small: TensorSource) -> str:
    if not small.nbytes:
        return fingerprint_of([])
    raw = np.empty(small.nbytes, np.uint8)
    small.read(0, raw.data)
    return fingerprint_of([digest_of(raw)])
