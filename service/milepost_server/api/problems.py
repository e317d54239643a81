"""How any error becomes an RFC 9457 problem document."""

import http
import logging
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Problem
from milepost_core.protocol.errors import RecorderError, ServiceUnavailable
from milepost_core.protocol.fields import shortened

MEDIA_TYPE = "application/problem+json"
KINDS = (RecorderError, RequestValidationError, HTTPException, ClientDisconnect, Exception)

_CODES = {404: "no_such_route", 405: "method_not_allowed", 416: "bad_range"}
_DETAIL_CHARACTERS = 2000
_ERRORS_LISTED = 5
_log = logging.getLogger(__name__)


def document(status: int, code: str, detail: str) -> bytes:
    detail = shortened(detail, _DETAIL_CHARACTERS).encode(errors="backslashreplace").decode()
    return wire.dumps(Problem(http.HTTPStatus(status).phrase, status, detail, code))


async def answer(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, RecorderError):
        status, code, detail = 403 if error.code == "forbidden" else error.status, error.code, str(error)
        if isinstance(error, ServiceUnavailable):
            _log.warning("answering 503: %s", error)
            headers |= {"Retry-After": "1"} if error.code in ("busy", "disk_full") else {}
    elif isinstance(error, RequestValidationError):
        status, code, detail = (
            422,
            "invalid_request",
            "; ".join(map(_explain, error.errors()[:_ERRORS_LISTED])),
        )
        if (more := len(error.errors()) - _ERRORS_LISTED) > 0:
            detail += f"; and {more:,} more"
    elif isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
        code = _CODES.get(status, "invalid_request")
        headers |= error.headers or {}
        if status == 405:
            detail = f"{request.method} is not allowed here; to upload with `curl -T`, add `-X POST`"
    elif isinstance(error, ClientDisconnect):
        status, code, detail = 400, "invalid_request", "the body was cut short"
    else:
        status, code, detail = 500, "internal_error", "the service failed; its log has the cause"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(document(status, code, detail), status, headers, MEDIA_TYPE)


def _explain(error: Any) -> str:
    field = ".".join(str(part)[:100] for part in error["loc"][1:]) or "the body"
    if error["type"] == "unexpected_keyword_argument":
        return f"{field} is not a known field"
    return f"{field}: {error['msg'].removeprefix('Value error, ')}"
