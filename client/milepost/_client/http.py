"""Single HTTP requests, with the machine's proxy and CA settings."""

import contextlib
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from milepost.errors import InvalidRequest, ServiceUnavailable
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.window import MOST_REQUESTS
from milepost_core.protocol import digests
from milepost_core.protocol.proxies import is_exempt
from milepost_core.protocol.retry import Transient
from milepost_core.protocol.uploads import MAX_OBJECT_BYTES

_PART_BYTES = 512 << 10
_SLOWEST_BYTES_A_SEC = 1000
_CA_VARIABLES = ("MILEPOST_CA_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: memoryview

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300


class Http:
    """Safe to share between threads. After a fork or a pickle it opens connections of its own."""

    def __init__(self, direct_to: str | None) -> None:
        self._direct_to = direct_to
        self._pools: dict[tuple[int, str, str], urllib3.PoolManager] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Http, (self._direct_to,)

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        timeout_secs: float,
        body: memoryview | None = None,
        into: Buffer | None = None,
        on_part: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Raises `Transient` for whatever is worth another try. A redirect is never followed."""
        parts = urlsplit(url)
        # Never the whole URL: a signed one is a credential.
        place = f"{parts.scheme}://{parts.netloc}"
        if body is not None:
            headers = {**headers, "Content-Length": str(len(body))}
        try:
            response = self._pool(parts.scheme, parts.netloc).urlopen(
                method,
                url,
                body=None if body is None else _parts(body, on_part),
                headers=headers,
                redirect=False,
                retries=False,
                timeout=urllib3.Timeout(connect=min(timeout_secs, 20), read=timeout_secs),
                preload_content=False,
            )
            try:
                reply = Reply(response.status, _read(response, into or Buffer(0), timeout_secs, on_part))
            except BaseException:
                response.close()
                raise
            finally:
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = _root_cause(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                hint = "name your CA's file in MILEPOST_CA_FILE"
                raise ServiceUnavailable(f"cannot trust {place}: {cause.verify_message}; {hint}") from None
            raise Transient(
                f"cannot reach {place}: {cause}", timed_out=isinstance(cause, TimeoutError)
            ) from None
        if reply.status in (408, 425, 429) or reply.status >= 500:
            wait = response.headers.get("Retry-After", "")
            secs, is_busy = float(wait) if wait.isdecimal() else 0, reply.status in (429, 503)
            raise Transient(f"{place} answered {excerpt(reply)}", secs, is_busy=is_busy)
        check = digests.Check(response.headers.get(digests.HEADER, ""))
        check.update(reply.body)
        if not check.passes():
            raise Transient(f"the answer from {place} was damaged on the way")
        return reply

    def close(self) -> None:
        """Drop idle connections; later requests open new ones."""
        for key in [key for key in list(self._pools) if key[0] == os.getpid()]:
            if pool := self._pools.pop(key, None):
                pool.clear()

    def _pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        key = (os.getpid(), scheme, host)
        return self._pools.get(key) or self._pools.setdefault(key, self._new_pool(scheme, host))

    def _new_pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        proxies = {} if host == self._direct_to or is_exempt(host) else urllib.request.getproxies()
        size, tls = MOST_REQUESTS + 8, _tls() if scheme == "https" else None
        if not (proxy := proxies.get(scheme) or proxies.get("all")):
            return urllib3.PoolManager(maxsize=size, ssl_context=tls)
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme not in ("http", "https"):
            raise InvalidRequest(
                f"a {parts.scheme} proxy is not supported; use an HTTP one, or set NO_PROXY={host}"
            )
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        return urllib3.ProxyManager(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
            proxy_headers=urllib3.make_headers(proxy_basic_auth=login),
            proxy_ssl_context=_tls() if parts.scheme == "https" else None,
            maxsize=size,
            ssl_context=tls,
        )


def excerpt(reply: Reply) -> str:
    """A reply in a few words. Only its code or detail: S3's errors go on to quote the signed request."""
    text = reply.body[:2000].tobytes().decode(errors="replace")
    found = re.search(r'<Code>(\w+)</Code>|"detail": ?"([^"]*)"', text)
    return f"{reply.status} ({found[1] or found[2]})" if found else str(reply.status)


def _tls() -> ssl.SSLContext:
    """The system's CAs (or SSL_CERT_FILE's), and those that the variables name besides."""
    context = ssl.create_default_context()
    for name in _CA_VARIABLES:
        if path := os.environ.get(name):
            try:
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
            except OSError as error:
                raise InvalidRequest(f"{name} does not name usable certificates: {error}") from error
    return context


def _parts(body: memoryview, on_part: Callable[[], None]) -> Iterator[bytes]:
    """In parts, so that the timeout applies to a stall and not to a slow link."""
    for start in range(0, len(body), _PART_BYTES):
        yield body[start : start + _PART_BYTES]  # type: ignore[misc]
        on_part()


def _read(response: Any, into: Buffer, timeout_secs: float, on_part: Callable[[], None]) -> memoryview:
    started, size = time.monotonic(), response.length_remaining

    def note(received: int) -> None:
        """The socket's own timeout would let a body drip in for ever."""
        if received > MAX_OBJECT_BYTES:
            raise ServiceUnavailable("the answer is larger than any that Milepost sends")
        if time.monotonic() - started > timeout_secs + received / _SLOWEST_BYTES_A_SEC:
            raise TimeoutError("the answer comes too slowly")
        on_part()

    if not size or size > MAX_OBJECT_BYTES or "Content-Encoding" in response.headers:
        gathered = bytearray()
        while part := response.read1(_PART_BYTES):
            gathered += part
            note(len(gathered))
        return memoryview(gathered)
    # Only the standard library's response, under urllib3's, can read into a buffer without a copy.
    body, at, inner = into.take(size).data, 0, response._original_response
    with contextlib.closing(inner):
        while at < size:
            if not (count := inner.fp.readinto1(body[at:])):
                raise ConnectionError(f"the answer ended after {at} of {size} bytes")
            note(at := at + count)
    return body


def _root_cause(error: BaseException) -> BaseException:
    inner = error.__cause__ or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
    return _root_cause(inner) if inner else error
