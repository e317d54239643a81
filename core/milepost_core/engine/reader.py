"""Reading one chunk: its objects from a source, and its raw bytes from those, checked against its digest."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from milepost_core.engine import workers
from milepost_core.engine.buffers import Buffer, Workbench
from milepost_core.engine.window import Attempt
from milepost_core.format import root
from milepost_core.format.chunk import Bytes, Header, UnknownFormat
from milepost_core.format.manifest import Manifest, Span
from milepost_core.format.root import Root
from milepost_core.format.views import JointView, View
from milepost_core.protocol.errors import DeserializeError, IntegrityError
from milepost_core.protocol.retry import repeating

_PARTS_AT_A_TIME = 16


class ChunkSource(abc.ABC):
    @abc.abstractmethod
    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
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

    def wants(self, digest: str) -> bool:
        """Whether it would add the chunk. One that it has already counts as just used."""
        return False

    def add(self, digest: str, raw: Bytes) -> None:
        """Keep a chunk that it wants, if there is room."""


class Objects(NamedTuple):
    """A chunk's object and, unless it has none or that is cached, its base's."""

    own: Bytes
    base: Bytes | None


def fetch_objects(
    source: ChunkSource,
    digest: str,
    buffers: Sequence[Buffer],
    is_cached: Callable[[str], bool],
    attempt: Attempt,
) -> Objects:
    def fetch(wanted: str, buffer: Buffer) -> tuple[Bytes, str | None]:
        header = Header.parse(data := source.fetch(wanted, buffer, attempt))
        if header.digest != wanted:
            raise IntegrityError("the object holds another chunk")
        return data, header.base

    own, base = fetch(digest, buffers[0])
    if base is None or is_cached(base):
        return Objects(own, None)
    of_base, deeper = fetch(base, buffers[1] if len(buffers) > 1 else Buffer(0))
    if deeper:
        raise IntegrityError("its base is itself a difference")
    return Objects(own, of_base)


def decode_objects(objects: Objects, bench: Workbench, out: Buffer, cache: ChunkCache) -> Bytes:
    """A base that had to be fetched is cached, since the next save will subtract from it too."""
    header, base = Header.parse(objects.own), None
    if header.base and objects.base is not None:
        base = bench.codec.decode(objects.base, bench.base.take(Header.parse(objects.base).size))
        if cache.wants(header.base):
            cache.add(header.base, base)
    elif header.base:
        base = cache.get(header.base, bench.base)
    return bench.codec.decode(objects.own, out.take(header.size), base)


@contextlib.contextmanager
def giving_up(source: ChunkSource, digest: str) -> Iterator[None]:
    """Around the last try at a chunk."""
    try:
        yield
    except IntegrityError as error:
        source.distrust(digest)
        if isinstance(error, UnknownFormat):
            raise DeserializeError(str(error)) from None
        raise IntegrityError(f"chunk {digest[:16]}: {error}") from error


def span_of(raw: Bytes, manifest: Manifest, span: Span) -> memoryview:
    chunk = manifest.chunks[span.chunk]
    if len(raw) != chunk.size:
        raise IntegrityError(f"chunk {chunk.digest[:16]} is not the size that the manifest gives")
    return raw.data[span.offset : span.offset + span.length]


class ChunkReader:
    """Gives chunks' raw bytes one after another, on the calling thread."""

    def __init__(self, source: ChunkSource) -> None:
        self._source, self._bench, self._buffers = source, Workbench(), (Buffer(0), Buffer(0))
        self._last: tuple[str, Bytes] | None = None
        # The size of an element in the chunk that was read last.
        self.width = 1

    def span(self, manifest: Manifest, span: Span) -> memoryview:
        digest = manifest.chunks[span.chunk].digest
        if self._last is None or self._last[0] != digest:
            self._last = digest, self.read(digest)
        return span_of(self._last[1], manifest, span)

    def read(self, digest: str) -> Bytes:
        """The chunk's bytes, valid until the next call."""

        def once() -> Bytes:
            objects = fetch_objects(self._source, digest, self._buffers, lambda _: False, Attempt())
            self.width = Header.parse(objects.own).width
            return decode_objects(objects, self._bench, self._bench.raw, ChunkCache())

        self._last = None
        # Bytes that were damaged on the way, and not in the store, come right when fetched again.
        with giving_up(self._source, digest):
            return repeating(once, IntegrityError)


class ManifestReader:
    """Reads manifests, a few at a time. `on_read` gets each one's size as MessagePack before it is parsed."""

    def __init__(self, source: ChunkSource, on_read: Callable[[int], None] = lambda _: None) -> None:
        self._source, self._on_read = source, on_read

    def view(
        self, digest: str, place: tuple[int, int] | None = None, files: Callable[[str], bool] | None = None
    ) -> View:
        stored = self.read(digest)
        if isinstance(stored, Root):
            return JointView(stored, self.parts, place, files)
        if stored.split is not None:
            raise DeserializeError("the manifest is only one part of a checkpoint")
        return View(stored, place)

    def read(self, digest: str) -> Manifest | Root:
        return self._unpack(ChunkReader(self._source).read(digest).tobytes())

    def parts(self, digests: Sequence[str]) -> Iterator[Manifest]:
        fetched: dict[str, bytes] = {}

        def fetch(digest: str) -> None:
            fetched[digest] = ChunkReader(self._source).read(digest).tobytes()

        for start in range(0, len(digests), _PARTS_AT_A_TIME):
            batch = digests[start : start + _PARTS_AT_A_TIME]
            fetched.clear()
            self._source.expect(distinct := list(dict.fromkeys(batch)))
            workers.run(distinct, lambda: fetch, _PARTS_AT_A_TIME)
            for digest in batch:
                if isinstance(part := self._unpack(fetched[digest]), Root) or part.split is None:
                    raise DeserializeError("the manifest is not one of a part")
                yield part

    def _unpack(self, data: bytes) -> Manifest | Root:
        self._on_read(Manifest.unpacked_size(data))
        return root.unpack(data)
