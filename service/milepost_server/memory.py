"""One budget for the memory that a process's requests may hold at once.

Code that is about to take much memory calls `claim` with an estimate, which holds until its request ends.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import anyio

from milepost_core.protocol.errors import ServiceUnavailable

MIB = 1 << 20

_WAIT_SECS, _POLL_SECS = 5, 0.02
# Requests that wait in a thread must not use up the threads.
_MAX_WAITING_THREADS = 16
# A request that needs more than this may use only a share of the budget. So small ones always find room, and
# downloads, which last long, leave room for commits.
_SMALL_BYTES = 4 * MIB
_READS_SHARE, _WRITES_SHARE = 5 / 8, 15 / 16


class Budget:
    def __init__(self, total: int) -> None:
        self._total, self._used = total, 0
        self._lock = threading.Lock()
        self.waiting_threads = threading.Semaphore(_MAX_WAITING_THREADS)

    @contextlib.contextmanager
    def for_request(self, writes: bool) -> Iterator[None]:
        _current.set(account := _Account(self, _WRITES_SHARE if writes else _READS_SHARE))
        try:
            yield
        finally:
            with self._lock:
                self._used, account.held, account.is_open = self._used - account.held, 0, False

    def try_claim(self, account: "_Account", size: int) -> bool:
        """A request that needs more than the budget has gets all of its share, and runs alone."""
        with self._lock:
            limit = self._total if account.held + size <= _SMALL_BYTES else int(self._total * account.share)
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
    share: float
    wait_secs: float = _WAIT_SECS
    # The most that has been claimed for each purpose that reuses its memory.
    peaks: dict[str, int] = field(default_factory=dict)
    held: int = 0
    is_open: bool = True


_current: ContextVar[_Account | None] = ContextVar("memory", default=None)


def wait_longer(secs: float) -> None:
    """For a request whose refusal would waste much work."""
    if account := _current.get():
        account.wait_secs = secs


def claim(size: int, reuses: str | None = None) -> None:
    """Wait for room, or raise. Outside a request, as in `milepost admin`, there is no budget.

    Claims that name the same purpose in `reuses`, such as the pages of a stream, do not add up.
    """
    if (account := _current.get()) is None:
        return
    if reuses:
        peak = account.peaks.get(reuses, 0)
        size, account.peaks[reuses] = max(size - peak, 0), max(size, peak)
    if account.budget.try_claim(account, size):
        return
    if not account.budget.waiting_threads.acquire(blocking=False):
        raise _busy()
    try:
        for _ in _tries(account, size):
            time.sleep(_POLL_SECS)
    finally:
        account.budget.waiting_threads.release()


async def claim_async(size: int) -> None:
    if account := _current.get():
        for _ in _tries(account, size):
            await anyio.sleep(_POLL_SECS)


def _tries(account: _Account, size: int) -> Iterator[None]:
    deadline = time.monotonic() + account.wait_secs
    while not account.budget.try_claim(account, size):
        if time.monotonic() > deadline:
            raise _busy()
        yield


def _busy() -> ServiceUnavailable:
    return ServiceUnavailable("other requests hold the service's memory (MILEPOST_MEMORY_BYTES)", "busy")
