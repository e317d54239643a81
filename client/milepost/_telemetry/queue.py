"""The queue of a run's telemetry. It has a thread of its own, so that a long upload holds up no chart."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from milepost._client.job import Job
from milepost._client.routes import RunClient
from milepost._queue import spool
from milepost._queue.sending import Outage, SendQueue
from milepost._queue.spool import Spool
from milepost._queue.task import Task
from milepost._telemetry.buffer import TelemetryBuffer
from milepost.errors import InvalidRequest, RecorderError, SpoolFull

# How long a commit waits for the telemetry logged before it.
_SETTLE_SECS = 30
_PACK_SECS = 0.9
# What may wait in memory while it can be neither sent nor spooled. That is some 700,000 step records.
_MEMORY_BYTES = 64 << 20
_log = logging.getLogger("milepost")


class TelemetryTask(Task):
    suffix = spool.LOG

    def __init__(self, folder: Spool, source: bytes | Path) -> None:
        if isinstance(source, Path):
            super().__init__(folder, f"the telemetry in {source}", source)
            self._content = None
        else:
            super().__init__(folder, "a batch of telemetry")
            self._content = source

    @property
    def memory_bytes(self) -> int:
        return len(self._content or b"")

    def contents(self) -> Any:
        if content := self._content:
            return orjson.loads(content)
        assert self.path is not None
        file, size = spool.open_body(self.path)
        with file:
            return orjson.loads(file.read(size))

    def _body(self) -> tuple[int, Iterable[bytes]]:
        return self.memory_bytes, [self._content or b""]

    def _leave_memory(self) -> None:
        self._content = None


class TelemetryQueue(SendQueue[TelemetryTask]):
    def __init__(self, client: RunClient, spool: Spool, outage: Outage, job: Job) -> None:
        super().__init__(client, spool, outage)
        self.buffer, self._job = TelemetryBuffer(), job
        self._packing, self._pack_at = threading.RLock(), 0.0

    def pack(self) -> None:
        """Queue what the buffer holds."""
        with self._packing:
            try:
                if self.buffer:
                    attempt = self._job.attempt if self._job.trains else None
                    self._admit(orjson.dumps({"attempt": attempt, "calls": self.buffer.take()}))
            except Exception as error:  # such as a device's fault, on reading a logged tensor
                self.failures.append(RecorderError(f"telemetry was lost: {error!r}"))

    def flush(self, timeout: float | None = None) -> None:
        self.pack()
        self.wait(timeout)

    def settle(self) -> None:
        """A resumed job should find the history up to its checkpoint, but the checkpoint matters more."""
        self.pack()
        with contextlib.suppress(RecorderError, TimeoutError):
            self.drain(0, _SETTLE_SECS)

    def spill(self) -> SpoolFull | None:
        self.pack()
        return super().spill()

    def _admit(self, batch: bytes) -> None:
        held = sum(task.memory_bytes for task in self.tasks())
        if held and held + len(batch) > _MEMORY_BYTES and (full := super().spill()):
            if not self.failures:
                self.failures.append(
                    SpoolFull(f"telemetry is being lost: {held:,} bytes wait in memory, and {full}")
                )
        else:
            self.put(TelemetryTask(self._spool, batch))

    def _tick(self) -> None:
        if time.monotonic() >= self._pack_at:
            self._pack_at = time.monotonic() + _PACK_SECS
            self.pack()

    def _send(self, task: TelemetryTask) -> None:
        client = self._background.as_visitor() if task.inherited else self._background
        try:
            content, refusals = task.contents(), []
        except FileNotFoundError:
            self._outage.note_failure()
            _log.warning(
                "milepost: %s has gone from the spool: another machine has sent it, or it is lost", task.path
            )
            return
        for _, route, body in content["calls"]:
            try:
                client.log(route.lstrip("/"), body, content["attempt"])
            except InvalidRequest as error:  # such as a config grown too large; the rest must still arrive
                refusals.append(error)
        if refusals:
            raise refusals[0]
