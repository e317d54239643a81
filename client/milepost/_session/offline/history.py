"""An offline run's telemetry. Each process appends to a file of its own, one line for each request."""

import contextlib
import logging
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from milepost._session.offline import lines
from milepost._session.offline.ledger import Ledger, locked
from milepost.errors import IntegrityError
from milepost_core.analysis import points
from milepost_core.analysis.points import Points
from milepost_core.files.local import flush
from milepost_core.protocol.fields import MAX_INT

# In place of a metric's name, for the step records.
STEPS = ""
_log = logging.getLogger("milepost")


class Batch(NamedTuple):
    """`kind` is "steps", "metrics" or "messages", and `end` is the offset after its line."""

    attempt: int
    kind: str
    body: Any
    end: int


def files(ledger: Ledger) -> list[Path]:
    """In the order in which their writers began."""
    return sorted((ledger.folder / "logs").glob("*.lines"))


def whole_lines(path: Path, offset: int) -> Iterator[bytes]:
    """A last line without its end is being written, or its writer was killed."""
    with path.open("rb") as file:
        file.seek(offset)
        yield from (line for line in file if line.endswith(b"\n"))


def batches(path: Path, offset: int) -> Iterator[Batch]:
    for line in whole_lines(path, offset):
        offset += len(line)
        try:
            attempt, kind, body = lines.decode(line, path)
        except IntegrityError as error:
            _log.warning("milepost: %s before byte %d, so a batch of telemetry is left out", error, offset)
            attempt, kind, body = 1, "messages", []
        yield Batch(attempt, kind, body, offset)


class History:
    """It reads the files only when it is asked for a series, and each line only once."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._own: dict[int, Path] = {}
        self._offsets: dict[Path, int] = {}
        self._series: dict[str, dict[int, list[Points]]] = defaultdict(lambda: defaultdict(list))

    def __reduce__(self) -> tuple[object, ...]:
        return History, (self._ledger,)

    def append(self, attempt: int, kind: str, body: Any) -> None:
        """After a failure it begins another file, since the last line may be cut short."""
        folder = self._ledger.folder / "logs"
        with lines.writing(folder):
            if (path := self._own.pop(os.getpid(), None)) is None:
                folder.mkdir(exist_ok=True)
                (path := folder / f"{len(self._ledger.events):012d}-{secrets.token_hex(4)}.lines").touch()
                flush(folder)
                flush(folder.parent)
            lines.append(path, orjson.dumps([attempt, kind, body]))
            self._own[os.getpid()] = path

    def names(self) -> list[str]:
        with locked():
            self._catch_up()
            return sorted(name for name in self._series if name != STEPS)

    def series(self, name: str, attempt: int | None = None) -> Points:
        """What is in the run's history, or else all that one attempt logged."""
        with locked():
            self._catch_up()
            cuts = {attempt: (MAX_INT, MAX_INT)} if attempt else self._ledger.cuts()
            parts = [np.empty(0, points.STEP_ROW if name == STEPS else points.METRIC_ROW)]
            for number, own in sorted(self._series.get(name, {}).items()):
                if number in cuts:
                    own[:] = [np.concatenate(own)] if len(own) > 1 else own
                    parts.append(own[0][own[0]["step"] <= cuts[number][1]])
            return points.in_order(np.concatenate(parts))

    def last_step(self) -> int | None:
        ends = (self.series(name)["step"][-1:].tolist() for name in (STEPS, *self.names()))
        return max((step for end in ends for step in end), default=None)

    def messages(self) -> Iterator[dict[str, Any]]:
        for path in files(self._ledger):
            for batch in batches(path, 0):
                if batch.kind == "messages":
                    yield from (message | {"attempt": batch.attempt} for message in batch.body)

    def _catch_up(self) -> None:
        for path in files(self._ledger):
            with contextlib.suppress(FileNotFoundError):
                for batch in batches(path, self._offsets.get(path, 0)):
                    self._offsets[path] = batch.end
                    for name, logged in _as_points(batch):
                        self._series[name][batch.attempt].append(logged)


def _as_points(batch: Batch) -> Iterator[tuple[str, Points]]:
    if batch.kind == "steps":
        values = [
            [points.ABSENT if row[name] is None else float(row[name]) for name in points.FIELDS]
            for row in batch.body
        ]
        yield STEPS, points.build(points.STEP_ROW, [row["step"] for row in batch.body], values)
    elif batch.kind == "metrics":
        for each in batch.body:
            yield (
                each["name"],
                points.build(points.METRIC_ROW, each["steps"], list(map(float, each["values"]))),
            )
