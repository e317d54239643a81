"""The heartbeat: tells the service that a job lives, and tells the job when it should stop."""

import contextlib
import logging
import threading
import time

from milepost._client.job import Job
from milepost._client.routes import Link
from milepost.errors import RecorderError, RunNotFound
from milepost_core.protocol import catalog
from milepost_core.protocol.catalog import Pulse, Standing

_FIRST_SECS, _RETRY_SECS, _POLL_SECS = 1, 5, 0.25
_log = logging.getLogger("milepost")


class Heartbeat:
    """Only the process that opened the run `leads`: a child that inherits it does not end it by exiting."""

    def __init__(self, link: Link, job: Job, leads: bool, was_cancelled: bool) -> None:
        self._link, self._job, self.leads = link, job, leads
        # A cancellation from before this job opened the run was meant for another job.
        self._is_old_cancellation = was_cancelled
        self._cancelled = False
        self._standing: Standing = "visitor"
        self._due_at = time.monotonic() + _FIRST_SECS
        # Whoever changes the job's attempt or ends the run takes this, so that no answer is out of date.
        self.lock = threading.Lock()
        self.stopped = False

    @property
    def should_stop(self) -> bool:
        return self._cancelled or self._standing == "displaced"

    def beat_if_due(self) -> None:
        # An outage shows when there is something to send.
        with self.lock, contextlib.suppress(RecorderError):
            if time.monotonic() >= self._due_at and not self.stopped:
                self._due_at = time.monotonic() + _RETRY_SECS
                self._due_at = time.monotonic() + self._beat().next_in_secs

    def beat(self) -> Pulse:
        with self.lock:
            return self._beat()

    def join(self, attempt: int) -> None:
        with self.lock:
            self._job.attempt, self._standing = attempt, "visitor"

    def wait_for_displaced_job(self) -> None:
        """A job that resumed a moment ago must not end the run before a job still at work can speak up."""
        with contextlib.suppress(RecorderError):
            while (pulse := self.beat()).standing == "holder" and pulse.undecided_secs:
                time.sleep(min(pulse.undecided_secs, _POLL_SECS))

    def _beat(self) -> Pulse:
        job = self._job
        try:
            pulse = self._link.briefly().call(
                Pulse, "POST", "/heartbeat", catalog.Heartbeat(job.attempt, self.leads)
            )
        except RunNotFound as error:
            if not self._cancelled:
                _log.error("milepost: %s. Nothing more can be stored, so run.cancelled is now true", error)
            self._cancelled = True
            raise
        job.note_time(pulse.now)
        job.trains |= pulse.standing == "holder"
        self._is_old_cancellation &= pulse.state == "cancelled" and pulse.standing != "holder"
        self._cancelled |= pulse.state == "cancelled" and not self._is_old_cancellation
        if job.trains and pulse.standing != self._standing:
            self._announce(pulse)
            self._standing = pulse.standing
        return pulse

    def _announce(self, pulse: Pulse) -> None:
        run = self._link.address
        if pulse.standing == "displaced":
            _log.error(
                "milepost: %s has been rewound, or resumed by another job, and is in attempt %d. What this "
                "job saves in attempt %d is superseded. It should stop, so run.cancelled is now true",
                *(run, pulse.attempt, self._job.attempt),
            )
        elif pulse.standing == "waiting":
            _log.warning(
                "milepost: another job has resumed %s. What this one saves is superseded for now; it gets "
                "the run back if the other ends without having written anything",
                run,
            )
        elif self._standing == "waiting":
            _log.warning("milepost: this job has %s back, with all that it has saved and logged", run)
