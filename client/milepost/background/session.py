"""One process's part in a run: its outbox, its heartbeat, and the word on how it ended."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
import time

from milepost.background.outbox import Outbox
from milepost.errors import RecorderError
from milepost.protocol.catalog import Heartbeat, Pulse, RunChange
from milepost.transfer.link import Link
from milepost.transfer.saving import Saver

# After Ctrl-C, the user is waiting; what is not sent by then goes to the spool.
_INTERRUPTED_SECS = 3
_REASON_CHARACTERS = 4000
_log = logging.getLogger("milepost")


class Session:
    """Only the process that opened the run `leads`: a child that inherits it does not end it by exiting."""

    def __init__(self, link: Link, run_id: str, attempt: int, saver: Saver, leads: bool) -> None:
        self.pid, self.cancelled = os.getpid(), False
        self._link, self.leads = link, leads
        self._beat_at, self._beating = time.monotonic() + 1, threading.Lock()
        self.outbox = Outbox(link, run_id, attempt, saver, self._beat)
        self.closed = False
        self.outbox.adopt_orphans()
        self.outbox.start()
        atexit.register(self._at_exit)
        # A child of multiprocessing leaves by os._exit, past atexit.
        is_child = multiprocessing.parent_process() is not None
        self._finalizer = (
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0) if is_child else None
        )

    def close(self, outcome: BaseException | str | None) -> None:
        """End well, or for a reason, or with an error that trouble in closing must not hide."""
        if not isinstance(outcome, BaseException):
            self._end(outcome)
        elif isinstance(outcome, SystemExit) and not outcome.code:
            self._end(None)
        else:
            reason = f"{type(outcome).__name__}: {outcome}".removesuffix(": ")
            try:
                self._end(reason, interrupted=isinstance(outcome, KeyboardInterrupt))
            except RecorderError as trouble:
                _log.error("milepost: %s", trouble)

    def _end(self, reason: str | None, interrupted: bool = False) -> None:
        """End as failed if there is a reason, or if anything could not be stored; else as finished."""
        atexit.unregister(self._at_exit)
        if self._finalizer:
            self._finalizer.cancel()
        try:
            self._close_outbox(_INTERRUPTED_SECS if interrupted else None)
            self._report(self._link.briefly() if reason else self._link, reason)
        except RecorderError as error:
            with contextlib.suppress(RecorderError):
                self._report(self._link.briefly(), reason or str(error))
            raise

    def _close_outbox(self, timeout: float | None) -> None:
        """Until this is done the heartbeat goes on, and what callbacks log joins this session."""
        try:
            self.outbox.close(timeout)
        finally:
            self.closed = True

    def _at_exit(self) -> None:
        if os.getpid() != self.pid or self.closed:
            return
        if not self.outbox.pending():
            self._link = self._link.briefly()  # with nothing at stake, do not keep the process waiting
        try:
            # A child's error is still on its way up; the main program's has been printed, as a prompt's are.
            self.close(sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))
        except RecorderError as error:
            _log.error("milepost: %s: %s", self._link.address, error)

    def _report(self, link: Link, reason: str | None) -> None:
        if self.leads:
            text = reason and printable(reason)[:_REASON_CHARACTERS]
            change = RunChange(
                state="finished" if reason is None else "failed", reason=text, attempt=self.outbox.attempt
            )
            with self._beating:  # a heartbeat that arrived later would make the run running again
                link.api.request("PATCH", link.path, change)

    def _beat(self) -> None:
        # An outage shows when there is something to send.
        with self._beating, contextlib.suppress(RecorderError):
            if time.monotonic() < self._beat_at or self.closed:
                return
            attempt, self._beat_at = self.outbox.attempt, time.monotonic() + 5
            pulse = self._link.briefly().call(Pulse, "POST", "/heartbeat", Heartbeat(attempt, self.leads))
            self._beat_at = time.monotonic() + pulse.next_in_secs
            self.cancelled = self.cancelled or pulse.state == "cancelled"


def printable(text: str) -> str:
    """Text that both JSON and SQL can hold."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
