"""The load pipeline: a manifest and a chunk source in; checked bytes out."""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from milepost_core.engine import workers
from milepost_core.engine.chunking import CHUNK_BYTES
from milepost_core.engine.codec import Codec, encoded_bound
from milepost_core.engine.tensors import Write
from milepost_core.engine.workers import Buffer
from milepost_core.format.boxes import Box
from milepost_core.format.chunk import Bytes, Header
from milepost_core.format.manifest import Manifest, Span, placements
from milepost_core.protocol.errors import IntegrityError
from milepost_core.protocol.retry import repeating

# A span, what to write it with, and at which offset.
Target: TypeAlias = tuple[Span, Write, int]


class ChunkSource(abc.ABC):
    @abc.abstractmethod
    def fetch(self, digest: str, buffer: Buffer) -> Bytes:
        """The stored object for a chunk, unchecked."""

    def expect(self, digests: Sequence[str]) -> None:  # noqa: B027
        """These will be fetched next, roughly in this order."""

    def distrust(self, digest: str) -> None:  # noqa: B027
        """What `fetch` gave for this chunk did not decode."""


class ChunkCache:
    """Raw chunks that need not be fetched. This base class keeps none."""

    def has(self, digest: str) -> bool:
        return False

    def get(self, digest: str, buffer: Buffer) -> Bytes | None:
        """The chunk's raw bytes, checked against the digest."""
        return None

    def add(self, digest: str, raw: Bytes) -> None:
        """Keep the chunk if there is room."""


class ChunkReader:
    """Gives chunks' raw bytes, always checked against their digests. For one thread at a time."""

    def __init__(self, source: ChunkSource, cache: ChunkCache | None = None) -> None:
        self._source, self._cache = source, cache or ChunkCache()
        self._codec = Codec()
        self._raw, self._base = Buffer(CHUNK_BYTES), Buffer(CHUNK_BYTES)
        self._object, self._base_object = (
            Buffer(encoded_bound(CHUNK_BYTES)),
            Buffer(encoded_bound(CHUNK_BYTES)),
        )
        self._last: tuple[str, Bytes] | None = None

    def span(self, manifest: Manifest, span: Span) -> memoryview:
        chunk = manifest.chunks[span.chunk]
        if self._last is None or self._last[0] != chunk.digest:
            self._last = chunk.digest, self.read(chunk.digest)
        if len(self._last[1]) != chunk.size:
            raise IntegrityError(f"chunk {chunk.digest[:16]} is not the size that the manifest gives")
        return self._last[1].data[span.offset : span.offset + span.length]

    def read(self, digest: str) -> Bytes:
        """The chunk's bytes, valid until the next call."""
        self._last = None
        try:  # bytes that were damaged on the way, and not in the store, come right when fetched again
            return repeating(lambda: self._decode(digest, self._object, self._raw), IntegrityError)
        except IntegrityError as error:
            self._source.distrust(digest)
            raise IntegrityError(f"chunk {digest[:16]}: {error}") from error

    def _decode(self, digest: str, stored: Buffer, raw: Buffer) -> Bytes:
        if (cached := self._cache.get(digest, raw)) is not None:
            return cached
        data = self._source.fetch(digest, stored)
        header = Header.parse(data)
        if header.digest != digest:
            raise IntegrityError("the object holds another chunk")
        if header.base is None:
            result = self._codec.decode(data, raw.take(header.size))
            self._cache.add(digest, result)
            return result
        if raw is self._base:
            raise IntegrityError("its base is itself a difference")
        base = self._decode(header.base, self._base_object, self._base)
        return self._codec.decode(data, raw.take(header.size), base)


def read_manifest(source: ChunkSource, digest: str) -> Manifest:
    return Manifest.unpack(ChunkReader(source).read(digest).tobytes())


def into_tensors(manifest: Manifest, sinks: Mapping[int, Write]) -> Iterator[Target]:
    for index, write in sinks.items():
        for span, offset in placements(manifest.tensors[index]):
            yield span, write, offset


def into_boxes(manifest: Manifest, sinks: Mapping[tuple[int, Box], Write]) -> Iterator[Target]:
    for (index, box), write in sinks.items():
        for span, offset in placements(manifest.tensors[index], box):
            yield span, write, offset


def read(
    manifest: Manifest,
    wanted: Iterable[Target],
    source: ChunkSource,
    cache: ChunkCache,
    advance: Callable[[int], None],
    alone: bool = False,
) -> None:
    """Write spans to their places, fetching each chunk that they need once, and no other."""
    targets: dict[str, list[Target]] = defaultdict(list)
    for target in wanted:
        targets[manifest.chunks[target[0].chunk].digest].append(target)
    digests = list(targets)
    source.expect([digest for digest in digests if not cache.has(digest)])
    stopped = False

    def new_worker() -> Callable[[str], None]:
        reader = ChunkReader(source, cache)

        def deliver(digest: str) -> None:
            for span, write, offset in targets[digest]:
                data = reader.span(manifest, span)
                if not stopped:
                    write(offset, data)
                    advance(span.length)

        return deliver

    try:
        workers.run(digests, new_worker, 1 if alone else workers.THREADS)
    finally:
        stopped = True  # after an interrupt, a worker still on its way must leave the tensors alone
