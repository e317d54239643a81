"""A checkpoint being downloaded as one stream of bytes."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import blake3

from milepost_core.engine import reader
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.window import Attempt
from milepost_core.files import layout
from milepost_core.files.globs import FileFilter
from milepost_core.format.chunk import Bytes
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_core.protocol.retry import Transient, retrying
from milepost_server import memory
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import leases
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

_PART_BYTES = 1 << 20
# A window of the stream, a chunk and its base, and the objects that they come from.
_STREAM_BYTES = 32 << 20
# Once the answer has begun, an error can only cut it short. So the store gets longer to recover.
_RETRY_SECS = 30


class _StreamedChunks(StoredChunks):
    retry_secs = 0

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        def once() -> Bytes:
            try:
                return StoredChunks.fetch(self, digest, buffer, attempt)
            except ServiceUnavailable as error:
                raise Transient(str(error)) from error

        return retrying(once, self.retry_secs)


@dataclass(frozen=True)
class Wanted:
    """What to send of a checkpoint: one `file`, or else all that the rest leaves."""

    file: str | None = None
    keys: Sequence[str] | None = None
    only: FileFilter = field(default_factory=FileFilter)
    prefix: str | None = None


class Download:
    """It holds a lease until it is closed."""

    def __init__(self, service: Service, run: RunKey, selector: Selector, wanted: Wanted) -> None:
        self._held = leases.Held(service.database, run, selector, service.settings.lease_secs)
        lease = self._held.lease
        self.entry, self._source = lease.entry, _StreamedChunks(service, run.project)
        try:
            view = self._source.manifests().view(lease.manifest)
            self._manifest = view.locate()
            stem, file = layout.stem_of(self.entry.run, self.entry.version), wanted.file
            layouts = layout.files_of(self._manifest, stem, wanted.keys, wanted.prefix, wanted.only)
            is_converted = layout.is_converted(self._manifest, wanted.keys, wanted.prefix)
            wanted.only.check([f"{stem}.safetensors"] if is_converted else view.file_names)
            self.is_tar = file is None and not is_converted and self.entry.kind == "folder"
            if self.is_tar:
                self.layout = layout.as_tar(layouts, stem, self.entry.created_at)
            else:
                self.layout = layouts[0] if file is None else layout.one_of(layouts, file)
        except BaseException:
            self.close()
            raise
        # From where each byte comes, so that it also changes if a later release lays the bytes out anew.
        tag = blake3.blake3(lease.manifest.encode())
        for segment in self.layout.segments:
            tag.update(segment if isinstance(segment, bytes) else repr(segment).encode())
        self.etag = f'"{tag.hexdigest(16)}"'

    def read(self, start: int, stop: int) -> Generator[bytes, None, None]:
        memory.claim(min(_STREAM_BYTES, 4 * self._manifest.full_bytes))
        for window in layout.stream(
            self.layout, self._manifest, reader.ChunkReader(self._source), start, stop
        ):
            self._source.retry_secs = _RETRY_SECS
            for at in range(0, len(window), _PART_BYTES):
                self._held.renew_if_due()
                yield bytes(memoryview(window)[at : at + _PART_BYTES])

    def close(self) -> None:
        self._held.close()
