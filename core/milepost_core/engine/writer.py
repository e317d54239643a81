"""The save pipeline: a snapshot in; chunks and a manifest out."""

import contextlib
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgpack
import numpy as np

from milepost_core.engine import deltas, workers
from milepost_core.engine.buffers import Buffer, Pool, Scratch
from milepost_core.engine.chunking import Cut
from milepost_core.engine.codec import Elements
from milepost_core.engine.deltas import Plan
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.sending import ChunkSink, RawChunk, Sender
from milepost_core.engine.tensors import Snapshot
from milepost_core.format import dtypes
from milepost_core.format.chunk import CHUNK_BYTES, Bytes, digest_of
from milepost_core.format.manifest import (
    MAX_VALUES,
    Chunk,
    Manifest,
    Shard,
    Span,
    StoredTensor,
    check_size,
    fingerprint_of,
)
from milepost_core.format.root import Root
from milepost_core.protocol.uploads import Part

# A float is NaN when its bits, less the sign, exceed those of infinity.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}
_CORES_FOR_EACH_CACHE_WRITER = 4
# More than a tensor or a chunk takes in a manifest, besides shapes.
_ENTRY_BYTES = 150


def write_chunks(
    snapshot: Snapshot,
    plan: Plan,
    sink: ChunkSink,
    cache: ChunkCache,
    scratch: Scratch,
    advance: Callable[[int], None],
    part: Part | None,
) -> tuple[Manifest, str]:
    """Store the chunks and their manifest. Returns that, and its digest."""
    chunks = [_TensorChunk(snapshot, cut, plan.bases.get(cut.slot)) for cut in plan.cuts]
    # Ranks that have the same chunks begin at different ones, and each is sent by the first to get there.
    start = len(chunks) * part.number // part.count if part else 0
    copies = any(chunk.is_copied for chunk in chunks)
    threads = scratch.begin(workers.cores(), copies + bool(plan.bases))
    if snapshot.is_thread_bound:
        threads = 0
    # For each digest, the chunk that later saves should subtract from whatever takes its place.
    next_bases: dict[str, str] = {}
    cache_buffers = Pool(lambda: Buffer(CHUNK_BYTES))

    def keep(chunk: RawChunk, digest: str) -> None:
        """It reads the tensors again. Should they have changed, the cache finds that out before any use."""
        if cache.wants(digest):
            with cache_buffers.lend() as buffer, chunk.lend(buffer) as raw:
                cache.add(digest, raw)

    def on_placed(chunk: RawChunk, digest: str, base: str | None) -> None:
        if isinstance(chunk, _TensorChunk):
            # A stored difference cannot be a base, but its own base serves as well.
            is_on_trial = chunk.cut.slot in plan.on_trial
            next_bases[digest] = base or (None if is_on_trial else chunk.base) or digest
            if next_bases[digest] == digest and chunk.cut.slot in plan.to_cache:
                caching.submit(lambda: keep(chunk, digest), lambda _: advance(0))

    with workers.Crew() as crew:
        caching = crew.lane(math.ceil(threads / _CORES_FOR_EACH_CACHE_WRITER))
        sender = Sender(crew, threads, sink, cache, scratch, plan.stored, on_placed, advance)
        sender.place(chunks[start:] + chunks[:start])
        manifest = _manifest(snapshot, plan, chunks, next_bases, is_part=part is not None)
        sender.place([packed := _PackedManifest(manifest)])
        sender.finish()
        while caching.busy:
            crew.wait()
    return manifest, packed.digest


def write_manifest(manifest: Manifest | Root, sink: ChunkSink, scratch: Scratch) -> str:
    """Store one whose chunks are there already, and return its digest."""
    packed = _PackedManifest(manifest)
    with workers.Crew() as crew:
        threads = scratch.begin(1, 0)
        sender = Sender(crew, threads, sink, ChunkCache(), scratch, (), lambda *_: None, lambda _: None)
        sender.place([packed])
        sender.finish()
    return packed.digest


