"""The run that an import fills. The import is a visitor, so it never holds the run or changes its state."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from milepost._client.routes import RunClient
from milepost._importing import logs
from milepost._importing.checkpoints import Checkpoint, place_of
from milepost._importing.contents import Facts
from milepost._importing.layout import Group
from milepost._importing.sources import Store
from milepost._progress import progress
from milepost._queue.disk import Disk
from milepost._save.cache import Cache
from milepost._save.saver import ClientSave, Saver
from milepost._state import labels
from milepost._telemetry.buffer import TelemetryBuffer
from milepost.errors import Conflict, InvalidRequest, NotFound
from milepost_core.analysis import points
from milepost_core.analysis.points import ABSENT, FIELDS, METRIC_ROW, STEP_ROW, Points
from milepost_core.engine.driver import SaveRequest
from milepost_core.files import local
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Labels, NewAttempt, Run, RunSettings
from milepost_core.protocol.telemetry import NewMessage

_KEY = "import"
# A time by the service's clock before any save. A save from then is superseded if the run has later state.
_LONG_AGO = 1.0
# An export goes into the second attempt of an empty run, so that the first can take what was superseded.
_SECOND_ATTEMPT = "import-of-an-export"
_POINTS_AT_A_TIME = 100_000


def origin(entry: Entry) -> dict[str, Any]:
    """What an import said of the entry; nothing, if it was saved some other way."""
    found = entry.metadata.get(_KEY)
    return found if isinstance(found, dict) and isinstance(found.get("stamp"), str) else {}


class Destination:
    def __init__(self, client: RunClient) -> None:
        self._client, self._saver = client, Saver(Cache(Disk.configured()), None)
        self.run: Run | None = None
        self._entries: list[Entry] = []
        self._has_spare_attempt = False
        with contextlib.suppress(NotFound):
            self.run = client.info()
            self._entries = list(client.entries(superseded=True))
            self._find_spare_attempt()
        self._stamps = {origin(entry).get("stamp"): entry for entry in self._entries}
        history = [entry for entry in self._entries if not entry.superseded]
        # For each exported run in the history, its last version. Any other entry counts under None.
        self._exports: dict[str | None, int] = dict(
            origin(each).get("exported", (None, 0)) for each in history
        )
        self.has_own_saves = not all(map(origin, history))
        self._furthest = max((place_of(each.step, origin(each).get("epoch")) for each in history), default=[])

    def open(self, exported: Run | None) -> None:
        """Create the run, if need be. It gets the config of the run that the source was `exported` from."""
        settings = RunSettings(exported.config if exported and self.run is None else None)
        self.run = self._client.as_visitor(self.run.id if self.run else None).open(settings)
        self._client = self._client.as_visitor(self.run.id)
        if exported:
            if self._is_unused():
                self._client.start_attempt(NewAttempt(id=_SECOND_ATTEMPT))
            self._find_spare_attempt()

    def can_supersede(self) -> bool:
        """Whether it can keep a checkpoint out of its history, whatever its step."""
        return self._has_spare_attempt or self._is_unused()

    def _find_spare_attempt(self) -> None:
        self._has_spare_attempt = any(each.id == _SECOND_ATTEMPT for each in self._client.attempts())

    def _is_unused(self) -> bool:
        if self.run is None:
            return True
        client = self._client
        contents = client.entries(superseded=True, page=1), client.metric_names(), client.steps(dict)
        return self.run.state != "running" and self.run.attempt == 1 and not any(map(any, contents))

    def versions(self) -> set[int]:
        return {entry.version for entry in self._client.entries(superseded=True)}

    # Checkpoints.

    def made_of(self, stamp: str) -> Entry | None:
        """What an earlier import made of exactly these files. Its receipt outlives a deleted entry."""
        entry = self._stamps.get(stamp)
        if entry is None and self.run:
            with contextlib.suppress(Conflict):
                entry = self._client.parts(stamp).entry
        return entry

    def recall(self, group: Group, stamp: str) -> tuple[Checkpoint, Entry] | None:
        if (entry := self.made_of(stamp)) is None:
            return None
        said = origin(entry)
        return Checkpoint(group, stamp, entry.step, said.get("step_from"), said.get("epoch"), Facts()), entry

    def copy_of(self, store: Store, checkpoint: Checkpoint) -> Entry | None:
        """An entry with the same bytes, though the files' paths or times have changed since its import."""
        members = checkpoint.group.members
        size = store.size(members.values())
        alike = [
            each for each in self._entries if (each.step, origin(each).get("size")) == (checkpoint.step, size)
        ]
        if not alike:
            return None
        with store.fetched(members) as folder:
            digest = _digest(folder, members)
        return next((each for each in reversed(alike) if origin(each).get("digest") == digest), None)

    def is_behind(self, checkpoint: Checkpoint) -> bool:
        """Whether the run has later state, or may have."""
        if saved := checkpoint.exported:
            if saved.superseded:
                return True
            # Within one run, the order of commits counts, and not the steps.
            if self._exports.keys() <= {saved.run}:
                return saved.version < self._exports.get(saved.run, 0)
        if checkpoint.step is not None:
            return [checkpoint.step] < self._furthest[:1]
        return self.has_own_saves or (not checkpoint.is_final and checkpoint.place < self._furthest)

    def save(self, store: Store, checkpoint: Checkpoint, metrics: Mapping[str, float]) -> Entry:
        group, files = checkpoint.group, [store.files[path] for path in checkpoint.group.members.values()]
        with (
            store.fetched(group.members) as folder,
            local.reading(folder if group.is_folder else folder / group.name) as snapshot,
        ):
            said = {
                "path": group.path,
                "stamp": checkpoint.stamp,
                "size": store.size(group.members.values()),
                "digest": _digest(folder, group.members),
                "step_from": checkpoint.step_from,
                "epoch": checkpoint.epoch,
            }
            if files != list(map(store.current, group.members.values())):
                raise InvalidRequest(f"{group.path} changed during the import; run the import again")
            given: dict[str, Any] = {
                "name": group.name,
                "step": checkpoint.step,
                "metrics": labels.metrics(metrics),
                "metadata": labels.metadata({_KEY: said}),
                "timestamp_secs": max(0, *(file.modified_at for file in files)),
            }
            is_behind, attempt = self.is_behind(checkpoint), None
            if saved := checkpoint.exported:
                own = {_KEY: said | {"exported": [saved.run, saved.version]}}
                given = {name: getattr(saved, name) for name in Labels.__dataclass_fields__}
                given["metadata"] = labels.metadata(own | saved.metadata | own)
                if is_behind and not self._has_spare_attempt:
                    raise Conflict(f"a job has begun to use {self._client.address}; import into a new run")
                attempt = 1 if is_behind else None
            # Under this id, two imports that run side by side make one entry.
            request = SaveRequest(
                wire.parse(Labels, given),
                attempt,
                contact_at=_LONG_AGO if is_behind else None,
                inherited=is_behind,
                id=checkpoint.stamp,
            )
            with progress(f"saving {group.name}", snapshot.nbytes) as advance:
                entry = ClientSave(self._client, self._saver, request).save(snapshot, advance)
        assert entry is not None
        return entry

    # History. The series without a name is that of the step records.

    def news(self, series: Mapping[str, Points]) -> tuple[dict[str, Points], list[str]]:
        """The points that the run should get, and the series in which it keeps other values of its own."""
        if self.run is None:
            return {name: each for name, each in series.items() if len(each)}, []
        # A resume or a rewind takes imported points out of the history, and they must not come back.
        first = 1 + self._has_spare_attempt
        attempts = {first, *(max(first, each.attempt) for each in self._entries if origin(each))}
        attempts.discard(self.run.attempt)
        is_ours = self._entries and not (attempts or self.has_own_saves or self.run.state == "running")
        logged = {"", *self._client.metric_names()}
        new, disputed = {}, []
        for name, ours in series.items():
            if name in logged and len(ours):
                stored = points.in_order(np.concatenate([self._stored(name, n) for n in (*attempts, None)]))
                _, shared, theirs = np.intersect1d(ours["step"], stored["step"], return_indices=True)
                same = logs.agree(ours[shared], stored[theirs])
                disputed += [name or "the step records"] * (not is_ours and not attempts and not same.all())
                ours = np.delete(ours, shared[same] if is_ours else shared)
            if len(ours):
                new[name] = ours
        return new, disputed

    def log(self, series: Mapping[str, Points], messages: Sequence[NewMessage]) -> None:
        buffer = TelemetryBuffer()
        buffer.messages.extend(messages)
        for name, whole in series.items():
            for part in _parts(whole):
                for row in points.to_dicts(part, ("value",) if name else FIELDS):
                    step, *values = row.values()
                    if name:
                        buffer.metrics.append((step, {name: values[0]}))
                    else:
                        norm, clipped, loss = (each if each is None else float(each) for each in values)
                        buffer.steps.append((step, norm, clipped, loss))
                if len(buffer.metrics) + len(buffer.steps) >= _POINTS_AT_A_TIME:
                    self._send(buffer)
        self._send(buffer)

    def _send(self, buffer: TelemetryBuffer) -> None:
        for _, route, body in buffer.take():
            self._client.log(route.lstrip("/"), body, None)

    def _stored(self, name: str, attempt: int | None) -> Points:
        rows: list[Any] = list(
            self._client.metric(dict, name, attempt) if name else self._client.steps(dict, attempt)
        )
        values = [
            ABSENT if row[key] is None else float(row[key])
            for row in rows
            for key in (("value",) if name else FIELDS)
        ]
        return points.build(METRIC_ROW if name else STEP_ROW, [row["step"] for row in rows], values)


def _parts(whole: Points) -> Iterator[Points]:
    return (whole[at : at + _POINTS_AT_A_TIME] for at in range(0, len(whole), _POINTS_AT_A_TIME))


def _digest(folder: Path, members: Iterable[str]) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    for name in sorted(members):
        digest.update(f"{name}\0{(folder / name).stat().st_size}\0".encode())
        with (folder / name).open("rb") as file:
            while block := file.read(8 << 20):
                digest.update(block)
    return digest.hexdigest()
