"""The folder store's signed URLs. The signature is their authority, so they take no token."""

import base64
import contextlib

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from milepost_core.protocol.errors import NotFound
from milepost_server import memory
from milepost_server.api import routing
from milepost_server.storage.folder import FolderStore
from milepost_server.storage.own_urls import OwnUrls


class _ObjectResponse(FileResponse):
    chunk_size = 1 << 20


def router(store: FolderStore, urls: OwnUrls) -> APIRouter:
    # These stand in for S3, and are no more part of the API than its URLs are.
    routes = APIRouter(prefix="/blobs", include_in_schema=False)

    @routes.put("/{key:path}")
    async def put_object(
        request: Request, key: str, expires: int, size: int, checksum: str, signature: str
    ) -> Response:
        urls.verify(signature, "PUT", key, expires, size, checksum)
        if request.headers.get("content-length") != str(size):
            raise HTTPException(400, "the body is not of the length that was signed")
        with contextlib.closing(await run_in_threadpool(store.receive, key, size)) as incoming:
            await routing.drain(request, incoming.write)
            if incoming.crc32.to_bytes(4) != base64.b64decode(checksum):
                raise HTTPException(400, "the body does not match the checksum that was signed")
            await run_in_threadpool(incoming.keep)
        return Response()

    @routes.get("/{key:path}")
    def get_object(key: str, expires: int, signature: str) -> Response:
        urls.verify(signature, "GET", key, expires)
        if store.sizes([key]) == [None]:
            raise NotFound("the store has no such object")
        memory.claim(2 * _ObjectResponse.chunk_size)
        return _ObjectResponse(store.path(key), media_type="application/octet-stream")

    return routes
