"""The queue of a run's saves."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from milepost._client.routes import RunClient
from milepost._queue.sending import Outage, SendQueue, Urgency
from milepost._queue.spool import Spool
from milepost._save.saver import ClientSave, Saver
from milepost._save.staging import Staging
from milepost._save.task import SaveTask
from milepost._telemetry.queue import TelemetryQueue
from milepost.entry import CheckpointEntry
from milepost.errors import AuthError, InvalidRequest, RecorderError, ServiceUnavailable, SpoolFull
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Selector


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

    def save(
        self, snapshot: Snapshot, request: SaveRequest, advance: Callable[[int], None]
    ) -> CheckpointEntry:
        """Save on the calling thread, after the saves before it.

        If the job is stopping, the save may also be put in the spool. It then outlives a failure here.
        """
        task = SaveTask(self._spool, (request, snapshot))
        task.can_be_spooled = not snapshot.is_thread_bound
        self._blocking.add(task)
        try:
            self.drain(self._client.retry_secs)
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
        self,
        live: Snapshot,
        request: SaveRequest,
        deliver: Callable[[Snapshot], CheckpointEntry] | None = None,
    ) -> Future[CheckpointEntry]:
        """Copy the state, and queue it. A joint save gives the function that sends its copy."""
        if self.is_caller():  # it could not wait for the save whose memory it needs
            raise InvalidRequest("record_async was called from a future's callback; save from the loop")
        with self._admitting:
            if (staging := self._staging) is None:
                raise InvalidRequest(
                    "record_async was called while the run was closing, or from a signal handler during "
                    "another record_async; use StopSignal, and save from the loop"
                )
            try:
                self._staging = None
                self.raise_failures()
                self._vacate_memory()
                self.put(task := SaveTask(self._spool, (request, staging.copy(live)), deliver))
            finally:
                self._staging = None if self._closing else staging
        return task.future

    def refuse_more(self) -> None:
        with self._admitting:
            self._closing, self._staging = True, None

    def _send(self, task: SaveTask) -> CheckpointEntry:
        try:
            request, snapshot = task.contents(self.note_progress)
        except FileNotFoundError:
            # A process on another machine may have sent it, from a shared home whose locks are local.
            if not task.request or not (entry := self._background.open_upload(task.request.id).entry):
                raise
            return CheckpointEntry(**vars(self._background.find(Selector(version=entry.version), True)))
        if task.deliver:
            return task.deliver(snapshot)
        return self._save(self._background, request, snapshot, self.note_progress, resumable=True)

    def _save(
        self,
        client: RunClient,
        request: SaveRequest,
        snapshot: Snapshot,
        advance: Callable[[int], None],
        resumable: bool,
    ) -> CheckpointEntry:
        entry = ClientSave(client, self._saver, request, self._telemetry, resumable).save(snapshot, advance)
        self._saver.report(entry)
        return CheckpointEntry._holding(entry, snapshot)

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
