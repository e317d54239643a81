"""The heartbeat: tells the service that a job lives, and tells the job when it should stop."""

import contextlib
import logging
import threading
import time

from milepost._client.job import Job
from milepost._client.routes import RunClient
from milepost.errors import RecorderError, RunNotFound
from milepost_core.protocol import catalog
from milepost_core.protocol.catalog import HeartbeatReply, Standing

_FIRST_SECS, _RETRY_SECS, _POLL_SECS = 1, 5, 0.25
_log = logging.getLogger("milepost")


class Heartbeat:
    """Only the process that opened the run `leads`: a child that inherits it does not end it by exiting."""

    def __init__(self, client: RunClient, job: Job, leads: bool, was_cancelled: bool) -> None:
        self._client, self._job, self.leads = client, job, leads
        # A cancellation from before this job opened the run was meant for another job.
        self._is_old_cancellation = was_cancelled
        self._cancelled = False
        self._standing: Standing = "visitor"
        # Whoever changes the job's attempt or ends the run takes this, so that no answer is out of date.
        self.lock = threading.Lock()
        self._stopped = threading.Event()

    @property
    def should_stop(self) -> bool:
        return self._cancelled or self._standing == "displaced"

    def start(self) -> None:
        threading.Thread(target=self._keep_beating, name="milepost-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def beat(self) -> HeartbeatReply:
        with self.lock:
            return self._beat()

    def join(self, attempt: int) -> None:
        with self.lock:
            self._job.attempt, self._standing = attempt, "visitor"

    def wait_for_displaced_job(self) -> None:
        """A job that resumed a moment ago must not end the run before a job still at work can speak up."""
        with contextlib.suppress(RecorderError):
            while (reply := self.beat()).standing == "holder" and reply.undecided_secs:
                time.sleep(min(reply.undecided_secs, _POLL_SECS))

    def _keep_beating(self) -> None:
        pause: float = _FIRST_SECS
        while not self._stopped.wait(pause):
            pause = _RETRY_SECS
            # An outage is reported by the queues, when there is something to send.
            with self.lock, contextlib.suppress(RecorderError):
                if not self._stopped.is_set():
                    pause = self._beat().next_in_secs

    def _beat(self) -> HeartbeatReply:
        job = self._job
        try:
            reply = self._client.briefly().heartbeat(catalog.Heartbeat(job.attempt, self.leads))
        except RunNotFound as error:
            if not self._cancelled:
                _log.error("milepost: %s. Nothing more can be stored, so run.cancelled is now true", error)
            self._cancelled = True
            raise
        job.note_time(reply.now)
        if reply.standing == "holder":  # a process that this one has spawned may have resumed for the job
            job.trains, job.attempt = True, reply.attempt
        self._is_old_cancellation &= reply.state == "cancelled" and reply.standing != "holder"
        self._cancelled |= reply.state == "cancelled" and not self._is_old_cancellation
        if job.trains and reply.standing != self._standing:
            self._announce(reply)
            self._standing = reply.standing
        return reply

    def _announce(self, reply: HeartbeatReply) -> None:
        run = self._client.address
        if reply.standing == "displaced":
            _log.error(
                "milepost: %s has been rewound, or resumed by another job, and is in attempt %d. What this "
                "job saves in attempt %d is superseded. It should stop, so run.cancelled is now true",
                *(run, reply.attempt, self._job.attempt),
            )
        elif reply.standing == "waiting":
            _log.warning(
                "milepost: another job has resumed %s. What this one saves is superseded for now; it gets "
                "the run back if the other ends without having written anything",
                run,
            )
        elif self._standing == "waiting":
            _log.warning("milepost: this job has %s back, with all that it has saved and logged", run)
