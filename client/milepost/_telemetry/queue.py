"""The queue of a run's telemetry. It has a thread of its own, so that a long upload holds up no chart."""

import contextlib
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
from milepost._telemetry.buffer import Call, TelemetryBuffer
from milepost.errors import InvalidRequest, RecorderError, SpoolFull

# How long a commit waits for the telemetry logged before it.
_SETTLE_SECS = 30
_PACK_SECS = 0.9


class TelemetryTask(Task):
    suffix = spool.LOG

    def __init__(self, folder: Spool, source: tuple[int | None, list[Call]] | Path) -> None:
        if isinstance(source, Path):
            super().__init__(folder, f"the telemetry in {source}", source)
            self._content = None
        else:
            super().__init__(folder, "a batch of telemetry")
            self._content = {"attempt": source[0], "calls": source[1]}

    def contents(self) -> Any:
        if content := self._content:
            return content
        assert self.path is not None
        file, size = spool.open_body(self.path)
        with file:
            return orjson.loads(file.read(size))

    def _body(self) -> tuple[int, Iterable[bytes]]:
        data = orjson.dumps(self._content)
        return len(data), [data]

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
                    calls = self.buffer.take()
                    self.put(
                        TelemetryTask(self._spool, (self._job.attempt if self._job.trains else None, calls))
                    )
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

    def _tick(self) -> None:
        if time.monotonic() >= self._pack_at:
            self._pack_at = time.monotonic() + _PACK_SECS
            self.pack()

    def _send(self, task: TelemetryTask) -> None:
        client = self._background.as_visitor() if task.inherited else self._background
        content, refusals = task.contents(), []
        for _, route, body in content["calls"]:
            try:
                client.log(route.lstrip("/"), body, content["attempt"])
            except InvalidRequest as error:  # such as a config grown too large; the rest must still arrive
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _hold_up(self, error: RecorderError) -> None:
        if (full := self.spill()) and not self.failures:
            self.failures.append(full)
        super()._hold_up(error)
