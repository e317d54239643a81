"""The route by which any HTTP client uploads files as a checkpoint."""

import contextlib
import hashlib
import json
import secrets
import time
from typing import Annotated, Any

import anyio
from fastapi import Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import EntryDetail, Labels
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import Count, Label, Name, Seconds, Version
from milepost_core.protocol.references import parse_metrics
from milepost_server import memory
from milepost_server.api import bodies, routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import BINARY_SCHEMA, RUN, answer
from milepost_server.db.catalog import holders
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.disk import Disk
from milepost_server.metrics import count_commit
from milepost_server.usecases import saving
from milepost_server.usecases.receiving import Body, check_size

router = routing.router("files", streaming=True)

# Each takes much memory and several threads while it is encoded. The others wait, on disk.
_ENCODING = anyio.CapacityLimiter(2)
_QUERY = {"name", "step", "tag", "metrics", "metadata", "timestamp_secs", "filename", "attempt"}
_PARTS = {"type": "object", "properties": {"file": {"type": "array", "items": BINARY_SCHEMA}}}
_BODY = {"application/octet-stream": {"schema": BINARY_SCHEMA}, "multipart/form-data": {"schema": _PARTS}}


async def _labels(
    request: Request,
    name: Label | None = None,
    step: Count | None = None,
    tag: Annotated[list[Name] | None, Query(description="May be given several times.")] = None,
    metrics: Annotated[list[str] | None, Query(description="A JSON object, or `loss:0.25,acc:0.9`.")] = None,
    metadata: Annotated[str | None, Query(description="A JSON object.")] = None,
    timestamp_secs: Seconds | None = None,
) -> Labels:
    routing.refuse_other_parameters(request, _QUERY)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidRequest("send the file as it is, with no Content-Encoding; the service compresses it")
    given = {"name": name, "step": step, "tags": tag or [], "timestamp_secs": timestamp_secs}
    return wire.parse(
        Labels,
        given
        | {
            "metrics": {k: v for text in metrics or [] for k, v in _metrics(text).items()},
            "metadata": _json(metadata or "{}", "metadata"),
        },
    )


@router.post(
    RUN + "/checkpoints",
    response_model=EntryDetail,
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def upload_files(
    request: Request,
    caller: Caller,
    project: Name,
    run: Name,
    labels: Annotated[Labels, Depends(_labels)],
    filename: Annotated[Label | None, Query(description="The name of a body that is one file.")] = None,
    attempt: Annotated[
        Version | None, Query(description="By default, the one current when it commits.")
    ] = None,
    idempotency_key: Annotated[Label | None, Header(description="A repeat gives the same entry.")] = None,
    content_digest: Annotated[str | None, Header(description="`sha-256=:BASE64:` of the whole body.")] = None,
) -> Response:
    """Store one file, or several as multipart, as a checkpoint. Creates the run if need be."""
    (await run_in_threadpool(caller.bearer)).require(project, "write")
    service = caller.service
    check_size(size := bodies.declared_size(request), service.settings)
    Disk(service.settings.data_dir).require(size)
    service.require_room(size)

    def save() -> EntryDetail:
        memory.wait_longer(600)
        memory.claim(min(saving.ENCODING_BYTES, 16 * memory.MIB + 30 * body.size))
        inputs, digest = body.finish()
        if caller.run_id is None:
            owner = caller.project(project, "write", create=True)
            key = holders.ensure_run(service.database, owner, run, caller.job, service.settings.lease_secs)
        else:
            key = caller.run(project, run, "write")
        fingerprint = hashlib.sha256(digest.encode() + wire.dumps(labels)).hexdigest()
        upload = UploadKey(key, f"plain:{idempotency_key or secrets.token_hex(16)}", fingerprint)
        asked_at = time.time()
        entry = saving.save(service, upload, inputs, labels, attempt)
        count_commit(entry, asked_at)
        return entry

    content_type = request.headers.get("content-type", "")
    with contextlib.closing(Body(service.settings, content_type, content_digest, filename)) as body:
        await routing.drain(request, body.write)
        return answer(await anyio.to_thread.run_sync(save, limiter=_ENCODING), 201)


def _metrics(text: str) -> Any:
    return _json(text, "metrics") if text.lstrip().startswith("{") else parse_metrics(text.split(","))


def _json(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}") from None
