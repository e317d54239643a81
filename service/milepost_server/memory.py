"""One budget for the memory that a process's requests may hold at once.

Code that is about to take much memory calls `claim` with an estimate, which holds until its request ends.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import anyio

from milepost_core.protocol.errors import ServiceUnavailable

MIB = 1 << 20

_WAIT_SECS, _POLL_SECS = 5, 0.02
# Requests that wait in a thread must not use up the threads.
_MAX_WAITING_THREADS = 16
# Requests that need more than this leave a quarter of the budget to telemetry and commits.
_SMALL_BYTES = 8 * MIB


class Budget:
    def __init__(self, total: int) -> None:
        self._total, self._used = total, 0
        self._lock = threading.Lock()
        self.waiting_threads = threading.Semaphore(_MAX_WAITING_THREADS)

    @contextlib.contextmanager
    def for_request(self) -> Iterator[None]:
        _current.set(account := _Account(self))
        try:
            yield
        finally:
            with self._lock:
                self._used, account.held, account.is_open = self._used - account.held, 0, False

    def try_claim(self, account: "_Account", size: int) -> bool:
        """A request that needs more than the budget has gets all that large ones may use, and runs alone."""
        with self._lock:
            limit = self._total if account.held + size <= _SMALL_BYTES else self._total * 3 // 4
            more = min(size, limit - account.held) if account.is_open else 0
            # Small requests come and go all the time, so one that needs everything does not wait for them.
            slack = self._total // 16 if account.held + more == limit < self._total else 0
            if more > 0 and self._used + more > limit + slack:
                return False
            self._used, account.held = self._used + more, account.held + more
            return True


@dataclass
class _Account:
    budget: Budget
    held: int = 0
    is_open: bool = True


_current: ContextVar[_Account | None] = ContextVar("memory", default=None)


def claim(size: int, wait_secs: float = _WAIT_SECS) -> None:
    """Wait for room, or raise. Outside a request, as in `milepost admin`, there is no budget."""
    if (account := _current.get()) is None or account.budget.try_claim(account, size):
        return
    if not account.budget.waiting_threads.acquire(blocking=False):
        raise _busy()
    try:
        for _ in _tries(account, size, wait_secs):
            time.sleep(_POLL_SECS)
    finally:
        account.budget.waiting_threads.release()


async def claim_async(size: int) -> None:
    if account := _current.get():
        for _ in _tries(account, size, _WAIT_SECS):
            await anyio.sleep(_POLL_SECS)


def _tries(account: _Account, size: int, wait_secs: float) -> Iterator[None]:
    deadline = time.monotonic() + wait_secs
    while not account.budget.try_claim(account, size):
        if time.monotonic() > deadline:
            raise _busy()
        yield


def _busy() -> ServiceUnavailable:
    return ServiceUnavailable("other requests hold the service's memory (MILEPOST_MEMORY_BYTES)", "busy")
