"""Reads a request's body within bounds, and a large one only for a caller with a token."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from milepost_core.protocol import value_limits
from milepost_core.protocol.errors import AuthError, InvalidRequest, TooLarge
from milepost_core.protocol.fields import MAX_BODY_VALUES
from milepost_server import memory
from milepost_server.api import access

MAX_BODY_BYTES = 32 << 20
# Each key that a route does not know becomes an error, and those cost far more than values.
MAX_BODY_KEYS = 100_000

# Up to here, reading costs less than looking the token up a second time.
_UNCHECKED_BYTES = 128 << 10


class BoundedRoute(APIRoute):
    """Reads the body as JSON whatever its declared type: curl's default is a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            if not any(name in request.headers for name in ("authorization", "cookie", access.PAGE_HEADER)):
                raise AuthError("send a token, as 'Authorization: Bearer TOKEN'")
            body = await _read(request)
            headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            return await handler(_Read(request, body, _parse(body) if body and self.body_field else None))

        return handle


def declared_size(request: Request) -> int:
    """The HTTP parser has checked that it is a number."""
    return int(request.headers.get("content-length", "").lstrip("0") or 0)


class _Read(Request):
    """A request whose body is at hand. FastAPI would hide the reason for refusing one."""

    def __init__(self, request: Request, body: bytes, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._bytes, self._value = body, value

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._value


async def _read(request: Request) -> bytes:
    size = declared_size(request)
    is_chunked = "transfer-encoding" in request.headers
    if is_large := size > _UNCHECKED_BYTES or is_chunked:
        await access.require_token(request)
        if size <= MAX_BODY_BYTES:
            await memory.claim_async(_cost(MAX_BODY_BYTES if is_chunked else size))
    parts, received = [], 0
    if size <= MAX_BODY_BYTES:
        async for part in request.stream():
            parts.append(part)
            if (received := received + len(part)) > MAX_BODY_BYTES:
                break
    if max(size, received) > MAX_BODY_BYTES:
        raise TooLarge(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send it in parts")
    if not is_large:  # only now, so that a stranger who never sends a body holds none of the budget
        await memory.claim_async(_cost(received))
    return b"".join(parts)


def _cost(size: int) -> int:
    """Parsed, a value of a few bytes takes many times that, but a body may hold only so many values."""
    return 4 * size + min(20 * size, 100 * MAX_BODY_VALUES)


def _parse(body: bytes) -> Any:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        if value_limits.json_exceeds(body, MAX_BODY_VALUES, MAX_BODY_KEYS):
            raise TooLarge(
                f"the body holds over {MAX_BODY_VALUES:,} values or {MAX_BODY_KEYS:,} keys; send it in parts"
            )
        return json.loads(body.decode())
    except TooLarge:
        raise
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest("the body is nested too deep") from None
