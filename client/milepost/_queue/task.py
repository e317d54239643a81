"""A save or a batch of telemetry that waits to be sent, in memory or in the spool."""

import abc
import contextlib
import itertools
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any, ClassVar

from milepost._queue.spool import OFFLINE_URL, REFUSED, Spool

_numbers = itertools.count(1)


class _AlreadySent(Exception):
    pass


class Task(abc.ABC):
    suffix: ClassVar[str]
    # The version of the spool's format that its body needs.
    version = 1

    def __init__(self, spool: Spool, what: str, path: Path | None = None) -> None:
        self.what, self.path = what, path
        # Offline, a task is sent to the same disk, so spooling it would only write it twice.
        self.can_be_spooled = spool.origin.url != OFFLINE_URL
        # An inherited task was left by another process: nobody here is waiting for its future.
        self.inherited = path is not None
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()
        self._spool, self._number = spool, next(_numbers)
        self.made_at = time.monotonic()
        self._over = False
        self._spilling = threading.Lock()

    @property
    def in_memory(self) -> bool:
        return self.path is None and not self._over

    @abc.abstractmethod
    def _body(self) -> tuple[int, Iterable[bytes | memoryview]]:
        """Its size and bytes in the spool."""

    @abc.abstractmethod
    def _leave_memory(self) -> None:
        """From now on, use only `path`."""

    def close(self) -> None:  # noqa: B027
        """Close whatever was left open for another try."""

    def spill(self) -> None:
        """Move it to the spool, if it can be. If it is then not `in_memory`, its memory may be reused."""
        self.write_to_spool()
        if self.path:
            self._leave_memory()

    def write_to_spool(self) -> None:
        def unless_sent(part: bytes | memoryview) -> bytes | memoryview:
            if self._over:
                raise _AlreadySent
            return part

        def body() -> tuple[int, Iterable[bytes | memoryview]]:
            size, parts = self._body()
            return size, map(unless_sent, parts)

        with self._spilling, contextlib.suppress(_AlreadySent):
            if self.can_be_spooled and self.in_memory:
                self.path = self._spool.write(self._number, self.suffix, body, self.version)

    def settle(self, outcome: Any) -> None:
        """Resolve the future with a result or an error, unless that has been done."""
        # A callback runs on the sender's thread, which must survive even one that calls sys.exit().
        with contextlib.suppress(InvalidStateError, SystemExit, KeyboardInterrupt):
            (self.future.set_exception if isinstance(outcome, Exception) else self.future.set_result)(outcome)

    def withdraw(self) -> bool:
        """Stop reading its memory. Returns whether it is in the spool, and so can still be sent."""
        self._over = True
        with self._spilling:
            self._over = self.path is None
        self._leave_memory()
        return not self._over

    def dispose(self, delivered: bool) -> None:
        """It will not be sent again. A spooled one that the service refused is set aside, not deleted."""
        self._over = True
        with self._spilling, contextlib.suppress(OSError):
            if self.path and delivered:
                self.path.unlink()
            elif self.path:
                self.path = self.path.rename(self.path.with_name(self.path.name + REFUSED))
