"""Trying again, with growing and jittered pauses, for a bounded time."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from milepost_core.protocol.errors import ServiceUnavailable

_T = TypeVar("_T")
_WARN_AFTER_SECS = 5
# Not the global generator: that belongs to the training run, which must repeat exactly.
_random = random.SystemRandom()
_log = logging.getLogger("milepost")


class Transient(Exception):
    """A failure that may pass. It becomes `ServiceUnavailable` if it does not."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def pauses(first: float = 0.1, longest: float = 5) -> Iterator[float]:
    while True:
        yield _random.uniform(first / 2, first)
        first = min(2 * first, longest)


def retrying(call: Callable[[], _T], patience_secs: float) -> _T:
    started, warned, delays = time.monotonic(), False, pauses()
    while True:
        try:
            return call()
        except Transient as error:
            spent = time.monotonic() - started
            if spent >= patience_secs:
                raise ServiceUnavailable(str(error)) from None
            if spent > _WARN_AFTER_SECS and not warned:
                _log.warning("milepost: %s; trying for %.0f s more", error, patience_secs - spent)
                warned = True
            time.sleep(min(max(next(delays), error.retry_after), patience_secs - spent))
