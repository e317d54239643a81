"""What has been logged and is not yet packed into requests."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from milepost._telemetry.steps import step_to_dict
from milepost_core.protocol import wire
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.telemetry import NewMessage

# These keep each request well under the service's limit on a body.
_STEPS_AT_A_TIME = 20_000
_VALUES_AT_A_TIME = 100_000
_MESSAGES_AT_A_TIME = 50

# A request, as spools store it: its method, its route within the run, and its body.
Call = tuple[str, str, Any]


class TelemetryBuffer:
    """Any thread may append to it, and that is all that logging costs."""

    def __init__(self) -> None:
        self.steps: collections.deque[tuple[int, Any, Any, Any]] = collections.deque()
        self.metrics: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self.messages: collections.deque[NewMessage] = collections.deque()
        self.configs: collections.deque[dict[str, Any]] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self.steps or self.metrics or self.messages or self.configs)

    def take(self) -> list[Call]:
        """Empty the buffer into requests."""
        calls: list[Call] = [("PATCH", "", {"config": config}) for config in _drain(self.configs)]
        # Of a step logged twice, the last counts.
        steps = sorted({record[0]: record for record in _drain(self.steps)}.items())
        for batch in _batches((step_to_dict(*record) for _, record in steps), _STEPS_AT_A_TIME):
            calls.append(("POST", "/steps", batch))
        calls += [("POST", "/metrics", batch) for batch in _series(_drain(self.metrics))]
        for batch in _batches(map(vars, _drain(self.messages)), _MESSAGES_AT_A_TIME):
            calls.append(("POST", "/messages", batch))
        return calls


def _drain(queue: collections.deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _series(logged: list[tuple[int, dict[str, Any]]]) -> Iterator[list[dict[str, Any]]]:
    """Grouped by name first, so that the requests are as few as their limits allow."""
    columns: dict[str, tuple[list[int], list[float | str]]] = collections.defaultdict(lambda: ([], []))
    for step, values in logged:
        for name, value in values.items():
            steps, numbers = columns[name]
            steps.append(step)
            numbers.append(wire.number(float(value)))
    batch: list[dict[str, Any]] = []
    count = 0
    for name, (steps, numbers) in columns.items():
        for at in range(0, len(steps), _VALUES_AT_A_TIME):
            part = slice(at, at + _VALUES_AT_A_TIME)
            if count + len(steps[part]) > _VALUES_AT_A_TIME or len(batch) == MAX_BATCH:
                yield batch
                batch, count = [], 0
            batch.append({"name": name, "steps": steps[part], "values": numbers[part]})
            count += len(steps[part])
    if batch:
        yield batch
