"""The requests to the store that are in flight: how many there may be, and which to send a second time."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from milepost_core.engine.workers import Crew

USUAL_REQUESTS, MOST_REQUESTS = 16, 128
_FEWEST_REQUESTS = 2
# The store is keeping up while a request's speed stays above the first share of the best seen so far.
_KEEPS_UP, _IS_CROWDED = 0.7, 0.5
_RECENT = 8
# If no request has ended after this long, the store is far away, and the window widens without waiting.
_FAR_SECS = 0.25
# A straggler has taken this many times as long as its like, and at least this many seconds.
_STRAGGLER_TIMES, _STRAGGLER_SECS = 3, 2
_MOST_STRAGGLERS = 2

_T = TypeVar("_T")


class Abandoned(Exception):
    """Nobody waits for this request any more."""


class Attempt:
    """What the thread that sends a request and its window know of each other."""

    def __init__(self, is_over: Callable[[], bool] = lambda: False, is_second: bool = False) -> None:
        self._is_over, self.is_second = is_over, is_second
        self.began = time.monotonic()
        # The sender sets these: a try has failed, and the store has asked for fewer requests.
        self.has_failed = self.met_busy_store = False
        self.may_be_doubled = True
        self.is_settled = False

    @property
    def secs(self) -> float:
        return time.monotonic() - self.began

    def check(self) -> None:
        """For the sender to call before each try, and as the bytes move."""
        if self.is_settled or self._is_over():
            raise Abandoned


@dataclass(eq=False)
class _Request:
    size: int
    send: Callable[[Attempt], Any]
    then: Callable[[Any, bool], None]
    attempts: list[Attempt] = field(default_factory=list)
    failures: int = 0


class Window:
    """It widens while that brings more throughput, and narrows when it doesn't or the store objects."""

    def __init__(self, crew: Crew) -> None:
        # A straggler that has lost keeps its thread until its connection times out.
        self._crew, self._lane = crew, crew.lane(2 * MOST_REQUESTS, awaited=False)
        self.limit: float = USUAL_REQUESTS
        self._waiting: deque[_Request] = deque()
        self._flying: dict[_Request, None] = {}
        crew.at_exit += [self._waiting.clear, self._flying.clear]
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT)
        self._best_speed = self._narrowed_at = 0.0
        self._has_backed_off = False
        self._spare_attempts: float = _MOST_STRAGGLERS

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._flying)

    def add(self, size: int, send: Callable[[Attempt], _T], then: Callable[[_T, bool], None]) -> None:
        """`then` gets the result, and whether it was sent twice. If so, the loser may still be running."""
        self._waiting.append(_Request(size, send, then))

    def tend(self) -> None:
        """Start what can be started. It must be called several times a second."""
        doubled = sum(len(request.attempts) > 1 for request in self._flying)
        for request in self._flying:
            self._heed(request)
            if not (self._recent or self._has_backed_off) and request.attempts[0].secs > _FAR_SECS:
                self.limit = 2 * USUAL_REQUESTS
            if doubled < _MOST_STRAGGLERS and self._spare_attempts >= 1 and self._straggles(request):
                doubled, self._spare_attempts = doubled + 1, self._spare_attempts - 1
                self._start(request)
        while self._waiting and len(self._flying) < int(self.limit):
            self._flying[request := self._waiting.popleft()] = None
            self._start(request)

    def _start(self, request: _Request) -> None:
        # An attempt must not refer to its request: large jobs turn off the collector of cycles.
        crew = self._crew
        attempt = Attempt(lambda: crew.is_over, bool(request.attempts))
        request.attempts.append(attempt)

        def send() -> tuple[Any, Exception | None, float]:
            try:
                return request.send(attempt), None, attempt.secs
            except Exception as error:
                return None, error, 0

        self._lane.submit(send, lambda outcome: self._end(request, attempt, *outcome))

    def _end(
        self, request: _Request, attempt: Attempt, result: Any, error: Exception | None, secs: float
    ) -> None:
        if request not in self._flying:
            return
        if error:
            request.failures += 1
            if request.failures == len(request.attempts):
                raise error
            return
        self._heed(request)
        if not attempt.has_failed:
            self._adapt(request.size, secs)
        del self._flying[request]
        for each in request.attempts:
            each.is_settled = True
        self._spare_attempts += 1 / 16
        request.then(result, len(request.attempts) > 1)

    def _heed(self, request: _Request) -> None:
        """Requests that began before the last halving say nothing about the present width."""
        if any(each.met_busy_store and each.began > self._narrowed_at for each in request.attempts):
            self.limit = max(min(self.limit, len(self._flying)) / 2, _FEWEST_REQUESTS)
            self._narrowed_at, self._has_backed_off = time.monotonic(), True

    def _adapt(self, size: int, secs: float) -> None:
        self._recent.append((size, secs))
        sizes, times = zip(*self._recent, strict=True)
        speed = sum(sizes) / max(sum(times), 1e-6)
        self._best_speed = max(self._best_speed, speed)
        if self.limit < USUAL_REQUESTS or (speed >= _KEEPS_UP * self._best_speed and self._waiting):
            # It doubles with each round of requests. Once the store has objected, it gains two a round.
            self.limit = min(self.limit + (2 / self.limit if self._has_backed_off else 1), MOST_REQUESTS)
        elif speed < _IS_CROWDED * self._best_speed:
            self.limit = max(self.limit - 0.5, USUAL_REQUESTS)

    def _straggles(self, request: _Request) -> bool:
        first = request.attempts[0]
        secs = first.secs
        is_alone = len(request.attempts) == 1 and first.may_be_doubled and not first.has_failed
        if secs < _STRAGGLER_SECS or not is_alone or not self._recent:
            return False
        usual = statistics.median(took * max(request.size / max(size, 1), 1) for size, took in self._recent)
        return secs > _STRAGGLER_TIMES * usual
