"""All that one process has yet to send to one run."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from milepost._client.job import Job
from milepost._client.routes import Link
from milepost._save.queue import Lane
from milepost._save.saver import Order, Saver
from milepost._save.saves import SaveParcel
from milepost._save.spool import LOG, SAVE, Origin, Spool
from milepost._save.staging import Staging
from milepost._save.task import Parcel
from milepost._save.tasks import TaskParcel
from milepost._telemetry.queue import Journal, LogParcel
from milepost.entry import CheckpointEntry, reference
from milepost.errors import InvalidRequest, RecorderError, ServiceUnavailable, SpoolFull
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Entry

# How long a background request is retried before its parcel goes to the spool.
_PATIENCE_SECS = 2
# How long a commit waits for the telemetry logged before it.
_TELEMETRY_SECS = 30
_PACK_SECS = 0.9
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
    """Saves and telemetry each have a lane, so that a long upload does not hold up a live chart."""

    def __init__(self, link: Link, job: Job, saver: Saver, on_tick: Callable[[], None]) -> None:
        assert job.run_id is not None
        self.journal, self._job = Journal(), job
        self._warned_of: set[str] = set()
        self._link, self._saver, self._on_tick = link, saver, on_tick
        self._spool = Spool(saver.cache.disk, Origin(link.api.url, link.address, job.run_id, job.stamp()))
        self._adopted: list[Spool] = []
        hasty = link.within(_PATIENCE_SECS)
        self._logs = Lane(hasty, self._tick, self._weather)
        self._saves = Lane(hasty, lambda: None, self._weather)
        self._packing, self._admitting = threading.RLock(), threading.RLock()
        # None while a copy is being made, and once closing has begun.
        self._staging: Staging | None = Staging()
        self._closing = False
        self._warned, self._pack_at = False, 0.0

    def start(self) -> None:
        self._logs.start()
        self._saves.start()

    def adopt_orphans(self) -> bool:
        """Queue what dead processes left in the spool for this run. False if a living one still has some."""
        complete = True
        for spool in Spool.every(self._saver.cache.disk):
            known = any(spool.folder == mine.folder for mine in (self._spool, *self._adopted))
            if known or spool.origin.run_id != self._spool.origin.run_id:
                continue
            if spool.adopt():
                self._adopted.append(spool)
                for path in spool.files(LOG):
                    self._logs.put(LogParcel(spool, path))
                for path in spool.files(SAVE):
                    self._saves.put(SaveParcel(spool, self._deliver, path))
            elif spool.files(SAVE, LOG):
                complete = False
        return complete

    def save(self, snapshot: Snapshot, order: Order, advance: Callable[[int], None]) -> CheckpointEntry:
        """Save on the calling thread, after the saves before it."""
        self._saves.drain(self._link.api.patience_secs)
        return self._deliver(self._link, snapshot, order, advance)

    def save_later(self, live: Snapshot, order: Order) -> Future[CheckpointEntry]:
        return self._admit(live, lambda copy: SaveParcel(self._spool, self._deliver, (order, copy)))

    def run_later(
        self, live: Snapshot, order: Order, task: Callable[[Snapshot], CheckpointEntry]
    ) -> Future[CheckpointEntry]:
        """As `save_later`, for a save that sends its copy itself."""
        return self._admit(live, lambda copy: TaskParcel(self._spool, order.what, lambda: task(copy)))

    def _admit(self, live: Snapshot, wrap: Callable[[Snapshot], Parcel]) -> Future[CheckpointEntry]:
        if self._saves.is_caller():  # it could not wait for the save whose memory it needs
            raise InvalidRequest("record_async was called from a future's callback; save from the loop")
        with self._admitting:
            if (staging := self._staging) is None:
                raise InvalidRequest(
                    "record_async was called while the run was closing, or from a signal handler during "
                    "another record_async; use StopSignal, and save from the loop"
                )
            try:
                self._staging = None
                _raise_first(self._saves)
                self._vacate_memory()
                parcel = wrap(staging.copy(live))
                self._saves.put(parcel)
            finally:
                self._staging = None if self._closing else staging
        return parcel.future

    def wait_for_saves(self, timeout: float | None = None) -> None:
        self._wait(self._saves, timeout)

    def raise_log_failure(self) -> None:
        if self._logs.failures:
            _raise_first(self._logs)

    def flush(self, timeout: float | None = None) -> None:
        self._pack()
        self._wait(self._logs, timeout)

    def catch_up(self) -> None:
        """Send all that this machine holds for the run, so that the service's answer is complete."""
        deadline = time.monotonic() + self._link.api.patience_secs
        while not self.adopt_orphans():
            if time.monotonic() > deadline:
                raise ServiceUnavailable(
                    f"another process is still sending its spool for {self._link.address}"
                )
            time.sleep(0.2)
        self.flush()
        self.wait_for_saves()

    def pending(self) -> Pending:
        saves, logs = self._saves.parcels(), self._logs.parcels()
        spooled = sum(spool.size() for spool in (self._spool, *self._adopted))
        trouble = self._saves.trouble or self._logs.trouble
        return Pending(len(saves), len(logs) + bool(self.journal), spooled, str(trouble) if trouble else None)

    def close(self, timeout: float | None = None) -> None:
        """Send what can be sent, spool the rest, and raise unless all is stored. An interrupt also spools."""
        try:
            with self._admitting:
                self._closing, self._staging = True, None
            for lane in (self._saves, self._logs):
                self._pack()  # a save's callback may have logged
                lane.drain(self._link.api.patience_secs, timeout)
        except (RecorderError, TimeoutError) as error:
            cause = error if isinstance(error, RecorderError) else ServiceUnavailable(str(error))
            unsent = type(cause)(f"{cause}. {self._shut()}", cause.code)
            if self._saves.failures:
                unsent.add_note(f"Also: {self._saves.failures[0]}")
            raise unsent from None
        except BaseException:
            _log.warning("milepost: interrupted. %s", self._shut())
            raise
        self._shut()
        _raise_first(self._saves)
        _raise_first(self._logs)

    def _shut(self) -> str:
        """Stop sending and leave the rest in the spool. Returns a sentence that says what became of it."""
        self._logs.stop()
        self._saves.stop()
        self._pack()
        _spill(self._parcels())
        for parcel in self._saves.parcels():
            parcel.settle(ServiceUnavailable(f"{parcel.what} was not stored when the run was closed"))
        self._pack()  # what their callbacks have logged
        full = _spill(self._parcels())
        for spool in (self._spool, *self._adopted):
            spool.close()
        saves, logs = self._saves.parcels(), self._logs.parcels()
        if lost := ", ".join(dict.fromkeys(parcel.what for parcel in saves + logs if parcel.in_memory)):
            return f"This is lost, because {full or 'a save of several ranks cannot be spooled'}: {lost}"
        return (
            f"{len(saves)} save(s) and {len(logs)} batch(es) of telemetry wait in {self._spool.root}; "
            "the run's next process on this machine will send them, or `milepost sync`"
        )

    def _wait(self, lane: Lane, timeout: float | None) -> None:
        try:
            lane.drain(self._link.api.patience_secs, timeout)
        except RecorderError as error:
            _raise_first(lane)
            raise (_spill(self._parcels()) or error) from None
        _raise_first(lane)

    def _vacate_memory(self) -> None:
        """The save in memory makes way, to the spool; if it cannot go there, all that is left is to wait."""
        saves = self._saves.parcels()
        full = _spill(saves)
        if any(parcel.in_memory for parcel in saves):
            try:
                self._saves.drain(0)
            except RecorderError as error:
                raise (SpoolFull(f"{error}; and {full}") if full else error) from None

    def _deliver(
        self, link: Link, snapshot: Snapshot, order: Order, advance: Callable[[int], None] = lambda _: None
    ) -> CheckpointEntry:
        entry = self._saver.save(link, snapshot, order, self.settle_telemetry, advance)
        self.acknowledge(entry)
        return CheckpointEntry._holding(entry, snapshot)

    def acknowledge(self, entry: Entry) -> None:
        """Tell the user what the service said of a save: that it is superseded, or else each warning once."""
        self._job.note_time(entry.created_at)
        if entry.superseded:
            _log.warning("milepost: %s is superseded: the run has moved on since", reference(entry))
        for notice in entry.warnings:
            if notice.code not in self._warned_of:
                self._warned_of.add(notice.code)
                _log.warning("milepost: %s", notice.detail)

    def settle_telemetry(self) -> None:
        """A resumed job should find the history up to its checkpoint; but the checkpoint matters more."""
        self._pack()
        with contextlib.suppress(RecorderError, TimeoutError):
            self._logs.drain(0, _TELEMETRY_SECS)

    def _pack(self) -> None:
        with self._packing:
            try:
                if self.journal:
                    calls = self.journal.take()
                    attempt = self._job.attempt if self._job.trains else None
                    self._logs.put(LogParcel(self._spool, (attempt, calls)))
            except Exception as error:  # such as a device's fault, on reading a logged tensor
                self._logs.failures.append(RecorderError(f"telemetry was lost: {error!r}"))

    def _tick(self) -> None:
        if self._warned and not self._parcels():
            self._warned = False
            _log.warning("milepost: all that was waiting for %s is stored", self._link.address)
        if time.monotonic() >= self._pack_at:
            self._pack_at = time.monotonic() + _PACK_SECS
            self._pack()
        self._on_tick()

    def _weather(self, trouble: RecorderError) -> None:
        if not self._warned:
            self._warned = True
            where = self._spool.root
            _log.warning("milepost: %s. Training goes on; what is not stored yet waits in %s", trouble, where)
        self._pack()
        full = _spill(self._parcels())
        if full and not self._logs.failures and not all(parcel.path for parcel in self._logs.parcels()):
            self._logs.failures.append(full)
        self._spool.sync()

    def _parcels(self) -> list[Parcel]:
        """Telemetry first: it is small, and a spooled save should not be without its history."""
        return self._logs.parcels() + self._saves.parcels()


def _spill(parcels: list[Parcel]) -> SpoolFull | None:
    try:
        for parcel in parcels:
            parcel.spill()
    except SpoolFull as full:
        return full
    return None


def _raise_first(lane: Lane) -> None:
    """Give the user the lane's failures, once."""
    failures = [lane.failures.popleft() for _ in range(len(lane.failures))]
    for later in failures[1:4]:
        failures[0].add_note(f"Also: {later}")
    if len(failures) > 4:
        failures[0].add_note(f"And {len(failures) - 4:,} more.")
    if failures:
        raise failures[0]
