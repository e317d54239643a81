"""Routes by which the client loads: lease an entry, then fetch its chunks from the store."""

from typing import Annotated

from fastapi import Query, Response

from milepost_core.protocol.catalog import Lease, Selector
from milepost_core.protocol.fields import Digest, Id, Name
from milepost_core.protocol.uploads import ChunkList, Inspection, Locations
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import PROJECT, RUN, answer, done
from milepost_server.db.chunks import leases
from milepost_server.usecases import recoding
from milepost_server.usecases.chunks import StoredChunks

router = routing.router("downloads")


@router.post(RUN + "/leases", response_model=Lease, status_code=201)
def take_lease(
    caller: Caller, project: Name, run: Name, body: Selector, format: Annotated[int, Query(ge=1, le=255)] = 1
) -> Response:
    """Pick an entry, and keep its chunks from collection while they are read.

    `format` is the newest format of chunks and manifests that the client reads.
    """
    return answer(recoding.take_lease(caller.service, caller.run(project, run, "read"), body, format), 201)


@router.put(PROJECT + "/leases/{lease}", status_code=204)
def renew_lease(caller: Caller, project: Name, lease: Id) -> Response:
    """Extend a lease."""
    leases.renew(caller.database, caller.project(project, "read"), lease, caller.service.settings.lease_secs)
    return done()


@router.delete(PROJECT + "/leases/{lease}", status_code=204)
def end_lease(caller: Caller, project: Name, lease: Id) -> Response:
    """End a lease early."""
    leases.end(caller.database, caller.project(project, "read"), lease)
    return done()


@router.post(PROJECT + "/chunks/urls", response_model=Locations)
def locate_chunks(caller: Caller, project: Name, body: ChunkList) -> Response:
    """Signed URLs for chunks, and for the bases of those stored as differences."""
    return answer(recoding.locate(caller.service, caller.project(project, "read"), body))


@router.post(PROJECT + "/chunks/{digest}/inspection", response_model=Inspection)
def inspect_chunk(caller: Caller, project: Name, digest: Digest) -> Response:
    """Have the service decode a chunk that failed to load. If it is bad, the next save of it heals it."""
    return answer(Inspection(StoredChunks(caller.service, caller.project(project, "read")).inspect(digest)))
