"""One process's part in a run: its outbox, its heartbeat, and the report of how it ended."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import sys

from milepost._client.job import Job
from milepost._client.routes import RunClient
from milepost._queue.spool import OFFLINE_URL
from milepost._save.saver import Saver
from milepost._session.heartbeat import Heartbeat
from milepost._session.outbox import Outbox
from milepost.errors import RecorderError
from milepost_core.protocol.catalog import RunChange
from milepost_core.protocol.fields import printable, shortened

# After Ctrl-C, the user is waiting; what is not sent by then goes to the spool.
# An offline run waits, since it sends to that same disk.
_INTERRUPTED_SECS = 3
_REASON_CHARACTERS = 4000
_log = logging.getLogger("milepost")


class Session:
    def __init__(self, client: RunClient, job: Job, saver: Saver, heartbeat: Heartbeat) -> None:
        self.pid, self.heartbeat = os.getpid(), heartbeat
        self._client, self._job = client, job
        self.outbox = Outbox(client, job, saver)
        self.closed = False
        self.has_resumed = False
        heartbeat.start()
        atexit.register(self._at_exit)
        # A child of multiprocessing leaves by os._exit, past atexit.
        is_child = multiprocessing.parent_process() is not None
        self._finalizer = (
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0) if is_child else None
        )

    def close(self, outcome: BaseException | str | None) -> None:
        """The outcome is None for success, a reason, or an error that a failure in closing must not hide."""
        if not isinstance(outcome, BaseException):
            self._end(outcome, declared=outcome is not None)
        elif isinstance(outcome, SystemExit) and not outcome.code:
            self._end(None)
        else:
            reason = f"{type(outcome).__name__}: {outcome}".removesuffix(": ")
            try:
                self._end(reason, interrupted=isinstance(outcome, KeyboardInterrupt))
            except RecorderError as problem:
                _log.error("milepost: %s", problem)

    def _end(self, reason: str | None, interrupted: bool = False, declared: bool = False) -> None:
        """End as failed if there is a reason, or if anything could not be stored; else as finished."""
        atexit.unregister(self._at_exit)
        if self._finalizer:
            self._finalizer.cancel()
        try:
            is_hurried = interrupted and self._client.url != OFFLINE_URL
            self._close_outbox(_INTERRUPTED_SECS if is_hurried else None)
            if self.has_resumed and self.heartbeat.leads and not interrupted:
                self.heartbeat.wait_for_displaced_job()
            self._report(self._client.briefly() if reason else self._client, reason, declared)
        except RecorderError as error:
            with contextlib.suppress(RecorderError):
                self._report(self._client.briefly(), reason or str(error))
            raise

    def _close_outbox(self, timeout: float | None) -> None:
        """Until this is done the heartbeat goes on, and what callbacks log joins this session."""
        try:
            self.outbox.close(timeout)
        finally:
            self.closed = True
            self.heartbeat.stop()

    def _at_exit(self) -> None:
        if os.getpid() != self.pid or self.closed:
            return
        if not self.outbox.pending():
            self._client = self._client.briefly()  # with nothing at stake, do not keep the process waiting
        try:
            # A child's error is still on its way up; the main program's has been printed, as a prompt's are.
            self.close(sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))
        except RecorderError as error:
            _log.error("milepost: %s: %s", self._client.address, error)

    def _report(self, client: RunClient, reason: str | None, declared: bool = False) -> None:
        """A visitor's end is not the run's, but it may declare a run failed that no live job holds."""
        if self.heartbeat.leads:
            change = RunChange(
                state="finished" if reason is None else "failed",
                reason=reason and shortened(printable(reason), _REASON_CHARACTERS),
                attempt=None if declared and not self._job.trains else self._job.attempt,
            )
            with self.heartbeat.lock:
                client.change(change)
