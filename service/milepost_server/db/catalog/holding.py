"""The rules for who holds a run. They touch no database; docs/resuming.md states them for users."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from milepost_core.protocol.catalog import OFFLINE_PREFIX, VISITOR, Ending, RunState, Standing

_HEARTBEAT_SECS = 5
# A heartbeat may come this late, from a busy client or over a slow link.
_HEARTBEAT_DELAY_SECS = 2
_REWOUND = "the run was rewound while the job was running"


@dataclass(frozen=True)
class Writer:
    """Who a request comes from. Plain HTTP and the client of 0.1.0 may name no job, or no attempt."""

    job: str | None
    attempt: int | None

    @property
    def is_named(self) -> bool:
        return self.job not in (None, VISITOR)


@dataclass
class Hold:
    """One job's part in a run. The field names are stored, in SQL and in the bucket."""

    job: str | None
    attempt: int
    state: RunState
    reason: str | None
    heartbeat_at: float
    # The job itself has said how it ended. A person can set `state` while the job lives on.
    ended: bool = False
    # The step that it resumed from.
    from_step: int | None = None
    # When another job's resume displaced it, and whether it has been heard from, or has saved, since.
    displaced_at: float | None = None
    heard: bool = False
    saved: bool = False


class Holding:
    """The holder of a run, and the displaced jobs that may still get it back, oldest first.

    After a rewind, the holder's attempt lags behind the run's until some job takes the new one up.
    """

    def __init__(self, run: Any, lease_secs: float) -> None:
        """`run` is the run's row."""
        stored = dict(run.holding)
        self.attempt: int = run.attempt
        self.displaced = [Hold(**hold) for hold in stored.pop("displaced", [])]
        unrecorded = {"job": None, "attempt": run.attempt, "ended": run.state != "running"}
        self.holder = Hold(
            state=run.state, reason=run.reason, heartbeat_at=run.heartbeat_at, **unrecorded | stored
        )
        self.heartbeat_secs = min(_HEARTBEAT_SECS, lease_secs / 4)
        self.last_version: int = run.last_version
        self.now, self._lease_secs = time.time(), lease_secs

    def columns(self) -> dict[str, Any]:
        """The values for the run's row."""
        holder = dataclasses.asdict(self.holder)
        return {
            **{name: holder.pop(name) for name in ("state", "reason", "heartbeat_at")},
            "attempt": self.attempt,
            "holding": holder | {"displaced": list(map(dataclasses.asdict, self.displaced))},
            "contested": any(hold.heard for hold in self.displaced) or None,
        }

    def essence(self) -> object:
        """All but the heartbeats. A change in this is worth a journal entry."""
        holds = (self.holder, *self.displaced)
        return self.attempt, [dataclasses.replace(hold, heartbeat_at=0) for hold in holds]

    def standing(self, writer: Writer) -> Standing:
        if self._hold_of(writer) is self.holder:
            return "displaced" if self._is_rewound() else "holder"
        if writer.attempt in (None, self.attempt):
            return "visitor"
        return "waiting" if any(hold.attempt == writer.attempt for hold in self.displaced) else "displaced"

    def undecided_secs(self) -> float:
        """How long it may yet take to hear from a job that has just been displaced, if that job is alive."""
        if any(hold.heard for hold in self.displaced):
            return 0
        since = max((hold.displaced_at or 0 for hold in self.displaced if self._is_live(hold)), default=0)
        return max(since + self.heartbeat_secs + _HEARTBEAT_DELAY_SECS - self.now, 0)

    def open(self, writer: Writer) -> None:
        """Opening makes nobody the holder, except a caller that has no other way to say that it runs."""
        self.settle()
        if writer.job is None and (self.holder.job is None or not self._is_live(self.holder)):
            self._take(writer)

    def beat(self, writer: Writer, leads: bool) -> None:
        hold = self._hear(writer)
        if leads and hold and hold.state == "finished" and (hold.job is None or not hold.ended):
            # Somebody else has called the run finished.
            hold.state, hold.ended, hold.heartbeat_at = "running", False, self.now
        elif leads and writer.job is None and writer.attempt == self.attempt and self._is_rewound():
            self._take(writer)
        self.settle()

    def log(self, writer: Writer, last_step: int | None) -> None:
        """A message, or metrics up to that step. To score the checkpoint just loaded is not to train."""
        hold = self._hear(writer)
        if hold and last_step is not None and (hold.from_step is None or last_step > hold.from_step):
            self._confirm(hold)
        self.settle()

    def train(self, writer: Writer, saves: bool) -> None:
        """A save or a step record."""
        if hold := self._hear(writer):
            hold.saved |= saves and hold is not self.holder
            self._confirm(hold)
        elif writer.job == VISITOR and writer.attempt == self.attempt:  # sent from the holder's spool
            self._confirm(self.holder)
        self.settle()
        if writer.job != VISITOR and writer.attempt in (None, self.attempt) and self._is_open_to(writer):
            self._take(writer)

    def end(self, writer: Writer, state: Ending, reason: str | None) -> None:
        """With an attempt, a job tells of its own end. Without, somebody declares the run's state."""
        is_current = writer.attempt in (None, self.attempt)
        if state == "cancelled" or writer == Writer(None, None):
            if is_current:
                self.holder.state, self.holder.reason = state, reason
                self.holder.ended |= self.holder.job is None and state != "cancelled"
            return
        hold = self._hear(writer)
        if hold is None and is_current and self._may_end(writer):
            hold = self._take(writer)
        if hold is not None:
            hold.ended, hold.heartbeat_at = True, self.now
            # A job that stops because it was told to has not finished.
            if state == "finished" and hold is self.holder and self._is_rewound():
                hold.state, hold.reason = "cancelled", _REWOUND
            elif state == "failed" or hold.state != "cancelled":
                hold.state, hold.reason = state, reason
        self.settle()

    def release(self, writer: Writer) -> None:
        """The job gives the run up without ending it, as a rank does that has another rank lead."""
        if writer.is_named:
            self.displaced = [hold for hold in self.displaced if hold.job != writer.job]
            if self.holder.job == writer.job:
                self.holder.job = VISITOR

    def claim(self, writer: Writer, may_take: bool) -> bool:
        """The sender of an offline job's spool displaces nobody. Returns whether it holds the run."""
        if writer.is_named and self.holder.job != writer.job and may_take and not self._is_live(self.holder):
            self._take(writer)
        return self.holder.job == writer.job

    def prepare_resume(self, writer: Writer) -> None:
        """A job that resumes should go on from the newest work, even if an idle job has sidelined that."""
        if self.displaced and self.displaced[0].saved and self._hold_of(writer) is not self.holder:
            self._give_back(0)

    def resume(self, writer: Writer, attempt: int, from_step: int | None) -> None:
        previous = self.holder
        if previous.job not in (writer.job, VISITOR) and not previous.ended and not self._is_rewound():
            self.displaced.append(dataclasses.replace(previous, displaced_at=self.now))
        # Only the oldest can have written anything, so the others matter only while they live.
        self.displaced = [
            hold
            for index, hold in enumerate(self.displaced)
            if hold.job != writer.job and (index == 0 or self._is_live(hold))
        ]
        self.attempt = attempt
        self.holder = Hold(writer.job, attempt, "running", None, self.now, from_step=from_step)
        if previous.job == writer.job and previous.state == "cancelled" and not previous.ended:
            self.holder.state, self.holder.reason = previous.state, previous.reason

    def rewind(self, writer: Writer, attempt: int, may_be_holder: bool) -> None:
        """`may_be_holder` is for the client of 0.1.0, whose resume looks the same as a person's rewind."""
        self.attempt, self.displaced = attempt, []
        if self.holder.ended or (self.holder.job == writer.job and (writer.is_named or may_be_holder)):
            self.holder.attempt = attempt

    def settle(self) -> None:
        """A holder that is gone, having written nothing, gives way to a displaced job that lived on."""
        while not self._is_live(self.holder) and (
            heard := [index for index, hold in enumerate(self.displaced) if hold.heard]
        ):
            self._give_back(heard[-1])

    def _hold_of(self, writer: Writer) -> Hold | None:
        for hold in (self.holder, *reversed(self.displaced)):
            if hold.job != writer.job or writer.job == VISITOR:
                continue
            if writer.is_named or writer.attempt == hold.attempt:
                return hold
            if writer.attempt is None and (hold is self.holder or self._is_live(hold)):
                return hold
        return None

    def _hear(self, writer: Writer) -> Hold | None:
        """Note that the writer is alive, and return its hold if it has one."""
        if hold := self._hold_of(writer):
            hold.heard = hold is not self.holder
            # Heartbeats come often, so that a job soon hears of a cancellation. Most need not be stored.
            if self.now - hold.heartbeat_at > self._lease_secs / 10:
                hold.heartbeat_at = self.now
        return hold

    def _confirm(self, hold: Hold) -> None:
        """This job's attempt has written, so the jobs that it displaced are out for good."""
        del self.displaced[: None if hold is self.holder else self.displaced.index(hold)]

    def _is_open_to(self, writer: Writer) -> bool:
        """Whether a job that trains in the current attempt takes the run."""
        holder = self.holder
        if self._is_rewound():
            return writer.is_named or not holder.ended or not self._is_silent(holder)
        if self._hold_of(writer) is holder or self._is_live(holder):
            return False
        # An upload that names no job may be a person's, and nobody would end the run after it.
        return writer.is_named or holder.state == "running"

    def _may_end(self, writer: Writer) -> bool:
        """Whether a job that does not hold the run may say how it ended."""
        holder = self.holder
        if writer.attempt is None:
            return not self._is_live(holder)
        if writer.job is None:
            return self._is_rewound() or not (holder.ended or self._is_live(holder))
        return writer.is_named and holder.job == VISITOR and not holder.ended

    def _take(self, writer: Writer) -> Hold:
        self.holder, self.displaced = Hold(writer.job, self.attempt, "running", None, self.now), []
        return self.holder

    def _give_back(self, index: int) -> None:
        previous, hold = self.holder, self.displaced[index]
        self.holder = dataclasses.replace(hold, displaced_at=None, heard=False, saved=False)
        self.attempt, self.displaced = hold.attempt, self.displaced[:index]
        if previous.state == "cancelled" and hold.state != "failed":
            self.holder.state, self.holder.reason = previous.state, previous.reason

    def _is_rewound(self) -> bool:
        return self.holder.attempt != self.attempt

    def _is_silent(self, hold: Hold) -> bool:
        return self.now - hold.heartbeat_at > self._lease_secs

    def _is_live(self, hold: Hold) -> bool:
        """An offline job could not hear that it was displaced, so it never stands in another job's way."""
        is_absent = hold.job == VISITOR or (hold.job or "").startswith(OFFLINE_PREFIX)
        return not (hold.ended or is_absent or self._is_silent(hold))
