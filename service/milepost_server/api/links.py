"""Routes for expiring links, which download without a token."""

import contextlib
import math
import time
from urllib.parse import quote, urlencode

from fastapi import Request, Response

from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.fields import Name, Version
from milepost_core.protocol.links import Link, NewLink
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.checkpoints import Ref
from milepost_server.api.file_downloads import Conditions, send
from milepost_server.api.routing import RUN
from milepost_server.db.catalog import runs
from milepost_server.usecases.serving import Download, Wanted

router = routing.router("files")
# Its route asks for no token.
signed = routing.router("files", streaming=True)


@router.post(RUN + "/checkpoints/{ref}/links", response_model=Link, status_code=201)
def make_link(
    request: Request, caller: Caller, project: Name, run: Name, selector: Ref, body: NewLink
) -> Response:
    """A URL that needs no token. It stays with this version, and ends early if the token is revoked."""
    key = caller.run(project, run, "read")
    with contextlib.closing(Download(caller.service, key, selector, Wanted(body.file))) as download:
        version, name = download.entry.version, download.layout.name.rpartition("/")[2]
    run_id = runs.describe(caller.database, key, caller.service.settings.lease_secs).id
    secs = math.ceil(body.expires_in_secs)
    subject = repr((project, run, run_id, version, body.file))
    expires_at = int(time.time()) + secs
    proof = request.app.state.sessions.issue("download link", caller.bearer(), secs, subject)
    query = {"run_id": run_id} | ({} if body.file is None else {"file": body.file}) | {"signature": proof}
    path = f"links/{project}/{run}/{version}/{quote(name, safe='')}?{urlencode(query)}"
    return routing.answer(Link(f"{routing.public_url(request)}/{path}", path, expires_at), 201)


@signed.api_route("/links/{project}/{run}/{version}/{name}", methods=["GET", "HEAD"])
def follow_link(
    request: Request,
    project: Name,
    run: Name,
    version: Version,
    run_id: str,
    signature: str,
    conditions: Conditions,
    file: str | None = None,
) -> Response:
    """The name in the path is only for tools that go by a URL's ending."""
    state, subject = request.app.state, repr((project, run, run_id, version, file))
    caller = Access(
        state.service, lambda: state.sessions.check("download link", signature, subject), run_id=run_id
    )
    download = Download(
        caller.service, caller.run(project, run, "read"), Selector(version=version), Wanted(file)
    )
    return send(download, conditions)
