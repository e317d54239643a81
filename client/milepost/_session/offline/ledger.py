"""An offline run's catalog: numbered events on disk, and the state that they add up to.

Events are only ever added, by any number of processes. `milepost sync` replays them, and adds none, so a
folder can be copied over an earlier copy of itself.
"""

import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from milepost._client.job import new_id
from milepost._queue.disk import Disk
from milepost._queue.sightings import Sighting
from milepost._session.offline import lines
from milepost.errors import Conflict, IntegrityError
from milepost_core.files.local import flush
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import (
    OFFLINE_PREFIX,
    VISITOR,
    Cut,
    Entry,
    Provenance,
    Retention,
    RunChange,
)
from milepost_core.protocol.fields import MAX_INT
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.references import Address

_FORMAT, _HEADER, _SUFFIX = 1, "offline.run", ".event"
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def locked() -> threading.RLock:
    """Whoever reads or changes what a ledger or a history has in memory takes this."""
    return _lock


@dataclass(frozen=True)
class Header:
    address: Address
    id: str
    parent: str | None
    creator: str
    format: int = _FORMAT


@dataclass(frozen=True)
class Opening:
    """`base` is what this machine knew of the run's earlier checkpoints."""

    base: Sighting | None
    provenance: Provenance | None = None


@dataclass(frozen=True)
class Save:
    """`id` is that of its upload, here and at the service. `position` is its place in the telemetry."""

    id: str
    entry: Entry
    manifest: str
    position: int | None


@dataclass(frozen=True)
class Start:
    """A resume or a rewind. The first resume of an empty run stays in attempt 1."""

    id: str
    number: int
    resumes: bool
    version: int | None = None
    cut: Cut | None = None


@dataclass(frozen=True)
class Edit:
    version: int
    tag: str | None = None
    untag: str | None = None
    change: EntryChange | None = None
    deletes: bool = False


@dataclass(frozen=True)
class Event:
    """The field names are stored. `pruned` is what retention has deleted here; the service decides anew."""

    job: str
    opening: Opening | None = None
    change: RunChange | None = None
    start: Start | None = None
    save: Save | None = None
    edits: list[Edit] = field(default_factory=list)
    pruned: list[int] = field(default_factory=list)


