"""Telemetry: gathered in memory, then sent in parcels."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from milepost._client.routes import Link
from milepost._save import spool
from milepost._save.spool import Spool
from milepost._save.task import Parcel
from milepost._telemetry.steps import step_to_dict
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.telemetry import NewMessage

# These keep each request well under the service's limit on a body.
_STEPS_AT_A_TIME = 20_000
_VALUES_AT_A_TIME = 100_000
_MESSAGES_AT_A_TIME = 50

# A request: its method, its route within the run, and its body.
_Call = tuple[str, str, Any]


class Journal:
    """What has been logged and not yet packed. Any thread may append; that is all that logging costs."""

    def __init__(self) -> None:
        self.steps: collections.deque[tuple[int, Any, Any, Any]] = collections.deque()
        self.metrics: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self.messages: collections.deque[NewMessage] = collections.deque()
        self.configs: collections.deque[dict[str, Any]] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self.steps or self.metrics or self.messages or self.configs)

    def take(self) -> list[_Call]:
        """Empty the journal into requests."""
        calls: list[_Call] = [("PATCH", "", {"config": config}) for config in _drain(self.configs)]
        # Of a step logged twice, the last counts.
        steps = sorted({record[0]: record for record in _drain(self.steps)}.items())
        for batch in _batches((step_to_dict(*record) for _, record in steps), _STEPS_AT_A_TIME):
            calls.append(("POST", "/steps", batch))
        calls += [("POST", "/metrics", batch) for batch in _series(_drain(self.metrics))]
        for batch in _batches(map(vars, _drain(self.messages)), _MESSAGES_AT_A_TIME):
            calls.append(("POST", "/messages", batch))
        return calls


class LogParcel(Parcel):
    suffix = spool.LOG

    def __init__(self, folder: Spool, source: tuple[int | None, list[_Call]] | Path) -> None:
        if isinstance(source, Path):
            super().__init__(folder, f"the telemetry in {source}", source)
            self._content = None
        else:
            super().__init__(folder, "a batch of telemetry")
            self._content = {"attempt": source[0], "calls": source[1]}

    def send(self, link: Link) -> None:
        content: Any = self._content
        if content is None:
            assert self.path is not None
            file, size = spool.open_body(self.path)
            with file:
                content = orjson.loads(file.read(size))
        link, refusals = link.as_visitor() if self.inherited else link, []
        for method, route, body in content["calls"]:
            try:
                link.api.request(method, link.path + route, orjson.dumps(body), attempt=content["attempt"])
            except InvalidRequest as error:  # such as a config grown too large; the rest must still arrive
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def close(self) -> None:
        pass

    def _body(self) -> tuple[int, Iterable[bytes]]:
        data = orjson.dumps(self._content)
        return len(data), [data]

    def _leave_memory(self) -> None:
        self._content = None


def _drain(queue: collections.deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _series(logged: list[tuple[int, dict[str, Any]]]) -> Iterator[list[dict[str, Any]]]:
    batch: dict[str, dict[str, Any]] = {}
    count = 0
    for step, values in logged:
        for name, value in values.items():
            if count == _VALUES_AT_A_TIME or (len(batch) == MAX_BATCH and name not in batch):
                yield list(batch.values())
                batch, count = {}, 0
            series = batch.get(name) or batch.setdefault(name, {"name": name, "steps": [], "values": []})
            series["steps"].append(step)
            series["values"].append(wire.number(float(value)))
            count += 1
    if batch:
        yield list(batch.values())
