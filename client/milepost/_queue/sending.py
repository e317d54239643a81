"""A queue of tasks, and the thread that sends them in order, however long that takes."""

import abc
import collections
import logging
import math
import threading
import time
import traceback
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from milepost._client.routes import RunClient
from milepost._queue.spool import Spool
from milepost._queue.task import Task
from milepost.errors import AuthError, RecorderError, ServiceUnavailable, SpoolFull
from milepost_core.protocol import retry
from milepost_core.protocol.references import Address

_T = TypeVar("_T", bound=Task)
_TICK_SECS = 1
# How long a background request is retried before its task goes to the spool.
_RETRY_SECS = 2
# A silent link fails only after a long timeout, and a job may be killed before then. So a task goes to the
# spool once nothing has moved for the first of these times, or once it is as old as the second.
Urgency: TypeAlias = Literal["training", "closing", "stopping"]
_OVERDUE_SECS = {"training": (8, math.inf), "closing": (2, 10), "stopping": (2, 2)}
_log = logging.getLogger("milepost")


class Outage:
    """Tells the user once when a run's queues are held up, and once when they have all caught up."""

    def __init__(self, run: Address, spool: Spool) -> None:
        self._run, self._spool = run, spool
        self._held_up: set[object] = set()
        self._failures = 0
        self._lock = threading.Lock()

    def begin(self, queue: object, error: RecorderError) -> None:
        with self._lock:
            if not self._held_up:
                self._failures, where = 0, self._spool.root if self._spool.is_usable else "memory"
                _log.warning(
                    "milepost: %s. Training goes on; what is not stored yet waits in %s", error, where
                )
            self._held_up.add(queue)

    def note_failure(self) -> None:
        self._failures += 1

    def end(self, queue: object) -> None:
        with self._lock:
            if self._held_up == {queue} and self._failures:
                message = "milepost: nothing waits for %s any more, but %d save(s) or batch(es) have failed"
                _log.warning(message, self._run, self._failures)
            elif self._held_up == {queue}:
                _log.warning("milepost: all that was waiting for %s is stored", self._run)
            self._held_up.discard(queue)


