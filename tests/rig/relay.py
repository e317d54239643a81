"""An HTTP relay that keeps every header, so that it can stand between any two parts, S3 included."""

import contextlib
import http.client
import http.server
import select
import socket
import struct
import threading
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

_OWN_HEADERS = ("expect", "connection", "transfer-encoding")


@dataclass
class Answer:
    status: int
    headers: list
    body: bytes
    # The body trickles out over this long.
    secs: float = 0


BUSY = Answer(503, [], b"<Error><Code>SlowDown</Code></Error>")


@dataclass
class Call:
    """A body that is shorter than its Content-Length is sent, and then the connection is dropped."""

    method: str
    path: str
    headers: dict
    body: bytes
    target: str
    _caller: socket.socket

    def forward(self):
        """The server's answer, or None if it gives none."""
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(http.client.HTTPConnection(self.target, timeout=120)) as upstream,
        ):
            upstream.request(self.method, self.path, self.body or None, self.headers)
            if len(self.body) == int(self.headers.get("content-length", 0)):
                response = upstream.getresponse()
                return Answer(response.status, response.getheaders(), response.read())
        return None

    def wait_for_hang_up(self, secs):
        select.select([self._caller], [], [], secs)


class Relay:
    """`rule(call)` returns the Answer for the caller, or None to reset the connection."""

    def __init__(self, target):
        self.target, self.rule = urlsplit(target).netloc, Call.forward
        self._calls, self._changed = 0, threading.Condition()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.relay = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def wait_until_idle(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _count(self, change):
        with self._changed:
            self._calls += change
            self._changed.notify_all()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def shutdown_request(self, request):
        with contextlib.suppress(OSError):
            request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        request.close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # callers are killed on purpose
            super().handle()

    def relay(self):
        relay = self.server.relay
        headers = {k.lower(): v for k, v in self.headers.items() if k.lower() not in _OWN_HEADERS}
        relay._count(+1)
        try:
            body = self.rfile.read(int(headers.get("content-length", 0)))
            answer = relay.rule(Call(self.command, self.path, headers, body, relay.target, self.connection))
        finally:
            relay._count(-1)
        self.close_connection = answer is None
        if answer:
            passed = {k.lower(): v for k, v in answer.headers if k.lower() not in _OWN_HEADERS}
            length = int(passed.setdefault("content-length", str(len(answer.body))))
            self.send_response_only(answer.status)
            for name, value in passed.items():
                self.send_header(name, value)
            self.end_headers()
            body = b"" if self.command == "HEAD" else answer.body
            step = len(body) // (10 if answer.secs else 1) + 1
            for at in range(0, len(body), step):
                time.sleep(answer.secs / 10)
                self.wfile.write(body[at : at + step])
            if self.command != "HEAD" and len(answer.body) < length:
                self.connection.shutdown(socket.SHUT_WR)  # a clean end, which is harder to notice

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass
