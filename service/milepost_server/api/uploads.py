"""Routes by which the client saves: open, offer, sign, confirm, commit."""

import time

from fastapi import Response

from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.fields import Id, Name
from milepost_core.protocol.uploads import (
    Commit,
    Confirmation,
    Confirmed,
    NewObjects,
    Offer,
    OfferReply,
    SignedPuts,
    Upload,
)
from milepost_server import metrics
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.routing import RUN, answer, done
from milepost_server.db.chunks import uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.usecases import ingest

router = routing.router("uploads")
_UPLOAD = RUN + "/uploads/{upload}"


def _key(caller: Access, project: str, run: str, upload: str) -> UploadKey:
    return UploadKey(caller.run(project, run, "write"), upload)


@router.put(_UPLOAD, response_model=Upload)
def open_upload(caller: Caller, project: Name, run: Name, upload: Id) -> Response:
    """Open an upload under an id of the client's choosing, or renew its lease."""
    return answer(ingest.open_upload(caller.service, _key(caller, project, run, upload)))


@router.post(_UPLOAD + "/offers", response_model=routing.published_as("Holdings", OfferReply))
def offer_chunks(caller: Caller, project: Name, run: Name, upload: Id, body: Offer) -> Response:
    """Pin chunks for this upload, and learn which must be sent."""
    return answer(uploads.offer(caller.database, _key(caller, project, run, upload), body))


@router.post(_UPLOAD + "/urls", response_model=SignedPuts)
def sign_objects(caller: Caller, project: Name, run: Name, upload: Id, body: NewObjects) -> Response:
    """Get a URL for each object, signed for its length and checksum."""
    return answer(ingest.sign(caller.service, _key(caller, project, run, upload), body.objects))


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


@router.delete(_UPLOAD, status_code=204)
def abort_upload(caller: Caller, project: Name, run: Name, upload: Id) -> Response:
    """Give up an upload that has not been committed, rather than wait for its lease to expire."""
    uploads.abort(caller.database, _key(caller, project, run, upload), caller.service.settings.gc_grace_secs)
    return done()
