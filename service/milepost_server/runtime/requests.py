"""Gives each request an id and a share of the memory, and counts and logs it when it ends."""

import logging
import re
import secrets
import time

import anyio.to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from milepost_server import metrics
from milepost_server.memory import Budget
from milepost_server.runtime import logs

_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[\w.:=+/@-]{1,128}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}
_PROBES = {"/healthz", "/readyz", "/metrics"}
# Well over the number that may be stuck in a silent store, or be waiting for memory.
_THREADS = 128
_log = logging.getLogger(__name__)


class Observed:
    """It stands outside the application, so that it also sees the answer to an unexpected error."""

    def __init__(self, app: ASGIApp, budget: Budget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        logs.request_id.set(request_id)  # for the rest of this request's task, and the threads that it uses
        status, started = 500, time.perf_counter()

        async def answering(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
            await send(message)

        try:
            with self._budget.for_request(writes=scope["method"] != "GET"):
                await self._app(scope, receive, answering)
        finally:
            _note(scope, status, time.perf_counter() - started)


def _note(scope: Scope, status: int, secs: float) -> None:
    route = getattr(scope.get("route"), "path_format", "other")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    metrics.requests.labels(method, route, status).inc()
    metrics.request_seconds.labels(method, route).observe(secs)
    if _log.isEnabledFor(logging.INFO) and not (status == 200 and route in _PROBES):
        client, _ = scope.get("client") or (None, None)
        fields = {
            "method": method,
            "route": route,
            "status": status,
            "secs": round(secs, 4),
            "client": client,
        }
        # Never the query, which holds a signed URL's signature. The raw path holds no control character.
        path = scope["raw_path"][:1024].decode("ascii")
        _log.info("%s %s %d in %.0f ms", method, path, status, secs * 1000, extra={"fields": fields})
