"""A queue of parcels and the thread that sends them, in order, however long that takes."""

import collections
import logging
import threading
import time
import traceback
from collections.abc import Callable

from milepost._client.routes import Link
from milepost._save.task import Parcel
from milepost.errors import AuthError, RecorderError, ServiceUnavailable
from milepost_core.protocol import retry

_TICK_SECS = 1
_log = logging.getLogger("milepost")


class Lane:
    """`on_tick` runs on the lane's thread every second or so, and `on_trouble` whenever a try has failed."""

    def __init__(
        self, link: Link, on_tick: Callable[[], None], on_trouble: Callable[[RecorderError], None]
    ) -> None:
        self._link, self._on_tick, self._on_trouble = link, on_tick, on_trouble
        self._parcels: collections.deque[Parcel] = collections.deque()
        # Why the first parcel is stuck, and how many tries have failed in all.
        self.trouble: RecorderError | None = None
        self._setbacks = 0
        # Failures that the user has yet to be given.
        self.failures: collections.deque[RecorderError] = collections.deque()
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="milepost-sender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def is_caller(self) -> bool:
        """Whether this is the lane's own thread, as in a future's callback."""
        return threading.current_thread() is self._thread

    def parcels(self) -> list[Parcel]:
        with self._changed:
            return list(self._parcels)

    def put(self, parcel: Parcel) -> None:
        with self._changed:
            self._parcels.append(parcel)
        self._wake.set()

    def drain(self, patience_secs: float, timeout: float | None = None) -> None:
        """Wait for the parcels queued so far. Raises the trouble once tries have failed for that long."""
        if self.is_caller():  # it cannot wait for itself
            return
        started = time.monotonic()
        with self._changed:
            last, setbacks = self._parcels[-1] if self._parcels else None, self._setbacks
            stuck_since = started if self.trouble else None
            self._wake.set()
            while last is not None and last in self._parcels:
                now = time.monotonic()
                if self.trouble is None:
                    stuck_since = None
                elif self._setbacks != setbacks:  # a try has just failed, so none is under way
                    setbacks, stuck_since = self._setbacks, stuck_since or now - self._link.api.patience_secs
                    if isinstance(self.trouble, AuthError) or now - stuck_since >= patience_secs:
                        message = f"{self._parcels[0].what} is not stored: {self.trouble}"
                        raise type(self.trouble)(message, self.trouble.code)
                if self._stopped or not self._thread.is_alive():
                    raise ServiceUnavailable(
                        f"{self._parcels[0].what} is not stored, and sending has stopped"
                    )
                if timeout is not None and now - started >= timeout:
                    raise TimeoutError(f"{self._parcels[0].what} is not stored yet, after {timeout:g} s")
                self._changed.wait(1 if timeout is None else min(1, started + timeout - now))
                if self.trouble:
                    self._wake.set()

    def _work(self) -> None:
        pauses = retry.pauses(first=1)
        while not self._stopped:
            self._on_tick()
            self._wake.clear()
            if self._stopped or not self._parcels:
                self._wake.wait(0 if self._stopped else _TICK_SECS)
            elif self._try(self._parcels[0]):
                pauses = retry.pauses(first=1)
            else:
                time.sleep(0.1)  # a new parcel or a waiter may cut the pause short, but not to nothing
                self._wake.clear()
                self._wake.wait(next(pauses))
        for parcel in self.parcels():
            parcel.close()

    def _try(self, parcel: Parcel) -> bool:
        """Returns whether the parcel has left the queue, stored or refused."""
        try:
            result = parcel.send(self._link)
        except Exception as error:
            if parcel.can_be_spooled and (passing := _passing(error)):
                self._hold_up(passing)
                return False
            if not isinstance(error, FileNotFoundError):
                parcel.dispose(delivered=False)
            self._fail(parcel, error)
        else:
            parcel.dispose(delivered=True)
            parcel.settle(result)
        with self._changed:
            self._parcels.popleft()
            self.trouble = None
            self._changed.notify_all()
        return True

    def _hold_up(self, error: RecorderError) -> None:
        self._on_trouble(error)
        # A bad token will not mend itself, so the user must hear now. The parcels stay, for a better one.
        if isinstance(error, AuthError):
            for parcel in self.parcels():
                self._fail(parcel, error)
        with self._changed:
            self.trouble = error
            self._setbacks += 1
            self._changed.notify_all()

    def _fail(self, parcel: Parcel, cause: Exception) -> None:
        if parcel.future.done():
            return
        kind, code = (type(cause), cause.code) if isinstance(cause, RecorderError) else (RecorderError, None)
        error = kind(f"{parcel.what} failed: {cause if code else repr(cause)}", code)
        # A future may be kept for long, and the cause's frames would keep a transfer's buffers with it.
        traceback.clear_frames(cause.__traceback__)
        error.__cause__ = cause
        if parcel.inherited or not self.failures:
            _log.error("milepost: %s", error)
        if not parcel.inherited:
            self.failures.append(error)
        parcel.settle(error)


def _passing(error: Exception) -> RecorderError | None:
    """The trouble to report, if another try could succeed."""
    if isinstance(error, ServiceUnavailable | AuthError):
        return error
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return ServiceUnavailable(f"this machine cannot send it now: {error!r}")
    return None
