"""The queue of a run's saves."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from milepost._client.routes import RunClient
from milepost._distributed.ranks import World
from milepost._queue import sightings
from milepost._queue.sending import Outage, SendQueue, Urgency
from milepost._queue.sightings import Sighting
from milepost._queue.spool import Spool
from milepost._save.saver import ClientSave, Saver
from milepost._save.staging import Staging
from milepost._save.task import SaveTask
from milepost._save.waiting import Waiting
from milepost._telemetry.queue import TelemetryQueue
from milepost.entry import CheckpointEntry
from milepost.errors import AuthError, InvalidRequest, RecorderError, ServiceUnavailable, SpoolFull
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Entry, Selector

_ALONE = World()
_PAUSE_SECS = 0.05
_log = logging.getLogger("milepost")


class SaveQueue(SendQueue[SaveTask]):
    """At most one save is in memory, in the staging area. Those before it have gone to the spool."""

    def __init__(
        self, client: RunClient, spool: Spool, outage: Outage, saver: Saver, telemetry: TelemetryQueue
    ) -> None:
        super().__init__(client, spool, outage)
        self._saver, self._telemetry = saver, telemetry
        self._admitting = threading.RLock()
        # None while a copy is being made, and once closing has begun.
        self._staging: Staging | None = Staging()
        self._closing = False
        self._blocking: set[SaveTask] = set()
        self.waiting = Waiting(client, self._joined, self._wake.set)

    def save(
        self, snapshot: Snapshot, request: SaveRequest, advance: Callable[[int], None]
    ) -> CheckpointEntry:
        """Save on the calling thread, after the saves before it. A part waits for the others.

        If the job is stopping, the save may also be put in the spool. It then outlives a failure here.
        """
        task = SaveTask(self._spool, (request, snapshot))
        if (entry := self._save_now(task, request, snapshot, advance)) is None:
            self.waiting.add(task, request, lambda _: None)
            self.waiting.wait()
        return entry or task.future.result()

    def send_part(self, snapshot: Snapshot, request: SaveRequest) -> CheckpointEntry | None:
        """As `save`, for a caller that knows by itself when all parts have been sent."""
        return self._save_now(SaveTask(self._spool, (request, snapshot)), request, snapshot, lambda _: None)

    def wait(self, timeout: float | None = None) -> None:
        started = time.monotonic()
        super().wait(timeout)
        if not self.is_caller():
            self.waiting.wait(timeout and max(started + timeout - time.monotonic(), 0))
            self.raise_failures()

    def _save_now(
        self, task: SaveTask, request: SaveRequest, snapshot: Snapshot, advance: Callable[[int], None]
    ) -> CheckpointEntry | None:
        task.can_be_spooled &= not snapshot.is_thread_bound
        self._blocking.add(task)
        try:
            self.drain(self._client.retry_secs)
            while request.part is None and self.waiting.is_moving() and not self.is_caller():
                time.sleep(_PAUSE_SECS)
            entry = self._save(self._client, request, snapshot, advance, resumable=False)
        except BaseException as error:
            self._blocking.discard(task)
            if isinstance(error, Exception) and not isinstance(error, ServiceUnavailable | AuthError):
                task.dispose(delivered=False)
            elif task.withdraw():
                self.put(task)
            raise
        self._blocking.discard(task)
        task.dispose(delivered=True)
        return entry

    def spool_overdue(self, urgency: Urgency) -> None:
        """Write late saves to the spool. They are still sent from memory, for as long as that is theirs."""
        # The caller of a blocking save is waiting, so its live tensors can be read.
        for task in self.tasks() + list(self._blocking if urgency == "stopping" else ()):
            if self.is_overdue(task, urgency):
                task.write_to_spool()

    def save_later(
        self, live: Snapshot, request: SaveRequest, world: World = _ALONE
    ) -> Future[CheckpointEntry]:
        """Copy the state, and queue it. No rank queues its part unless all have made their copies."""
        if self.is_caller():  # it could not wait for the save whose memory it needs
            raise InvalidRequest("record_async was called from a future's callback; save from the loop")
        with self._admitting:
            staging, self._staging = self._staging, None
            try:
                copy = world.in_step(lambda: self._copy(live, staging))
                self.put(task := SaveTask(self._spool, (request, copy)))
            finally:
                self._staging = None if self._closing else staging
        return task.future

    def _copy(self, live: Snapshot, staging: Staging | None) -> Snapshot:
        if staging is None:
            raise InvalidRequest(
                "record_async was called while the run was closing, or from a signal handler during "
                "another record_async; use StopSignal, and save from the loop"
            )
        self.raise_failures()
        self._vacate_memory()
        return staging.copy(live)

    def refuse_more(self) -> None:
        with self._admitting:
            self._closing, self._staging = True, None

    def _tick(self) -> float | None:
        return self.waiting.poll()

    def _delivered(self, task: SaveTask, result: CheckpointEntry | None) -> None:
        """Nobody waits for an inherited part. Its save is committed once the other spools are sent too."""
        if result is None and task.request:
            self.waiting.add(task, task.request, self._note_failure)
        else:
            task.settle(result)

    def _note_failure(self, error: RecorderError) -> None:
        _log.error("milepost: %s", error)
        self.failures.append(error)

    def _send(self, task: SaveTask) -> CheckpointEntry | None:
        try:
            request, snapshot = task.contents(self.note_progress)
        except FileNotFoundError:
            # A process on another machine may have sent it, from a shared home whose locks are local.
            if task.request and task.request.part:
                return None
            if not task.request or not (entry := self._background.open_upload(task.request.id).entry):
                raise
            return CheckpointEntry(**vars(self._background.find(Selector(version=entry.version), True)))
        while request.part is None and self.waiting.is_moving():  # entries keep the order of their saves
            time.sleep(self.waiting.poll() or 0)
        return self._save(self._background, request, snapshot, self.note_progress, resumable=True)

    def _save(
        self,
        client: RunClient,
        request: SaveRequest,
        snapshot: Snapshot,
        advance: Callable[[int], None],
        resumable: bool,
    ) -> CheckpointEntry | None:
        entry = ClientSave(client, self._saver, request, self._telemetry, resumable).save(snapshot, advance)
        if entry is None or request.part:
            return self.waiting.result(entry) if entry else None
        self._saver.report(entry)
        self._note_sighting(entry)
        return CheckpointEntry._holding(entry, snapshot)

    def _joined(self, entry: Entry) -> None:
        self._saver.joined(entry)
        self._note_sighting(entry)

    def _note_sighting(self, entry: Entry) -> None:
        run = self._spool.origin
        sightings.note(
            self._saver.cache.disk, run.address, Sighting(run.run_id, entry.attempt, entry.version)
        )

    def _hold_up(self, error: RecorderError) -> None:
        self._telemetry.spill()  # first: it is small, and a spooled save should not be without its history
        super()._hold_up(error)

    def _vacate_memory(self) -> None:
        """The save in memory moves to the spool. If it cannot, wait until it can, or has been sent."""
        while (full := self.spill()) or any(task.in_memory for task in self.tasks()):
            try:
                self.drain(0, until=0)
            except RecorderError as error:
                raise (SpoolFull(f"{error}; and {full}") if full else error) from None