def check_limits(snapshot: Snapshot) -> None:
    """Raise now whatever packing the manifest would raise after the upload."""
    check_size(snapshot.nbytes)
    files = snapshot.files and snapshot.files.pack()
    shapes = [tensor.shape for tensor in snapshot.tensors]
    known = len(msgpack.packb([snapshot.tree, files, shapes, shapes, shapes, list(snapshot.split.items())]))
    if known + _ENTRY_BYTES * (2 * len(shapes) + snapshot.nbytes // CHUNK_BYTES) < MAX_VALUES:
        return
    # It may be near a limit, so pack one with made-up digests.
    plan = deltas.plan(snapshot, [], deltas.Policy(), ChunkCache())
    chunks = [_TensorChunk(snapshot, cut, None) for cut in plan.cuts]
    for chunk in chunks:
        chunk.digest = secrets.token_hex(32)
        chunk.pieces = [_Piece(secrets.token_hex(32), False) for _ in chunk.cut.pieces]
    bases = {chunk.digest: secrets.token_hex(32) for chunk in chunks}
    _manifest(snapshot, plan, chunks, bases, is_part=True).pack()


class _PackedManifest(RawChunk):
    def __init__(self, manifest: Manifest | Root) -> None:
        self._raw = np.frombuffer(manifest.pack(), np.uint8)
        self.digest = digest_of(self._raw)
        super().__init__(len(self._raw), Elements(), shows_progress=False)

    def lend(self, buffer: Buffer) -> contextlib.nullcontext[Bytes]:
        return contextlib.nullcontext(self._raw)

    def examine(self, raw: Bytes) -> str:
        return self.digest


@dataclass(frozen=True, slots=True)
class _Piece:
    """What the manifest needs to know of a piece of a tensor, once it has been read."""

    digest: str
    has_nan: bool


class _TensorChunk(RawChunk):
    def __init__(self, snapshot: Snapshot, cut: Cut, base: str | None) -> None:
        self._tensors, self.cut = snapshot.tensors, cut
        self.is_copied = len(cut.pieces) > 1 or snapshot.tensors[cut.pieces[0].tensor].lend is None
        self.digest, self.pieces = "", list[_Piece]()
        super().__init__(cut.size, self._elements(), base)

    @contextlib.contextmanager
    def lend(self, buffer: Buffer) -> Iterator[Bytes]:
        first = self.cut.pieces[0]
        if not self.is_copied and (lend := self._tensors[first.tensor].lend):
            with lend() as memory:
                if memory is not None:
                    yield memory[first.offset : first.offset + first.length]
                    return
        # A private copy: what is encoded must be what was hashed, even if the tensor changes meanwhile.
        raw, at = buffer.take(self.size), 0
        for tensor, offset, length in self.cut.pieces:
            self._tensors[tensor].read(offset, raw[at : at + length].data)
            at += length
        yield raw

    def examine(self, raw: Bytes) -> str:
        pieces, at, has_nan = [], 0, holds_nan(raw, self.cut.dtype)
        for _, _, length in self.cut.pieces:
            data = raw[at : at + length]
            pieces.append(_Piece(digest_of(data), has_nan and holds_nan(data, self.cut.dtype)))
            at += length
        self.pieces, self.digest = pieces, pieces[0].digest if len(pieces) == 1 else digest_of(raw)
        return self.digest

    def _elements(self) -> Elements:
        dtype, pieces = self.cut.dtype, self.cut.pieces
        width, shapes = dtypes.codec_width(dtype), {self._tensors[piece.tensor].shape[1:] for piece in pieces}
        row = shapes.pop()
        columns = math.prod(row) * dtypes.itemsize(dtype) // width if row and not shapes else 0
        return Elements(
            width, dtypes.mantissa_bits(dtype), columns, columns and pieces[0].offset // width % columns
        )


def _manifest(
    snapshot: Snapshot, plan: Plan, chunks: list[_TensorChunk], next_bases: dict[str, str], is_part: bool
) -> Manifest:
    # A tensor's chunks are in the order of its bytes.
    parts: list[list[tuple[Span, _Piece]]] = [[] for _ in snapshot.tensors]
    for index, chunk in enumerate(chunks):
        at = 0
        for (tensor, _, length), piece in zip(chunk.cut.pieces, chunk.pieces, strict=True):
            parts[tensor].append((Span(index, at, length), piece))
            at += length
    tensors = []
    for index, (source, own) in enumerate(zip(snapshot.tensors, parts, strict=True)):
        shard = Shard((0,) * len(source.shape), source.shape, tuple(span for span, _ in own))
        fingerprint = fingerprint_of([piece.digest for _, piece in own])
        has_nan = any(piece.has_nan for _, piece in own)
        hints = (plan.tensor_slots[index], index in plan.moving)
        tensors.append(StoredTensor(source.dtype, source.shape, (shard,), fingerprint, has_nan, *hints))
    listed = [
        Chunk(each.digest, each.size, each.cut.slot, next_bases.get(each.digest, each.digest))
        for each in chunks
    ]
    return Manifest(
        snapshot.tree,
        tensors,
        listed,
        plan.generation,
        snapshot.files,
        split=snapshot.split if is_part or snapshot.split else None,
    )


def holds_nan(data: Bytes, dtype: str) -> bool:
    dtype = dtypes.real_part(dtype)
    if not len(data) or not dtypes.is_float(dtype):
        return False
    if dtype in _INFINITY:
        infinity = _INFINITY[dtype]
        return bool(data.view(np.int16).max() > infinity or data.view(np.uint16).max() > 0x8000 | infinity)
    values = data.view(dtypes.numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(values).any() if values.itemsize == 1 else np.isnan(values.max()))
