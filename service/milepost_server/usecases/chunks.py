"""The service's own reading of stored chunks."""

import numpy as np

from milepost_core.engine.buffers import Buffer
from milepost_core.engine.codec import Codec
from milepost_core.engine.reader import ChunkSource, ManifestReader
from milepost_core.engine.window import Attempt
from milepost_core.format.chunk import Bytes, Header, UnknownFormat
from milepost_core.protocol.errors import IntegrityError
from milepost_core.protocol.retry import repeating
from milepost_server import memory
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.chunks.objects import StoredObject
from milepost_server.service import Service

# A manifest as Python objects, over its size as MessagePack.
_MANIFEST_GROWTH = 12


class StoredChunks(ChunkSource):
    """A project's chunks, as a source for the load pipeline."""

    def __init__(self, service: Service, project: ProjectKey) -> None:
        self._service, self._project = service, project

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        return self._get(objects.locate(self._service.database, self._project, [digest]).get(digest))

    def distrust(self, digest: str) -> None:
        self.inspect(digest)

    def manifests(self) -> ManifestReader:
        return ManifestReader(self, lambda size: memory.claim(_MANIFEST_GROWTH * size))

    def inspect(self, digest: str) -> bool:
        """Decode a chunk and its base from the store, and record what that shows. True if it is sound.

        A store that cannot be reached raises, and so marks nothing.
        """
        found = objects.locate(self._service.database, self._project, [digest])
        if (item := found.get(digest)) is None:
            return False
        base = None
        if item.base and (
            item.base not in found or (base := self._decode(item.base, found[item.base], None)) is None
        ):
            return False
        return self._decode(digest, item, base) is not None

    def decode_base(self, digest: str, buffer: Buffer) -> Bytes | None:
        """A chunk that is stored alone; None if it is not, or turns out to be damaged."""
        found = objects.locate(self._service.database, self._project, [digest])
        return (
            self._decode(digest, found[digest], None, buffer) if objects.can_be_base(found, digest) else None
        )

    def _decode(
        self, digest: str, item: StoredObject, base: Bytes | None, buffer: Buffer | None = None
    ) -> Bytes | None:
        def decode() -> tuple[Bytes, int]:
            header = Header.parse(data := self._get(item))
            if (header.digest, header.base) != (digest, item.base):
                raise IntegrityError("the object holds another chunk")
            return Codec().decode(data, (buffer or Buffer(0)).take(header.size), base), header.version

        raw, version, damaged = None, item.format, False
        try:
            raw, version = repeating(decode, IntegrityError)
        except UnknownFormat as error:
            version = error.header.version
        except IntegrityError:
            damaged = True
        if (item.damaged, item.format) != (damaged, version):
            objects.note_state(self._service.database, self._project, item, damaged, version)
        return raw

    def _get(self, item: StoredObject | None) -> Bytes:
        data = self._service.store.get(item.key) if item else None
        if data is None:
            raise IntegrityError("the store does not have it")
        return np.frombuffer(data, np.uint8)