class SendQueue(abc.ABC, Generic[_T]):
    def __init__(self, client: RunClient, spool: Spool, outage: Outage) -> None:
        self._client, self._background = client, client.within(_RETRY_SECS)
        self._spool, self._outage = spool, outage
        self._tasks: collections.deque[_T] = collections.deque()
        # Why the first task is stuck, and how many tries have failed in all.
        self.problem: RecorderError | None = None
        self._failed_tries = 0
        # Failures that the user has yet to be given.
        self.failures: collections.deque[RecorderError] = collections.deque()
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stopped = False
        # When the sending last got on; and the bytes of the first task done in this try, and in its best.
        self.progress_at, self._done, self._furthest = 0.0, 0, 0
        self._thread = threading.Thread(target=self._work, name="milepost-sender", daemon=True)

    @abc.abstractmethod
    def _send(self, task: _T) -> Any:
        """Deliver a task, from wherever it lies. Doing so twice must store it once."""

    def _tick(self) -> float | None:
        """Runs on the queue's thread every second or so, or after the seconds that it returns."""

    def _delivered(self, task: _T, result: Any) -> None:
        task.settle(result)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def is_caller(self) -> bool:
        """Whether this is the queue's own thread, as in a future's callback."""
        return threading.current_thread() is self._thread

    def tasks(self) -> list[_T]:
        with self._changed:
            return list(self._tasks)

    def put(self, task: _T) -> None:
        with self._changed:
            self._tasks.append(task)
        self._wake.set()

    def note_progress(self, count: int = 0) -> None:
        """After a failed try, only getting further than before counts."""
        self._done += count
        if self.problem is None or self._done > self._furthest:
            self.progress_at, self._furthest = time.monotonic(), self._done

    def is_overdue(self, task: _T, urgency: Urgency) -> bool:
        """Whether it should go to the spool, though no try has failed yet."""
        now, (silence, age) = time.monotonic(), _OVERDUE_SECS[urgency]
        return task.in_memory and (
            now - max(task.made_at, self.progress_at) > silence or now - task.made_at > age
        )

    def spill(self) -> SpoolFull | None:
        """Move the tasks to the spool. Returns the error, if it has no room for all."""
        try:
            for task in self.tasks():
                task.spill()
        except SpoolFull as full:
            return full
        return None

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks queued so far, and raise the failures that have not been raised before."""
        try:
            self.drain(self._client.retry_secs, timeout)
        except RecorderError as error:
            self.raise_failures()
            raise (self.spill() or error) from None
        self.raise_failures()

    def raise_failures(self) -> None:
        failures = [self.failures.popleft() for _ in range(len(self.failures))]
        for later in failures[1:4]:
            failures[0].add_note(f"Also: {later}")
        if len(failures) > 4:
            failures[0].add_note(f"And {len(failures) - 4:,} more.")
        if failures:
            raise failures[0]

    def drain(self, retry_secs: float, timeout: float | None = None, until: int = -1) -> None:
        """Wait for the tasks queued so far, up to that index. Raises once tries have failed for that long."""
        if self.is_caller():  # it cannot wait for itself
            return
        started = time.monotonic()
        with self._changed:
            last, failed_tries = self._tasks[until] if self._tasks else None, self._failed_tries
            stuck_since = started if self.problem else None
            self._wake.set()
            while last is not None and last in self._tasks:
                now = time.monotonic()
                if self.problem is None:
                    stuck_since = None
                elif self._failed_tries != failed_tries:  # a try has just failed, so none is under way
                    failed_tries, stuck_since = (
                        self._failed_tries,
                        stuck_since or now - self._background.retry_secs,
                    )
                    if isinstance(self.problem, AuthError) or now - stuck_since >= retry_secs:
                        message = f"{self._tasks[0].what} is not stored: {self.problem}"
                        raise type(self.problem)(message, self.problem.code)
                if self._stopped or not self._thread.is_alive():
                    raise ServiceUnavailable(f"{self._tasks[0].what} is not stored, and sending has stopped")
                if timeout is not None and now - started >= timeout:
                    raise TimeoutError(f"{self._tasks[0].what} is not stored yet, after {timeout:g} s")
                self._changed.wait(1 if timeout is None else min(1, started + timeout - now))
                if self.problem:
                    self._wake.set()

    def _work(self) -> None:
        pauses = retry.pauses(first=1)
        while not self._stopped:
            if not self._tasks:
                self._outage.end(self)
            self._wake.clear()
            pause = min(self._tick() or _TICK_SECS, _TICK_SECS)
            if self._stopped or not self._tasks:
                self._wake.wait(0 if self._stopped else pause)
            elif self._try(self._tasks[0]):
                pauses = retry.pauses(first=1)
            else:
                time.sleep(0.1)  # a new task or a waiter may cut the pause short, but not to nothing
                self._wake.clear()
                self._wake.wait(next(pauses))
        for task in self.tasks():
            task.close()

    def _try(self, task: _T) -> bool:
        """Returns whether the task has left the queue, stored or refused."""
        self._done = 0
        try:
            result = self._send(task)
        except Exception as error:
            if problem := retry.passing(error):
                self._hold_up(problem)
                return False
            if not isinstance(error, FileNotFoundError):
                task.dispose(delivered=False)
            self._outage.note_failure()
            self._fail(task, error)
        else:
            task.dispose(delivered=True)
            self._delivered(task, result)
        self.progress_at, self._furthest = time.monotonic(), 0
        with self._changed:
            self._tasks.popleft()
            self.problem = None
            self._changed.notify_all()
        return True

    def _hold_up(self, error: RecorderError) -> None:
        self._outage.begin(self, error)
        self.spill()
        self._spool.sync()
        # A bad token will not mend itself, so the user must hear now. The tasks stay, for a better one.
        if isinstance(error, AuthError):
            for task in self.tasks():
                self._fail(task, error)
        with self._changed:
            self.problem = error
            self._failed_tries += 1
            self._changed.notify_all()

    def _fail(self, task: _T, cause: Exception) -> None:
        if task.future.done():
            return
        kind, code = (type(cause), cause.code) if isinstance(cause, RecorderError) else (RecorderError, None)
        error = kind(f"{task.what} failed: {cause if code else repr(cause)}", code)
        # A future may be kept for long, and the cause's frames would keep a transfer's buffers with it.
        traceback.clear_frames(cause.__traceback__)
        error.__cause__ = cause
        if task.inherited or not self.failures:
            _log.error("milepost: %s", error)
        if not task.inherited:
            self.failures.append(error)
        task.settle(error)
