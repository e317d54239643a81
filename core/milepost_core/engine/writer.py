"""The save pipeline: a snapshot in; chunks and a manifest out."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from milepost_core.engine import workers
from milepost_core.engine.chunking import CHUNK_BYTES, Cut
from milepost_core.engine.codec import Base, Codec, encoded_bound
from milepost_core.engine.deltas import Plan, fingerprint_of
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.tensors import Snapshot
from milepost_core.engine.workers import Buffer, Pool
from milepost_core.format import dtypes
from milepost_core.format.chunk import Bytes, digest_of
from milepost_core.format.manifest import Chunk, Manifest, Shard, Span, StoredTensor
from milepost_core.protocol.uploads import OfferReply

_BATCH_BYTES = 17 << 20
_BATCH_CHUNKS = 64
# A float is NaN when its bits, less the sign, exceed those of infinity.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}
_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True, slots=True)
class Encoded:
    digest: str
    base: str | None
    data: Bytes


class ChunkSink(Protocol):
    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        """Keep these chunks for this save, and say which of them, and of the bases, are there."""

    def put(self, objects: Sequence[Encoded]) -> Sequence[str]:
        """Store the objects. Returns the digests of differences that must be sent alone instead."""


@dataclass(frozen=True, slots=True)
class _Piece:
    """What the manifest needs to know of a piece of a tensor, once it has been read."""

    span: Span
    digest: str
    has_nan: bool


class Scratch:
    """The memory that saves work in. Keeping it spares the next save the cost of fresh pages."""

    def __init__(self) -> None:
        self.raw = Pool(lambda: Buffer(_BATCH_BYTES))
        self.encoded = Pool(lambda: Buffer(_BATCH_BYTES + _BATCH_CHUNKS * 256))
        self.codecs = Pool(lambda: (Codec(), Buffer(CHUNK_BYTES)))


def write_chunks(
    snapshot: Snapshot,
    plan: Plan,
    sink: ChunkSink,
    cache: ChunkCache,
    scratch: Scratch,
    advance: Callable[[int], None] = lambda _: None,
) -> Manifest:
    save = _Save(snapshot, plan, sink, cache, scratch, advance)
    workers.run(list(_batches(plan.cuts)), lambda: save.store, snapshot.threads)
    return save.manifest()


def write_manifest(manifest: Manifest, sink: ChunkSink) -> str:
    """Put it in the sink, after its chunks, and return its digest."""
    raw = np.frombuffer(manifest.pack(), np.uint8)
    digest = digest_of(raw)
    if sink.offer([digest], []).missing:
        out = np.empty(encoded_bound(len(raw)), np.uint8)
        sink.put([Encoded(digest, None, Codec().encode(raw, digest, 1, out))])
    return digest


def _batches(cuts: Sequence[Cut]) -> Iterator[range]:
    """Runs of chunks that share their round trips to the sink."""
    start = size = 0
    for index, cut in enumerate(cuts):
        if index > start and (size + cut.size > _BATCH_BYTES or index - start == _BATCH_CHUNKS):
            yield range(start, index)
            start, size = index, 0
        size += cut.size
    if cuts:
        yield range(start, len(cuts))


class _Save:
    """What the workers of one save share."""

    def __init__(
        self,
        snapshot: Snapshot,
        plan: Plan,
        sink: ChunkSink,
        cache: ChunkCache,
        scratch: Scratch,
        advance: Callable[[int], None],
    ) -> None:
        self.snapshot, self.plan, self.sink, self.cache = snapshot, plan, sink, cache
        self.scratch, self.advance = scratch, advance
        self.chunks: dict[int, Chunk] = {}
        self.pieces: list[dict[int, _Piece]] = [{} for _ in snapshot.tensors]
        self._claimed: set[str] = set()
        self._lock = threading.Lock()
        # Workers that shared a core would finish together, and leave the network idle until then.
        self.computing = threading.Semaphore(workers.cores())

    def claim(self, digest: str) -> bool:
        """True once per digest, so that equal chunks within a save are sent once."""
        with self._lock:
            first = digest not in self._claimed
            self._claimed.add(digest)
        return first

    def manifest(self) -> Manifest:
        tensors = []
        for index, source in enumerate(self.snapshot.tensors):
            pieces = [piece for _, piece in sorted(self.pieces[index].items())]
            shard = Shard((0,) * len(source.shape), source.shape, tuple(piece.span for piece in pieces))
            fingerprint = fingerprint_of([piece.digest for piece in pieces])
            has_nan = any(piece.has_nan for piece in pieces)
            hints = (self.plan.tensor_slots[index], index in self.plan.moving)
            tensors.append(StoredTensor(source.dtype, source.shape, (shard,), fingerprint, has_nan, *hints))
        chunks = [self.chunks[index] for index in range(len(self.chunks))]
        return Manifest(self.snapshot.tree, tensors, chunks, self.plan.generation, self.snapshot.files)

    def store(self, batch: range) -> None:
        with self.scratch.raw.lend() as raw, self.scratch.encoded.lend() as encoded:
            self._store(batch, raw, encoded)

    def _store(self, batch: range, for_raw: Buffer, for_encoded: Buffer) -> None:
        plan = self.plan
        cuts = {index: plan.cuts[index] for index in batch}
        # A private copy: what is encoded must be what was hashed, even if the tensor changes meanwhile.
        raws = dict(zip(batch, _split(for_raw, [cut.size for cut in cuts.values()]), strict=True))
        with self.computing:
            digests = {index: self._read(index, cut, raws[index]) for index, cut in cuts.items()}
        wanted = {index: plan.bases[cut.slot] for index, cut in cuts.items() if cut.slot in plan.bases}

        stored = self.sink.offer(list(dict.fromkeys(digests.values())), list(set(wanted.values())))
        usable = {index: base for index, base in wanted.items() if base in stored.bases}
        missing = [
            index for index in batch if digests[index] in stored.missing and self.claim(digests[index])
        ]
        while missing:
            # One after the other, so that small differences touch little memory.
            out, encoded = for_encoded.take(sum(encoded_bound(cuts[i].size) for i in missing)), []
            with self.computing:
                for i in missing:
                    encoded.append(self._encode(cuts[i], raws[i], digests[i], out, usable.get(i)))
                    out = out[len(encoded[-1].data) :]
            refused = self.sink.put(encoded)
            missing = [index for index in missing if digests[index] in refused and index in usable]
            usable = {index: base for index, base in usable.items() if index not in missing}

        for index, cut in cuts.items():
            digest = digests[index]
            # A stored difference cannot be a base, but its own base serves as well.
            base = stored.differences.get(digest) or usable.get(index) or digest
            if base == digest and cut.slot in plan.to_cache:
                self.cache.add(digest, raws[index])
            self.chunks[index] = Chunk(digest, cut.size, cut.slot, base)
            self.advance(cut.size)

    def _read(self, index: int, cut: Cut, raw: Bytes) -> str:
        """Fill `raw` with the chunk, note what the manifest needs of each piece, and return its digest."""
        at = 0
        for tensor, offset, length in cut.pieces:
            data = raw[at : at + length]
            self.snapshot.tensors[tensor].read(offset, data.data)
            piece = _Piece(Span(index, at, length), digest_of(data), holds_nan(data, cut.dtype))
            self.pieces[tensor][offset] = piece
            at += length
        return piece.digest if len(cut.pieces) == 1 else digest_of(raw)

    def _encode(self, cut: Cut, raw: Bytes, digest: str, out: Bytes, against: str | None) -> Encoded:
        width = dtypes.codec_width(cut.dtype)
        with self.scratch.codecs.lend() as (codec, for_base):
            if against and (cached := self.cache.get(against, for_base)) is not None:
                base = Base(against, cached)
                if codec.difference_pays(raw, width, base):
                    return Encoded(digest, against, codec.encode(raw, digest, width, out, base))
            return Encoded(digest, None, codec.encode(raw, digest, width, out))


def _split(buffer: Buffer, sizes: list[int]) -> list[Bytes]:
    """Parts of the buffer of these sizes, each aligned for any element type."""
    starts = np.cumsum([0, *(-(-size // 16) * 16 for size in sizes)]).tolist()
    whole = buffer.take(starts[-1])
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def holds_nan(data: Bytes, dtype: str) -> bool:
    dtype = _PARTS.get(dtype, dtype)
    if not len(data) or not dtypes.is_float(dtype):
        return False
    if dtype in _INFINITY:
        infinity = _INFINITY[dtype]
        return bool(data.view(np.int16).max() > infinity or data.view(np.uint16).max() > 0x8000 | infinity)
    values = data.view(dtypes.numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(values).any() if values.itemsize == 1 else np.isnan(values.max()))
