"""Where a client gets its chunks: from the store, or from the service if it does not read their format."""

import contextlib
import dataclasses

import numpy as np

from milepost_core.engine.codec import Codec, Elements, encoded_bound
from milepost_core.engine.reader import ChunkReader
from milepost_core.format.chunk import CHUNK_BYTES, FORMATS, Bytes, digest_of
from milepost_core.format.manifest import JOINT_VERSION
from milepost_core.format.root import Root
from milepost_core.format.views import JointView
from milepost_core.protocol.catalog import Lease, Selector
from milepost_core.protocol.errors import DeserializeError, IntegrityError, NotFound, UnsupportedRecord
from milepost_core.protocol.uploads import ChunkList, Locations
from milepost_server import memory
from milepost_server.db.catalog import projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import leases, objects
from milepost_server.db.chunks.objects import StoredObject
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

ROUTE = "recoded"
# A chunk and its base, each as an object and raw, and two copies of the answer.
_RECODING_BYTES = 6 * CHUNK_BYTES
# Merging takes about a kilobyte for each.
_MERGED_SHARDS = 500_000


def take_lease(service: Service, run: RunKey, selector: Selector, version: int) -> Lease:
    """`version` is the newest format of chunks and manifests that the client reads.

    One that cannot read parts is given the digest of one manifest, which is merged from them on request.
    """
    taken = leases.take(service.database, run, selector, service.settings.lease_secs)
    lease = taken.lease
    if version >= JOINT_VERSION:
        first = ChunkList(list(taken.first_chunks), list(range(1, version + 1)))
        return dataclasses.replace(lease, urls=locate(service, run.project, first).urls)
    if not taken.is_joint:
        return lease
    try:
        digest = digest_of(_merged(service, run.project, lease.manifest))
    except BaseException:
        leases.end(service.database, run.project, lease.id)
        raise
    leases.note_merged(service.database, lease, digest)
    return dataclasses.replace(lease, manifest=digest)


def locate(service: Service, project: ProjectKey, wanted: ChunkList) -> Locations:
    ttl_secs, to_recode = service.settings.url_ttl_secs, set(FORMATS) - {1, *wanted.formats}

    def url(digest: str, item: StoredObject | None) -> str:
        if item is None or item.format in to_recode:
            return service.urls.sign(ROUTE, ROUTE, f"{project.name}/{project.uid}/{digest}", ttl_secs)
        return service.store.sign_get(item.key, ttl_secs)

    found = objects.locate(service.database, project, wanted.digests)
    others = set(wanted.digests) - found.keys()
    merged = leases.roots_of(service.database, project, others) if others else {}
    return Locations({digest: url(digest, found.get(digest)) for digest in [*found, *merged]})


def in_format_1(service: Service, name: str, uid: str, digest: str, expires: int, signature: str) -> bytes:
    """The chunk as an object that needs no base, even if it is stored as a difference."""
    service.urls.verify(signature, ROUTE, f"{name}/{uid}/{digest}", expires)
    if (project := projects.find(service.database, name)).uid != uid:
        raise NotFound("the project has been deleted")
    memory.claim(_RECODING_BYTES)
    reader = ChunkReader(StoredChunks(service, project))
    try:
        root = leases.roots_of(service.database, project, [digest]).get(digest)
        raw = _merged(service, project, root) if root else reader.read(digest)
    except (IntegrityError, DeserializeError) as error:
        raise NotFound(str(error)) from error
    out = np.empty(encoded_bound(len(raw)), np.uint8)
    return Codec().encode(raw, digest, Elements(reader.width), out, formats=[1]).tobytes()


def _merged(service: Service, project: ProjectKey, digest: str) -> Bytes:
    manifests = StoredChunks(service, project).manifests()
    if not isinstance(root := manifests.read(digest), Root):
        raise DeserializeError("the manifest is not the root of a joint save")
    if len(root.parts) * len(next(manifests.parts(root.parts[:1])).tensors) <= _MERGED_SHARDS:
        with contextlib.suppress(UnsupportedRecord):
            return np.frombuffer(JointView(root, manifests.parts, every_rank=True).locate().pack(), np.uint8)
    raise DeserializeError("the checkpoint has too many shards for this client; upgrade it")
