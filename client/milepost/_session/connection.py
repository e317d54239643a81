"""What a run and its recorders share: the client, the cache, and this process's session."""

import dataclasses
import logging
import os
import threading
from typing import Any, Literal, TypeAlias

from milepost._client.job import Job, new_id
from milepost._client.routes import RunClient, ServiceClient
from milepost._client.settings import Endpoint
from milepost._queue import sightings
from milepost._queue.disk import Disk
from milepost._queue.sightings import Sighting
from milepost._save.cache import Cache
from milepost._save.saver import Saver
from milepost._session import sync
from milepost._session.heartbeat import Heartbeat
from milepost._session.offline import lines
from milepost._session.offline.client import OfflineClient
from milepost._session.offline.ledger import Ledger
from milepost._session.outbox import Pending
from milepost._session.session import Session
from milepost.errors import InvalidRequest
from milepost_core.protocol import catalog
from milepost_core.protocol.catalog import VISITOR, Attempt, NewAttempt, RunSettings
from milepost_core.protocol.references import Address

Mode: TypeAlias = Literal["write", "read", "attach", "offline"]

_starting = threading.Lock()
_log = logging.getLogger("milepost")


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class Connection:
    def __init__(
        self, address: Address, endpoint: Endpoint | None, settings: RunSettings, mode: Mode
    ) -> None:
        """Only the mode "offline" has no endpoint."""
        self.mode, self.writable = mode, mode != "read"
        self._provenance = settings.provenance
        self.job = Job(VISITOR) if mode == "attach" else Job()
        cache, leads = Cache(disk := Disk.configured()), mode in ("write", "offline")
        self.client: RunClient
        if endpoint is None:
            with lines.writing(disk.spools):
                self.client = OfflineClient(
                    disk, Ledger.open(disk, address, settings.parent, self.job.id), self.job
                )
        else:
            self.client = ServiceClient(endpoint).run(address, self.job if self.writable else None)
            if self.writable:
                disk.check()
            if leads:
                sync.send_before_opening(self.client, disk)
        self.opened = self.client.open(settings) if leads else self.client.info()
        # Offline no save is a difference, so there are no bases to cache.
        self.saver = Saver(cache, self.opened.parent) if endpoint else Saver(cache.read_only(), None)
        self.job.run_id, self.job.attempt = self.opened.id, self.opened.attempt
        if self.writable:
            reply = self.client.heartbeat(catalog.Heartbeat(self.job.attempt, False))
            self.job.trains, self.job.contact_at = reply.standing == "holder", reply.now
            if reply.last_version:
                sightings.note(disk, address, Sighting(self.opened.id, reply.attempt, reply.last_version))
            elif endpoint and (seen := sightings.read(disk, address)) and not seen.is_offline:
                sightings.note(disk, address, None)  # it was of a namesake
        # Where a save that has no step of its own belongs in the telemetry.
        self.logged_step: int | None = None
        # Another rank logs for this one.
        self.follows = False
        self._session = self._new_session(leads) if self.writable else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    @property
    def cancelled(self) -> bool:
        return bool(self._session and self._session.heartbeat.should_stop)

    def check_writable(self) -> None:
        if not self.writable:
            raise InvalidRequest(f"{self.client.address} was opened with mode='read'", "read_only")

    def check_may_hold(self, what: str) -> None:
        self.check_writable()
        if self.mode == "attach":
            raise InvalidRequest(
                f"{self.client.address} was opened with mode='attach', which never holds the run, so it "
                f"cannot {what}. Use load to read a checkpoint, or open the run with mode='write'",
                "attached",
            )

    def note_training(self) -> int | None:
        """For a save or a step record. Returns its attempt; a visitor's joins whichever is current."""
        self.job.trains = self.mode != "attach"
        return self.job.attempt if self.job.trains else None

    def session(self) -> Session:
        """Threads do not survive a fork, so a child process that writes gets a session of its own."""
        if (session := self._active()) is not None:
            return session
        self.check_writable()
        with _starting:
            if (session := self._active()) is None:
                # One that failed to send everything leaves the run for this one to finish.
                leads = bool(self._session and self._session.heartbeat.leads and self.pending())
                session = self._session = self._new_session(leads)
        return session

    def unfinished(self) -> Session | None:
        """The session to wait for, if anything of this process's may yet be unsent."""
        return self._active() or (self.session() if self.pending() else None)

    def _active(self) -> Session | None:
        session = self._session
        return session if session and session.pid == os.getpid() and not session.closed else None

    def pending(self) -> Pending:
        session = self._session
        return session.outbox.pending() if session and session.pid == os.getpid() else Pending(0, 0, 0, None)

    def unsent(self) -> Pending:
        """As `pending`, with all that an offline run has in the spool."""
        pending = self.pending()
        if not isinstance(self.client, OfflineClient):
            return pending
        spooled = sync.describe(self.client.ledger.refresh())
        return Pending(
            pending.saves + spooled.saves,
            pending.telemetry_batches + spooled.telemetry_batches,
            spooled.bytes,
            "the run is offline, and `milepost sync` sends it",
        )

    def prepare_resume(self) -> None:
        """Make sure that the latest checkpoint is the newest work, and not where an idle job resumed."""
        self.check_may_hold("resume")
        self.client.heartbeat(catalog.Heartbeat(self.job.attempt, leads=False, about_to_resume=True))

    def start_attempt(self, version: int | None, resumes: bool) -> Attempt:
        self.check_may_hold("resume" if resumes else "rewind")
        session, disk = self.session(), self.saver.cache.disk
        if resumes and self.job.id == VISITOR:  # it had ended, and now begins again
            self.job.id, session.heartbeat.leads = new_id(), True
        attempt = self.client.start_attempt(
            NewAttempt(version, False, new_id(), resumes, provenance=self._provenance if resumes else None)
        )
        if (seen := sightings.read(disk, self.client.address)) and seen.run_id == self.opened.id:
            sightings.note(disk, self.client.address, dataclasses.replace(seen, attempt=attempt.number))
        self.job.trains |= resumes
        session.has_resumed |= resumes
        for notice in attempt.warnings:
            _log.warning("milepost: %s", notice.detail)
        return attempt

    def join_attempt(self, number: int) -> None:
        self.session().heartbeat.join(number)
        self.logged_step, self.follows = None, False

    def follow(self, job_id: str, attempt: int) -> None:
        """Become part of another rank's job, which logs and says how the run ends."""
        heartbeat = self.session().heartbeat
        if heartbeat.leads and self.job.trains and self.job.id not in (job_id, VISITOR):
            self.client.release()  # this rank may have been the one to make it
        heartbeat.leads = False
        self.join_attempt(attempt)
        self.job.id, self.job.trains, self.follows = job_id, job_id != VISITOR, True

    def close(self, outcome: BaseException | str | None) -> None:
        """End this process's session. `Session.close` explains the outcome."""
        session = self.unfinished()
        try:
            if session:
                session.close(outcome)
        finally:
            # Nobody would end the run again if a save after the end were to make this job its holder.
            if session and session.heartbeat.leads and not self.pending():
                self.job.id = VISITOR
            self.client.http.close()
            self.saver.free_memory()

    def _new_session(self, leads: bool) -> Session:
        heartbeat = Heartbeat(self.client, self.job, leads, self.opened.state == "cancelled")
        return Session(self.client, self.job, self.saver, heartbeat)
