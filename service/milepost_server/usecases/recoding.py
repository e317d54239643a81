"""Where a client gets its chunks: from the store, or from the service if it does not read their format."""

import numpy as np

from milepost_core.engine.codec import Codec, Elements, encoded_bound
from milepost_core.engine.reader import ChunkReader
from milepost_core.format.chunk import CHUNK_BYTES, FORMATS
from milepost_core.protocol.errors import DeserializeError, IntegrityError, NotFound
from milepost_core.protocol.uploads import ChunkList, Locations
from milepost_server import memory
from milepost_server.db.catalog import projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.chunks.objects import StoredObject
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

ROUTE = "recoded"
# A chunk and its base, each as an object and raw, and two copies of the answer.
_RECODING_BYTES = 6 * CHUNK_BYTES


def locate(service: Service, project: ProjectKey, wanted: ChunkList) -> Locations:
    ttl_secs, to_recode = service.settings.url_ttl_secs, set(FORMATS) - {1, *wanted.formats}

    def url(digest: str, item: StoredObject) -> str:
        if item.format in to_recode:
            return service.urls.sign(ROUTE, ROUTE, f"{project.name}/{project.uid}/{digest}", ttl_secs)
        return service.store.sign_get(item.key, ttl_secs)

    found = objects.locate(service.database, project, wanted.digests)
    return Locations({digest: url(digest, item) for digest, item in found.items()})


def in_format_1(service: Service, name: str, uid: str, digest: str, expires: int, signature: str) -> bytes:
    """The chunk as an object that needs no base, even if it is stored as a difference."""
    service.urls.verify(signature, ROUTE, f"{name}/{uid}/{digest}", expires)
    if (project := projects.find(service.database, name)).uid != uid:
        raise NotFound("the project has been deleted")
    memory.claim(_RECODING_BYTES)
    reader = ChunkReader(StoredChunks(service, project))
    try:
        raw = reader.read(digest)
    except (IntegrityError, DeserializeError) as error:
        raise NotFound(str(error)) from error
    out = np.empty(encoded_bound(len(raw)), np.uint8)
    return Codec().encode(raw, digest, Elements(reader.width), out, formats=[1]).tobytes()
