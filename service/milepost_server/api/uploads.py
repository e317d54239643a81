"""Routes by which the client saves: open, offer, sign, confirm, commit."""

import time
from typing import Annotated

from fastapi import Query, Response

from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.fields import Id, Name
from milepost_core.protocol.uploads import (
    MAX_PARTS,
    Commit,
    Confirmation,
    Confirmed,
    NewObjects,
    Offer,
    OfferReply,
    PartCommit,
    PartFailure,
    PartNumber,
    Progress,
    SignedPuts,
    Upload,
)
from milepost_server import metrics
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.routing import RUN, answer, done
from milepost_server.db.chunks import uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.usecases import ingest, joining

router = routing.router("uploads")
_UPLOAD = RUN + "/uploads/{upload}"
_Part = Annotated[
    int | None, Query(ge=0, lt=MAX_PARTS, description="In a joint save, the part that is asking.")
]


def _key(caller: Access, project: str, run: str, upload: str) -> UploadKey:
    return UploadKey(caller.run(project, run, "write"), upload)


@router.put(_UPLOAD, response_model=Upload)
def open_upload(caller: Caller, project: Name, run: Name, upload: Id) -> Response:
    """Open an upload under an id of the client's choosing, or renew its lease."""
    return answer(ingest.open_upload(caller.service, _key(caller, project, run, upload)))


@router.post(_UPLOAD + "/offers", response_model=routing.published_as("Holdings", OfferReply))
def offer_chunks(
    caller: Caller, project: Name, run: Name, upload: Id, body: Offer, part: _Part = None
) -> Response:
    """Pin chunks for this upload, and learn which must be sent."""
    return answer(uploads.offer(caller.database, _key(caller, project, run, upload), body, part))


@router.post(_UPLOAD + "/urls", response_model=SignedPuts)
def sign_objects(
    caller: Caller, project: Name, run: Name, upload: Id, body: NewObjects, part: _Part = None
) -> Response:
    """Get a URL for each object, signed for its length and checksum."""
    return answer(ingest.sign(caller.service, _key(caller, project, run, upload), body.objects, part))


@router.post(_UPLOAD + "/confirmations", response_model=Confirmed)
def confirm_objects(caller: Caller, project: Name, run: Name, upload: Id, body: Confirmation) -> Response:
    """Say that objects have been sent. The service checks that the store has them."""
    return answer(ingest.confirm(caller.service, _key(caller, project, run, upload), body.ids))


@router.post(_UPLOAD + "/commit", response_model=Entry)
def commit_upload(caller: Caller, project: Name, run: Name, upload: Id, body: Commit) -> Response:
    """Publish the checkpoint. The same commit again gives the same entry."""
    asked_at = time.time()
    entry = ingest.commit(caller.service, _key(caller, project, run, upload), body)
    metrics.count_commit(entry, asked_at)
    return answer(entry)


@router.put(_UPLOAD + "/parts/{part}", response_model=Progress)
def commit_part(
    caller: Caller, project: Name, run: Name, upload: Id, part: PartNumber, body: PartCommit
) -> Response:
    """Add one rank's part to a joint save. The last to arrive publishes the checkpoint."""
    asked_at = time.time()
    progress = joining.add_part(caller.service, _key(caller, project, run, upload), part, body)
    if progress.entry:
        metrics.count_commit(progress.entry, asked_at)
    return answer(progress)


@router.get(_UPLOAD + "/parts", response_model=Progress)
def get_parts(caller: Caller, project: Name, run: Name, upload: Id) -> Response:
    """The entry of a joint save, or else the parts that it waits for."""
    return answer(joining.progress(caller.service, UploadKey(caller.run(project, run, "read"), upload)))


@router.post(_UPLOAD + "/failure", status_code=204)
def give_up_parts(caller: Caller, project: Name, run: Name, upload: Id, body: PartFailure) -> Response:
    """Give up a joint save for all its ranks, unless it has been committed."""
    joining.give_up(caller.service, _key(caller, project, run, upload), body.reason)
    return done()


@router.delete(_UPLOAD, status_code=204)
def abort_upload(caller: Caller, project: Name, run: Name, upload: Id) -> Response:
    """Give up an upload that has not been committed, rather than wait for its lease to expire."""
    uploads.abort(caller.database, _key(caller, project, run, upload), caller.service.settings.gc_grace_secs)
    return done()
