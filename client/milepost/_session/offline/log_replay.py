"""Sends an offline run's telemetry, each line once the service has its attempt."""

import logging
from collections.abc import Callable, Mapping

from milepost._client.routes import RunClient
from milepost._session.offline import history
from milepost._session.offline.ledger import Ledger
from milepost._session.offline.receipts import Receipts
from milepost._telemetry.buffer import TelemetryBuffer
from milepost.errors import InvalidRequest
from milepost_core.analysis.points import FIELDS
from milepost_core.protocol.telemetry import NewMessage

_TELEMETRY_BYTES = 4 << 20
_log = logging.getLogger("milepost")


class LogReplay:
    """`attempts` has the service's numbers, and grows. `claim` raises if the run has moved on."""

    def __init__(
        self,
        client: RunClient,
        ledger: Ledger,
        sent: Receipts,
        attempts: Mapping[int, int],
        claim: Callable[[], None],
    ) -> None:
        self._client, self._sent, self._attempts, self._claim = client, sent, attempts, claim
        # The files of telemetry, each with the attempt that the service must have before it is read on.
        self._logs = dict.fromkeys(history.files(ledger), 1)

    def send(self) -> None:
        """All that there is of the attempts which the service has by now."""
        for path, needed in list(self._logs.items()):
            if needed not in self._attempts:
                continue
            buffer, attempt = TelemetryBuffer(), needed
            start = end = self._sent.offsets.get(path.name, 0)
            waits_for = None
            for batch in history.batches(path, start):
                if batch.attempt not in self._attempts:
                    waits_for = batch.attempt
                    break
                if batch.attempt != attempt or end - start > _TELEMETRY_BYTES:
                    self._flush(buffer, attempt, path.name, start := end)
                _add(buffer, batch)
                attempt, end = batch.attempt, batch.end
            self._flush(buffer, attempt, path.name, end)
            if waits_for:
                self._logs[path] = waits_for
            else:
                del self._logs[path]

    def _flush(self, buffer: TelemetryBuffer, attempt: int, file: str, offset: int) -> None:
        if buffer:
            self._claim()
        for _, route, body in buffer.take():
            try:
                self._client.log(route.lstrip("/"), body, self._attempts[attempt])
            except InvalidRequest as error:  # such as too many metrics; the checkpoints must still arrive
                _log.error("milepost: telemetry of %s is refused: %s", self._client.address, error)
        self._sent.offsets[file] = offset


def _add(buffer: TelemetryBuffer, batch: history.Batch) -> None:
    """The job wrote a batch every second, and these are sent as a few large requests."""
    for each in batch.body:
        if batch.kind == "steps":
            norm, clipped, loss = (each[name] for name in FIELDS)
            buffer.steps.append((each["step"], norm, clipped, loss))
        elif batch.kind == "metrics":
            pairs = zip(each["steps"], each["values"], strict=True)
            buffer.metrics.extend((step, {each["name"]: value}) for step, value in pairs)
        else:
            buffer.messages.append(NewMessage(**each))