class Ledger:
    """It shows the events up to its last `refresh`."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / _HEADER
        self.header = wire.parse(Header, lines.decode(path.read_bytes(), path))
        if self.header.format != _FORMAT:
            raise IntegrityError(f"{folder} was written by a newer Milepost")
        self.events: list[Event] = []
        self.base: Sighting | None = None
        self.config: dict[str, object] = {}
        self.labels: set[str] = set()
        self.notes = ""
        self.provenance: Provenance | None = None
        self.retention, self.holder, self.attempt = Retention(), self.header.creator, 1
        self.ending: RunChange | None = None
        self.starts: dict[int, Start] = {}
        # Every save by its id, and by version those that have not been deleted, as they are now.
        self.saves: dict[str, Save] = {}
        self.kept: dict[int, Save] = {}
        self._last_version = 0
        last = max((folder / "events").glob(f"*{_SUFFIX}"), default=None)
        if self.refresh() and last and last >= self._next_path():
            raise IntegrityError(f"{self._next_path()} is missing; if the folder is a copy, copy it again")

    def __reduce__(self) -> tuple[object, ...]:
        return Ledger, (self.folder,)

    @classmethod
    def open(cls, disk: Disk, address: Address, parent: str | None, job: str) -> "Ledger":
        """Of processes that create it at the same time, one does, and the others open that one."""
        home = home_of(disk, address)
        if not any(folders_in(home)):
            header = Header(address, OFFLINE_PREFIX + new_id(), parent, job)
            folder = (draft := home.with_name(f".{header.id}")) / header.id
            disk.spools.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / "events").mkdir(parents=True)
            try:
                lines.create(folder / _HEADER, wire.dumps(header))
                _clear(home)
                draft.rename(home)
            except OSError:
                shutil.rmtree(draft)
                if not any(folders_in(home)):
                    raise
            for path in (home, *home.parents[:4]):
                flush(path)
        first, *others = folders_in(home)
        if others:
            raise Conflict(
                f"{home} has the spools of several offline runs of {address}; move all but one away"
            )
        return cls(first)

    @property
    def last_version(self) -> int:
        return self._last_version or (self.base.version if self.base else 0)

    def refresh(self) -> "Ledger":
        with _lock:
            while (path := self._next_path()).exists():
                self._apply(wire.parse(Event, lines.decode(path.read_bytes(), path)))
        return self

    def add(self, decide: Callable[[], Event | None]) -> None:
        """`decide` sees the present state, and is asked again if another process adds an event first."""
        with _lock, lines.writing(self.folder):
            while self.refresh() and (event := decide()):
                if lines.create(self._next_path(), wire.dumps(event)):
                    break
            self.refresh()

    def cuts(self) -> dict[int, tuple[int, int]]:
        """For each attempt in the history, its last version and step there."""
        found, start, step = {self.attempt: (MAX_INT, MAX_INT)}, self.starts.get(self.attempt), MAX_INT
        while start and (cut := start.cut):
            step = min(step, -1 if cut.step is None else cut.step)
            found[cut.attempt], start = (cut.version, step), self.starts.get(cut.attempt)
        return found

    def entries(self) -> list[Entry]:
        """Oldest first."""
        with _lock:
            cuts = self.cuts()
            return [
                dataclasses.replace(save.entry, superseded=version > cuts.get(save.entry.attempt, (0,))[0])
                for version, save in self.kept.items()
            ]

    def _next_path(self) -> Path:
        return self.folder / "events" / f"{len(self.events) + 1:012d}{_SUFFIX}"

    def _apply(self, event: Event) -> None:
        self.events.append(event)
        if event.opening:
            self.base, self.provenance = event.opening.base, self.provenance or event.opening.provenance
        if change := event.change:
            self.config |= change.config or {}
            self.retention = change.retention or self.retention
            self.labels = self.labels.union(change.add_labels or ()).difference(change.remove_labels or ())
            self.notes = self.notes if change.notes is None else change.notes
            self.ending = change if change.state else self.ending
        if start := event.start:
            self.starts[start.number], self.attempt, self.holder = start, start.number, event.job
            self.ending = None if start.resumes else self.ending
        if save := event.save:
            self.saves[save.id] = self.kept[save.entry.version] = save
            self._last_version = save.entry.version
            if event.job != VISITOR and save.entry.attempt == self.attempt:
                self.ending = None
        for edit in event.edits:
            save = self.kept[edit.version]
            self.kept[edit.version] = dataclasses.replace(save, entry=edited(save.entry, edit))
        for version in (*event.pruned, *(edit.version for edit in event.edits if edit.deletes)):
            del self.kept[version]


def edited(entry: Entry, edit: Edit) -> Entry:
    change = edit.change or EntryChange()
    return dataclasses.replace(
        entry,
        tags=sorted(filter(None, {*entry.tags, edit.tag} - {edit.untag})),
        metrics=entry.metrics | change.metrics,
        metadata=entry.metadata | change.metadata,
    )


def _clear(home: Path) -> None:
    """A tool that moves files away, as rsync can, leaves their folders behind."""
    for folder in home.glob("*"):
        if not (folder / _HEADER).exists():
            for path, _, files in os.walk(folder, topdown=False):
                if files:
                    raise IntegrityError(f"{folder} has lost its {_HEADER}; restore that, or move the folder")
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(path)


def home_of(disk: Disk, address: Address) -> Path:
    return disk.spools / "offline" / address.project / address.run


def folders_in(root: Path) -> Iterator[Path]:
    """Those of the offline runs at or below `root`. The name of one being made begins with a dot."""
    for parent, folders, files in os.walk(root):
        folders[:] = [] if _HEADER in files else sorted(name for name in folders if not name.startswith("."))
        if _HEADER in files:
            yield Path(parent)
