"""What a run and its recorders share: the link, the cache, and this process's session."""

import os
import secrets
import threading
from typing import Any

from milepost.background.outbox import Pending
from milepost.background.session import Session
from milepost.errors import InvalidRequest
from milepost.protocol.catalog import Attempt, NewAttempt, Run, RunSettings
from milepost.protocol.references import Address
from milepost.transfer import config
from milepost.transfer.api import Api
from milepost.transfer.cache import Cache
from milepost.transfer.disk import Disk
from milepost.transfer.link import Link
from milepost.transfer.saving import Saver

_starting = threading.Lock()


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class Connection:
    """With `settings`, it opens the run for writing; without, it only reads."""

    def __init__(self, address: Address, endpoint: config.Endpoint, settings: RunSettings | None) -> None:
        self.link, self.writable = Link(Api(endpoint), address), settings is not None
        cache = Cache(Disk.configured(), filling=self.writable)
        reply = self.link.api.request("PUT" if self.writable else "GET", self.link.path, settings)
        self.opened = self.link.api.parse(Run, reply)
        self.saver = Saver(cache, self.opened.parent)
        self.attempt = self.opened.attempt
        # This process made the run and has put nothing on its timeline, so there is nothing to supersede.
        self.blank = reply.status == 201
        # Where a save that has no step of its own belongs in the telemetry.
        self.logged_step: int | None = None
        # Another rank logs for this one.
        self.follows = False
        self._session: Session | None = None
        if self.writable:
            self._session = Session(self.link, self.opened.id, self.attempt, self.saver, leads=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    @property
    def cancelled(self) -> bool:
        return bool(self._session and self._session.cancelled)

    def check_writable(self) -> None:
        if not self.writable:
            raise InvalidRequest(f"{self.link.address} was opened with mode='read'", "read_only")

    def session(self) -> Session:
        """Threads do not survive a fork, so a child process that writes gets a session of its own."""
        if (session := self._active()) is not None:
            return session
        self.check_writable()
        with _starting:
            if (session := self._active()) is None:
                # One that failed to send everything leaves the run for this one to finish.
                leads = bool(self._session and self._session.leads and self.pending())
                session = self._session = Session(self.link, self.opened.id, self.attempt, self.saver, leads)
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

    def start_attempt(self, version: int | None) -> Attempt:
        wanted = NewAttempt(version, id=secrets.token_hex(16))
        return self.link.call(Attempt, "POST", "/attempts", wanted)

    def join_attempt(self, number: int, follows: bool = False) -> None:
        session = self.session()
        self.attempt = session.outbox.attempt = number
        self.logged_step = None
        self.follows, session.leads = follows, session.leads and not follows

    def close(self, outcome: BaseException | str | None) -> None:
        """End this process's session: well, or with an error that is on its way up, or with a reason."""
        try:
            if session := self.unfinished():
                session.close(outcome)
        finally:
            self.link.api.http.close()
            self.saver.free_memory()
