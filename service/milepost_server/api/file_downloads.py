"""The route by which any HTTP client downloads a checkpoint."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from milepost_core.files.globs import FileFilter
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import Name
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.checkpoints import Ref
from milepost_server.api.routing import BINARY_SCHEMA, RUN
from milepost_server.usecases.serving import Download, Wanted

router = routing.router("files", streaming=True)

_FILE = {
    "content": {kind: {"schema": BINARY_SCHEMA} for kind in ("application/octet-stream", "application/x-tar")}
}
RESPONSES: dict[int | str, Any] = {200: _FILE, 206: {"description": "The range that was asked for.", **_FILE}}
_DOWNLOAD = RUN + "/checkpoints/{ref}/download"


async def _choice(
    keys: Annotated[
        list[str] | None, Query(description="Globs over tensor names: those, as safetensors.")
    ] = None,
    file: Annotated[str | None, Query(description="One file of a folder.")] = None,
    files: Annotated[list[str] | None, Query(description="Globs over file names: only those.")] = None,
    exclude: Annotated[list[str] | None, Query(description="Globs over file names: not those.")] = None,
    strip_prefix: Annotated[str | None, Query(description="To take off the names that have it.")] = None,
) -> Wanted:
    if keys is not None and (file is not None or files or exclude):
        raise InvalidRequest("ask for keys or for a file, not both")
    return Wanted(file, keys, FileFilter.of(files, exclude), strip_prefix)


@dataclass(frozen=True)
class _Conditions:
    request: Request
    range: Annotated[str | None, Header()] = None
    if_range: Annotated[str | None, Header()] = None
    if_none_match: Annotated[str | None, Header()] = None


Choice = Annotated[Wanted, Depends(_choice)]
Conditions = Annotated[_Conditions, Depends()]


@router.head(_DOWNLOAD, include_in_schema=False)
@router.get(_DOWNLOAD, response_class=StreamingResponse, responses=RESPONSES)
def download_checkpoint(
    caller: Caller, project: Name, run: Name, selector: Ref, wanted: Choice, conditions: Conditions
) -> Response:
    """A record as safetensors, a file as it was sent, a folder as tar."""
    return send(Download(caller.service, caller.run(project, run, "read"), selector, wanted), conditions)


def send(download: Download, asked: _Conditions) -> Response:
    with contextlib.ExitStack() as unless_streamed:
        unless_streamed.callback(download.close)
        size, name = download.layout.size, download.layout.name.rpartition("/")[2]
        headers = {
            "ETag": download.etag,
            "Accept-Ranges": "bytes",
            "Content-Type": "application/x-tar" if download.is_tar else "application/octet-stream",
            "Content-Disposition": _attachment(name),
            "Milepost-Version": str(download.entry.version),
        }
        if asked.if_none_match == "*" or download.etag in (asked.if_none_match or ""):
            return Response(status_code=304, headers={"ETag": download.etag})
        part = _byte_range(asked.range, size) if asked.if_range in (None, download.etag) else None
        start, stop = part or (0, size)
        headers["Content-Length"] = str(stop - start)
        if part:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if asked.request.method == "HEAD":
            return Response(None, 206 if part else 200, headers)
        # The first part is read now, while a failure can still be answered with a problem document.
        parts = download.read(start, stop)
        unless_streamed.callback(parts.close)
        first = next(parts, b"")
        return _Streamed(
            itertools.chain([first], parts), 206 if part else 200, headers, unless_streamed.pop_all()
        )


class _Streamed(StreamingResponse):
    def __init__(
        self, parts: Iterator[bytes], status: int, headers: dict[str, str], cleanup: contextlib.ExitStack
    ) -> None:
        super().__init__(parts, status, headers)
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await run_in_threadpool(self._cleanup.close)


def _byte_range(header: str | None, size: int) -> tuple[int, int] | None:
    """The start and stop of a single range. Anything else is ignored, as HTTP allows."""
    match = re.fullmatch(r"bytes=(\d{0,19})-(\d{0,19})", header or "", re.ASCII)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    start = int(first) if first else max(size - int(last), 0)
    stop = min(int(last) + 1, size) if first and last else size
    if start >= stop:
        raise HTTPException(416, f"the download has {size} bytes", {"Content-Range": f"bytes */{size}"})
    return start, stop


def _attachment(name: str) -> str:
    simple = re.sub(r"[^\w.=+-]", "_", name, flags=re.ASCII)
    return f"attachment; filename=\"{simple}\"; filename*=UTF-8''{quote(name)}"
