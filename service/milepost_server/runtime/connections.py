"""Bounds a request's URL and headers, and how long a client may hold a connection without using it.

Uvicorn's httptools protocol gathers a head without end, and times out only between requests. Its h11 protocol
bounds the head, but answers a plain 400 where the API promises a problem document with 414 or 431. So this
subclasses a class that is not public.
"""

import asyncio
import http
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from milepost_server.api import problems

MAX_HEAD_BYTES = 64 << 10

_TOO_LONG = f"the URL and the headers are over {MAX_HEAD_BYTES >> 10} KiB"
_LINGER_SECS = 2


class Connection(HttpToolsProtocol):
    # The parser says nothing of a header until it ends, so count the bytes that have led to nothing yet.
    _gathered = 0
    _refused = False

    # How many heads and parts of bodies have arrived. A head that drips in does not count as use.
    _arrivals = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._arrivals += 1
        super().resume_writing()

    def _watch(self, before: tuple[object, ...] | None) -> None:
        """Drop the connection if the service has been waiting for the client since the last look."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_reading = (
            cycle is None or cycle.response_complete or (cycle.more_body and not self.flow.read_paused)
        )
        now = (self._arrivals, unsent) if unsent or is_reading else None
        if now is not None and now == before:
            self.transport.abort()
        else:
            self._watchdog: asyncio.TimerHandle = self.loop.call_later(
                self.timeout_keep_alive, self._watch, now
            )

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self._gathered += len(data)
            super().data_received(data)
            if self._gathered > 2 * MAX_HEAD_BYTES:
                self._refuse(431, _TOO_LONG, "too_large")

    def on_headers_complete(self) -> None:
        self._gathered, self._arrivals = 0, self._arrivals + 1
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES:
            self._refuse(414 if len(self.url) > MAX_HEAD_BYTES else 431, _TOO_LONG, "too_large")
            raise ValueError(_TOO_LONG)  # the one way to stop the parser
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._gathered, self._arrivals = 0, self._arrivals + 1
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP", "invalid_request")

    def _refuse(self, status: int, detail: str, code: str) -> None:
        if self._refused:
            return
        self._refused, body = True, problems.document(status, code, detail)
        head = (
            f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\ncontent-type: {problems.MEDIA_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        is_busy = self.cycle is not None and not self.cycle.response_complete
        if not (is_busy and self.cycle.response_started):  # never into the middle of another answer
            self.transport.write(head.encode() + body)
        if is_busy:
            self.transport.close()
        else:  # closing on a client that is still sending would lose it the answer
            self.loop.call_later(_LINGER_SECS, self.transport.close)
