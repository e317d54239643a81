"""The one retry policy. docs/client.md states it for users.

A failure that time may mend is retried with pauses, within a budget of seconds. A failure that another try
mends at once or never, such as an expired URL or bytes damaged on the way, is repeated a few times.
"""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from milepost_core.protocol.errors import AuthError, RecorderError, ServiceUnavailable

_T = TypeVar("_T")
TRIES = 4
_WARN_AFTER_SECS = 5
# Not the global generator: that belongs to the training run, which must repeat exactly.
_random = random.SystemRandom()
_log = logging.getLogger("milepost")


class Transient(Exception):
    """A failure that may pass. It becomes `ServiceUnavailable` if it does not."""

    def __init__(
        self, message: str, retry_after: float = 0, timed_out: bool = False, is_busy: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after, self.timed_out, self.is_busy = retry_after, timed_out, is_busy


def pauses(first: float = 0.1, longest: float = 5) -> Iterator[float]:
    while True:
        yield _random.uniform(first / 2, first)
        first = min(2 * first, longest)


def retrying(call: Callable[[], _T], budget_secs: float) -> _T:
    """The budget runs from the first failure, so a long transfer that breaks is retried too.

    A try that timed out had been failing since it began.
    """
    started, warned, delays = None, False, pauses()
    while True:
        began = time.monotonic()
        try:
            return call()
        except Transient as error:
            started = started or (began if error.timed_out else time.monotonic())
            spent = time.monotonic() - started
            if spent >= budget_secs:
                raise ServiceUnavailable(str(error)) from None
            if spent > _WARN_AFTER_SECS and not warned:
                _log.warning("milepost: %s; trying for %.0f s more", error, budget_secs - spent)
                warned = True
            time.sleep(min(max(next(delays), error.retry_after), budget_secs - spent))


def repeating(call: Callable[[], _T], kind: type[RecorderError], code: str | None = None) -> _T:
    """Call again at once after an error of this kind, and of this code if one is given."""
    for _ in range(TRIES - 1):
        try:
            return call()
        except kind as error:
            if code not in (None, error.code):
                raise
    return call()


def passing(error: Exception) -> RecorderError | None:
    """The problem to report, if another try could succeed."""
    if isinstance(error, ServiceUnavailable | AuthError):
        return error
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return ServiceUnavailable(f"this machine cannot send it now: {error!r}")
    return None
