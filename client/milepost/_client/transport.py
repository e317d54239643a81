"""Requests to the service and the store, retried, with problem documents turned back into errors."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar
from urllib.parse import urlencode, urlsplit

import orjson

from milepost._client import settings
from milepost._client.http import Http, Reply
from milepost._client.settings import Endpoint
from milepost.errors import (
    AuthError,
    CheckpointNotFound,
    Conflict,
    InvalidRequest,
    NotFound,
    RecorderError,
    RunNotFound,
    ServiceUnavailable,
    TooLarge,
)
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.window import Attempt
from milepost_core.protocol import digests, errors, value_limits, wire
from milepost_core.protocol.catalog import Page, Problem
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.retry import Transient, retrying

_T = TypeVar("_T")
_MAX_PAGES = 10_000
_MAX_VALUES = 10_000_000
_HEADER_LINE = re.compile(r"[\w-]+: [ -~]*", re.ASCII)
_BY_CODE = errors.BY_CODE | {
    "no_checkpoint_yet": CheckpointNotFound,
    "run_deleted": RunNotFound,
    "alias_not_found": CheckpointNotFound,
}
_BY_STATUS = {401: AuthError, 403: AuthError, 404: NotFound, 409: Conflict, 413: TooLarge}


def _is_http(url: str) -> bool:
    with contextlib.suppress(ValueError):
        return urlsplit(url).scheme in ("http", "https")
    return False


class Refused(ServiceUnavailable):
    """The store has refused a signed URL. It may have expired, or a byte been damaged on the way."""


class Transport:
    """Copies of it share its connections. Every route that the client uses may safely be called twice."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.url, self.retry_secs = endpoint, endpoint.url, settings.retry_secs()
        direct_to = urlsplit(self.url).netloc if endpoint.is_local else None
        self.http, self._timeout_secs = Http(direct_to), min(max(self.retry_secs, 5), 60)
        self._wait_secs = 0.0

    def within(self, retry_secs: float) -> Self:
        """A copy with a smaller retry budget."""
        other = copy.copy(self)
        other.retry_secs = min(retry_secs, self.retry_secs)
        return other

    def briefly(self) -> Self:
        """For calls that may fail without harm: one short try, so that a stalled service holds nothing up."""
        other = self.within(0)
        other._timeout_secs = 3
        return other

    def waiting(self, secs: float) -> Self:
        """For a call that asks the service to wait this long before it answers."""
        other = copy.copy(self)
        other._wait_secs = secs
        return other

    def signed(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        attempt: Attempt,
        body: memoryview | None = None,
        into: Buffer | None = None,
        on_part: Callable[[], None] = lambda: None,
    ) -> Reply:
        """A request to the store. It never carries the token. `on_part` is called as the bytes move."""
        url = url if re.match(r"[\w+.-]+:", url) else f"{self.url}/{url}"
        lines = (f"{name}: {value}" for name, value in headers.items())
        if not (_is_http(url) and all(map(_HEADER_LINE.fullmatch, lines))):
            raise self._strange("it has signed a request that is not HTTP")
        timeouts = self._timeouts()

        def moved() -> None:
            attempt.check()
            on_part()

        def once() -> Reply:
            attempt.check()
            try:
                return self.http.send(method, url, headers, next(timeouts), body, into, moved)
            except Transient as error:
                attempt.has_failed = True
                attempt.met_busy_store |= error.is_busy or error.timed_out
                raise

        return retrying(once, self.retry_secs)

    def _call(self, returns: type[_T], method: str, path: str, body: Any = None, **query: Any) -> _T:
        return self._parse(returns, self._request(method, path, body, **query))

    def _pages(self, item: type[_T], path: str, limit: int = MAX_BATCH, **query: Any) -> Iterator[_T]:
        cursor = None
        seen: set[str] = set()
        while True:
            page = self._call(Page[item], "GET", path, cursor=cursor, limit=limit, **query)  # type: ignore[valid-type]
            yield from page.items
            if page.next is None:
                return
            if page.next in seen or len(seen) == _MAX_PAGES:
                raise self._strange("its list does not end")
            cursor = page.next
            seen.add(cursor)

    def _request(self, method: str, path: str, body: Any = None, **query: Any) -> Reply:
        """`body` may be JSON already."""
        reply = retrying(self._prepare(method, path, body, query), self.retry_secs)
        if not reply.ok:
            raise self._error(reply)
        return reply

    def _delete(self, path: str, **query: Any) -> None:
        once, tries = self._prepare("DELETE", path, None, query), itertools.count()
        earlier_tries, reply = retrying(lambda: (next(tries), once()), self.retry_secs)
        # If it is gone after a try whose answer was lost, that try did it.
        if not reply.ok and not (isinstance(error := self._error(reply), NotFound) and earlier_tries):
            raise error

    def _parse(self, kind: type[_T], reply: Reply) -> _T:
        if len(reply.body) > _MAX_VALUES and value_limits.json_exceeds(
            bytes(reply.body), _MAX_VALUES, _MAX_VALUES
        ):
            raise self._strange(f"it sends over {_MAX_VALUES:,} values at once")
        try:
            return wire.parse(kind, orjson.loads(reply.body))
        except ValueError as error:
            raise self._strange(error) from None

    def _headers(self, path: str) -> dict[str, str]:
        return {}

    def _strange(self, cause: object) -> ServiceUnavailable:
        return ServiceUnavailable(f"{self.url} does not answer as Milepost does: {cause}")

    def _prepare(self, method: str, path: str, body: Any, query: dict[str, Any]) -> Callable[[], Reply]:
        given = {
            key: str(v).lower() if isinstance(v, bool) else v for key, v in query.items() if v is not None
        }
        url = f"{self.url}{path}?{urlencode(given, doseq=True)}" if given else self.url + path
        headers = {"Authorization": f"Bearer {self._endpoint.token}", "Content-Type": "application/json"}
        headers |= self._headers(path)
        data = None if body is None else memoryview(body if isinstance(body, bytes) else wire.dumps(body))
        if data is not None:
            headers[digests.HEADER] = digests.header_for(data)
        timeouts = self._timeouts()

        def once() -> Reply:
            reply = self.http.send(method, url, headers, next(timeouts) + self._wait_secs, data)
            if reply.status == 422 and self._error(reply).code == digests.MISMATCH:
                raise Transient(f"the request to {self.url} was damaged on the way")
            return reply

        return once

    def _timeouts(self) -> Iterator[float]:
        """One for each try. A connection that stalls must leave some of the budget for a second."""
        if self.retry_secs >= self._timeout_secs:
            yield min(self._timeout_secs, self.retry_secs / 2)
        yield from itertools.repeat(self._timeout_secs)

    def _error(self, reply: Reply) -> RecorderError:
        with contextlib.suppress(ServiceUnavailable):
            problem = self._parse(Problem, reply)
            if problem.code != "no_such_route":
                kind = _BY_CODE.get(problem.code) or _BY_STATUS.get(reply.status, InvalidRequest)
                return kind(problem.detail, problem.code)
        # Somebody else's answer, such as a proxy's 404, says nothing about what is stored.
        other = AuthError if reply.status in (401, 403, 407) else ServiceUnavailable
        return other(
            f"{self.url} answered {reply.status}, and not as Milepost's API does; check the URL and any proxy"
        )
