"""All that one process has yet to send to one run."""

import contextlib
import logging
import socket
import threading
import time
from dataclasses import dataclass

from milepost import signals
from milepost._client.job import Job
from milepost._client.routes import RunClient
from milepost._queue.sending import Outage, Urgency
from milepost._queue.spool import LOG, SAVE, Origin, Spool
from milepost._save.queue import SaveQueue
from milepost._save.saver import Saver
from milepost._save.task import SaveTask
from milepost._telemetry.queue import TelemetryQueue, TelemetryTask
from milepost.errors import RecorderError, ServiceUnavailable, SpoolFull

_WATCH_SECS, _FULL_SECS = 0.5, 10
_log = logging.getLogger("milepost")


@dataclass(frozen=True)
class Pending:
    """What is not stored yet. `problem` says why, if sending is held up."""

    saves: int
    telemetry_batches: int
    spooled_bytes: int
    problem: str | None

    def __bool__(self) -> bool:
        return bool(self.saves or self.telemetry_batches)


class Outbox:
    """The two queues, and the spools that they send from."""

    def __init__(self, client: RunClient, job: Job, saver: Saver) -> None:
        assert job.run_id is not None
        self._client, self._disk = client, saver.cache.disk
        self._spool = Spool(
            self._disk, Origin(client.url, client.address, job.run_id, job.stamp(), socket.gethostname())
        )
        self._adopted: list[Spool] = []
        outage = Outage(client.address, self._spool)
        self.telemetry = TelemetryQueue(client, self._spool, outage, job)
        self.saves = SaveQueue(client, self._spool, outage, saver, self.telemetry)
        self.adopt_orphans()
        self.telemetry.start()
        self.saves.start()
        self.urgency: Urgency = "training"
        self._closed, self._watching, self._opened_at = threading.Event(), threading.Lock(), time.monotonic()
        threading.Thread(target=self._watch, name="milepost-watchdog", daemon=True).start()

    @property
    def is_stopping(self) -> bool:
        return self.urgency == "stopping" or signals.raised_since(self._opened_at)

    def adopt_orphans(self) -> list[Spool]:
        """Queue what dead processes left in the spool for this run. Returns the spools of living ones."""
        others = []
        for spool in Spool.every(self._disk):
            known = any(spool.folder == mine.folder for mine in (self._spool, *self._adopted))
            if known or spool.origin.run_id != self._spool.origin.run_id:
                continue
            if spool.adopt():
                self._adopted.append(spool)
                for path in spool.files(LOG):
                    self.telemetry.put(TelemetryTask(spool, path))
                for path in spool.files(SAVE):
                    self.saves.put(SaveTask(spool, path))
            else:
                others.append(spool)
        return others

    def catch_up(self) -> None:
        """Send all that this machine holds for the run, so that the service's answer is complete."""
        # Only what is there now: a job that trains on over a slow link may never have an empty spool.
        awaited = {path for spool in self.adopt_orphans() for path in spool.files(SAVE, LOG)}
        seen, moved_at = None, time.monotonic()
        while busy := [spool for spool in self.adopt_orphans() if awaited & set(spool.files(SAVE, LOG))]:
            if (progress := [spool.progress() for spool in busy]) != seen:
                seen, moved_at = progress, time.monotonic()
            elif time.monotonic() - moved_at > self._client.retry_secs + 2 * _WATCH_SECS:
                raise ServiceUnavailable(
                    f"another process has a spool for {self._client.address}, and is not getting it sent"
                )
            time.sleep(0.2)
        self.telemetry.flush()
        self.saves.wait()

    def pending(self) -> Pending:
        saves, logs = self.saves.tasks(), self.telemetry.tasks()
        spooled = sum(spool.size() for spool in (self._spool, *self._adopted))
        problem = self.saves.problem or self.telemetry.problem
        return Pending(
            len(saves) + len(self.saves.waiting),
            len(logs) + bool(self.telemetry.buffer),
            spooled,
            str(problem) if problem else None,
        )

    def close(self, timeout: float | None = None) -> None:
        """Send what can be sent, spool the rest, and raise unless all is stored. An interrupt also spools."""
        try:
            self.urgency = "stopping" if self.urgency == "stopping" else "closing"
            self.saves.refuse_more()
            for queue in (self.saves, self.telemetry):
                self.telemetry.pack()  # a save's callback may have logged
                queue.drain(self._client.retry_secs, timeout)
                with contextlib.suppress(TimeoutError):
                    self.saves.waiting.wait(timeout)
        except (RecorderError, TimeoutError) as error:
            cause = error if isinstance(error, RecorderError) else ServiceUnavailable(str(error))
            unsent = type(cause)(f"{cause}. {self._shut()}", cause.code)
            if self.saves.failures:
                unsent.add_note(f"Also: {self.saves.failures[0]}")
            raise unsent from None
        except BaseException:
            _log.warning("milepost: interrupted. %s", self._shut())
            raise
        self._shut()
        self.saves.raise_failures()
        self.telemetry.raise_failures()

    def _shut(self) -> str:
        """Stop sending and leave the rest in the spool. Returns a sentence that says what became of it."""
        self._closed.set()
        self.telemetry.stop()
        self.saves.stop()
        self._spill()
        for task in self.saves.tasks():
            task.settle(ServiceUnavailable(f"{task.what} was not stored when the run was closed"))
        self.saves.waiting.abandon()
        full = self._spill()  # with what their callbacks have logged
        with self._watching:
            for spool in (self._spool, *self._adopted):
                spool.close()
        saves, logs = self.saves.tasks(), self.telemetry.tasks()
        if lost := ", ".join(dict.fromkeys(task.what for task in saves + logs if task.in_memory)):
            return f"This is lost, because {full or 'it could not be spooled'}: {lost}"
        return (
            f"{len(saves)} save(s) and {len(logs)} batch(es) of telemetry wait in {self._spool.root}; "
            "the run's next process on this machine will send them, or `milepost sync`"
        )

    def _spill(self) -> SpoolFull | None:
        first, second = self.telemetry.spill(), self.saves.spill()
        return first or second

    def _watch(self) -> None:
        """The queues' own threads may be stuck in a request for a minute, and so cannot do this."""
        progress_at = retry_at = 0.0
        while not self._closed.wait(_WATCH_SECS):
            with self._watching:
                if self._closed.is_set():
                    return
                try:
                    if time.monotonic() >= retry_at:
                        self._spool_overdue()
                except Exception as error:  # whoever needs the room, or waits for the save, will be told
                    _log.debug("milepost: nothing was spooled: %r", error)
                    retry_at = time.monotonic() + _FULL_SECS
                queue = self.saves if self.saves.tasks() else self.telemetry
                before, progress_at = progress_at, queue.progress_at
                for spool in (self._spool, *self._adopted):
                    spool.tend(has_progressed=progress_at != before)

    def _spool_overdue(self) -> None:
        """Saves go first. The telemetry is not packed here, since that may wait for a device that hangs."""
        urgency = "stopping" if self.is_stopping else self.urgency
        self.saves.spool_overdue(urgency)
        for task in self.telemetry.tasks():
            if self.telemetry.is_overdue(task, urgency):
                task.spill()
        self._spool.sync()
