"""Follows a run's entries by long polling, and keeps the follower's hold alive meanwhile."""

import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator

from milepost._client.job import new_id
from milepost._client.routes import RunClient
from milepost.errors import RecorderError
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.following import MAX_WAIT_SECS, NewEntries

_log = logging.getLogger("milepost")


class Follower:
    def __init__(self, client: RunClient, name: str | None, after: int) -> None:
        self._client, self._name, self._after = client, name, after
        self._id: str | None = None
        # A renewal must not land after the release. The garbage collector may release from within a renewal.
        self._renewing = threading.RLock()

    def entries(self, timeout: float | None) -> Generator[Entry, None, None]:
        """It asks for one at a time, so that none has been deleted or superseded while it lay in a buffer."""
        while entry := self._next(math.inf if timeout is None else timeout):
            yield entry
            self._after = entry.version

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        uid = new_id()
        hold = self._client.follow(self._name, self._after, uid, limit=0).hold
        assert hold is not None
        self._id = uid
        # A generator that is still open at exit is closed too late to send a request.
        release = weakref.finalize(self, self._release, uid, os.getpid())
        try:
            with self._client.renewing(self._renew, hold.lease_secs):
                yield
        finally:
            release()

    def _release(self, uid: str, pid: int) -> None:
        if os.getpid() == pid:  # a forked child has a copy of the loop, and no say in the hold
            with self._renewing, contextlib.suppress(RecorderError):  # then it lapses
                self._id = None
                self._client.briefly().release_hold(uid)

    def _next(self, timeout: float) -> Entry | None:
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            found = self._ask(self._client.within(left), 1, min(left, MAX_WAIT_SECS))
            if found.items or found.ended:
                return found.items[0] if found.items else None
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self._client.address} has had no new checkpoint for {timeout:g} s")

    def _renew(self, client: RunClient) -> None:
        with self._renewing:
            if self._id:
                self._ask(client, 0, 0)

    def _ask(self, client: RunClient, limit: int, wait_secs: float) -> NewEntries:
        found = client.follow(self._name, self._after, self._id, limit, wait_secs)
        if found.hold and found.hold.is_new:
            _log.warning(
                "milepost: the hold on %s lapsed while this process was out of touch, so retention may have "
                "deleted checkpoints after version %d",
                *(client.address, self._after),
            )
        return found
