"""Joint saves whose own part has been sent, until the other ranks' parts have arrived too."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from milepost._client.routes import RunClient
from milepost._distributed.ranks import RANK_LOST
from milepost._queue.task import Task
from milepost.entry import CheckpointEntry
from milepost.errors import AuthError, RecorderError, ServiceUnavailable
from milepost_core.engine.driver import SaveRequest
from milepost_core.protocol.catalog import Entry, Selector
from milepost_core.protocol.uploads import Progress

# However many ranks wait, they ask the service about this often between them.
_QUESTIONS_A_SEC = 100
_SHORTEST_SECS, _LONGEST_SECS = 0.02, 2
# After an outage, the other ranks' next tries may be this far off.
_GRACE_SECS = 3
_log = logging.getLogger("milepost")


@dataclass
class _Sent:
    task: Task
    request: SaveRequest
    on_failure: Callable[[RecorderError], None]
    # The service's last answer, or the error in its place; when it came, and since when it has been that.
    seen: Progress | RecorderError | None = None
    asked_at: float = 0.0
    since: float = field(default_factory=time.monotonic)


class Waiting:
    """The queue's thread calls `poll`. Every rank sends in order, so the oldest is the next to end."""

    def __init__(self, client: RunClient, report: Callable[[Entry], None], wake: Callable[[], None]) -> None:
        self._client, self._report, self._wake = client, report, wake
        self._sent: collections.deque[_Sent] = collections.deque()
        self._changed, self._due_at = threading.Condition(), 0.0

    def __len__(self) -> int:
        return len(self._sent)

    def add(self, task: Task, request: SaveRequest, on_failure: Callable[[RecorderError], None]) -> None:
        with self._changed:
            self._sent.append(_Sent(task, request, on_failure))
        self._wake()

    def result(self, entry: Entry) -> CheckpointEntry:
        """This rank has not seen the others' tensors, so the service is asked for their names, if need be."""
        self._report(entry)
        return CheckpointEntry._lazy(
            entry, functools.partial(self._client.find, Selector(version=entry.version), True)
        )

    def poll(self) -> float | None:
        """Returns how soon to call it again."""
        while sent := self._oldest():
            if (pause := self._due_at - time.monotonic()) > 0:
                return pause
            seen: Progress | RecorderError
            try:
                seen = self._client.within(0).parts(sent.request.id)
            except RecorderError as error:
                seen = error
            if isinstance(seen, Progress) and seen.entry:
                self._end(sent, self.result(seen.entry))
            elif isinstance(seen, RecorderError) and not isinstance(seen, ServiceUnavailable | AuthError):
                self._end(sent, type(seen)(f"{sent.task.what} failed: {seen}", seen.code))
            else:
                self._note(sent, seen)
        return None

    def wait(self, timeout: float | None = None) -> None:
        """Until each has been committed or has failed. One fails here once its missing ranks fall silent."""
        started = time.monotonic()
        while sent := self._oldest():
            now = time.monotonic()
            if self._is_stuck(sent) and now - started >= self._client.retry_secs:
                self._end(sent, _stuck(sent))
            elif timeout is not None and now - started >= timeout:
                raise TimeoutError(f"{sent.task.what} is not stored yet, after {timeout:g} s")
            with self._changed:
                if self._oldest() is sent:
                    self._changed.wait(0.1)

    def is_moving(self) -> bool:
        """Whether a later save of this rank alone should still let these be committed first."""
        return (sent := self._oldest()) is not None and not self._is_stuck(sent)

    def abandon(self) -> None:
        while sent := self._oldest():
            self._end(sent, _stuck(sent))

    def _oldest(self) -> _Sent | None:
        with self._changed:
            return self._sent[0] if self._sent else None

    def _is_stuck(self, sent: _Sent) -> bool:
        patience = self._client.retry_secs + _GRACE_SECS + self._pause(sent)
        return sent.asked_at - sent.since > patience

    def _pause(self, sent: _Sent) -> float:
        assert sent.request.part is not None
        waited = min((time.monotonic() - sent.task.made_at) / 10, _LONGEST_SECS)
        return max(_SHORTEST_SECS, waited, sent.request.part.count / _QUESTIONS_A_SEC)

    def _note(self, sent: _Sent, seen: Progress | RecorderError) -> None:
        now = time.monotonic()
        if seen != sent.seen and Progress in (type(seen), type(sent.seen)):
            sent.since = now
        sent.seen, sent.asked_at, self._due_at = seen, now, now + self._pause(sent)
        # A dead rank looks like one that is cut off. The future must not hang, but training may go on.
        is_lost = isinstance(seen, Progress) and now - sent.since > seen.lease_secs and self._is_stuck(sent)
        if is_lost and not sent.task.future.done():
            _log.error("milepost: %s", error := _stuck(sent))
            sent.task.settle(error)

    def _end(self, sent: _Sent, outcome: CheckpointEntry | RecorderError) -> None:
        """A waiter returns only after the future's callbacks have run."""
        with self._changed:
            on_failure, sent.on_failure = sent.on_failure, lambda _: None
        if isinstance(outcome, RecorderError):
            on_failure(outcome)
        sent.task.settle(outcome)
        with self._changed:
            if self._oldest() is sent:
                self._sent.popleft()
            self._due_at = 0.0
            self._changed.notify_all()


def _stuck(sent: _Sent) -> RecorderError:
    what = f"{sent.task.what} failed"
    if isinstance(sent.seen, Progress):
        return ServiceUnavailable(
            f"{what}: this rank has lost touch with others, and {sent.seen.describe_missing()} did not "
            "arrive. It will still be committed if that is sent from a spool",
            RANK_LOST,
        )
    cause = sent.seen or ServiceUnavailable("the run was closed")
    return type(cause)(
        f"{what}: {cause}; this rank's part is stored, so it may be committed all the same", cause.code
    )
