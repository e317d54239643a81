"""Projects, runs and checkpoints as a tree of folders and files. Every answer is the service's, just now."""

import contextlib
import dataclasses
import errno
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from milepost._client import download
from milepost._client.projects import ProjectClient
from milepost._client.routes import RunClient, ServiceClient
from milepost.entry import reference
from milepost.errors import CheckpointNotFound, DeserializeError, IntegrityError, RunNotFound
from milepost.filesystem._errors import refusal
from milepost.filesystem._places import Place, depth, is_path, lineage
from milepost_core.engine import workers
from milepost_core.files import layout
from milepost_core.files.layout import Layout
from milepost_core.protocol.catalog import Entry, Selector
from milepost_core.protocol.references import Address

Info: TypeAlias = dict[str, Any]

# In the metadata of a written file, so that a listing need not read its manifest.
SIZE_KEY = "file_bytes"
_MANIFESTS_AT_A_TIME = 16


@dataclass
class Seen:
    """What an operation on many files has found so far, by path, and keeps to until it ends."""

    versions: dict[str, Selector] = field(default_factory=dict)
    infos: dict[str, Info] = field(default_factory=dict)
    aliases: dict[str, tuple[Address, Selector]] = field(default_factory=dict)


class Tree:
    """It serves one operation."""

    def __init__(self, service: ServiceClient, seen: Seen) -> None:
        self._service, self._pins, self._infos = service, seen.versions, seen.infos
        self._aliases = seen.aliases
        self._listed: tuple[Place, list[Entry]] | None = None

    def resolved(self, place: Place) -> Place:
        """A place under an alias, with the run and the version that the alias names."""
        if place.run or not place.ref:
            return place
        if place.top not in self._aliases:
            client, picked = self._service.checkpoint(place.top)
            self._aliases[place.top] = client.address, picked
        run, ref = self._aliases[place.top]
        return dataclasses.replace(place, run=run, ref=ref)

    def client(self, place: Place) -> RunClient:
        assert place.run
        return self._service.run(place.run)

    def enclosing(self, place: Place) -> Iterator[tuple[Place, Entry]]:
        """The checkpoints that a place is or lies in, the innermost first."""
        if place.ref:
            yield place.named(""), self.client(place).find(self._pins.get(place.top, place.ref))
        elif place.name:
            with contextlib.suppress(CheckpointNotFound):
                yield place, self.client(place).find(place.selector)
            for at in list(place.checkpoints())[1:]:
                if entry := next((each for each in self._related(place) if each.name == at.name), None):
                    yield at, entry

    def entries_below(self, place: Place) -> list[tuple[Place, Entry]]:
        """The checkpoints whose names lie in a folder of the run, the newest first."""
        prefix = place.name and f"{place.name}/"
        return [
            (place.named(entry.name), entry)
            for entry in self._related(place)
            if entry.name and entry.name.startswith(prefix) and is_path(entry.name)
        ]

    def _related(self, place: Place) -> list[Entry]:
        if self._listed is None or self._listed[0] != place:
            self._listed = place, list(self.client(place).entries(True, around=place.name or None))
        return self._listed[1]

    def info(self, place: Place) -> Info:
        if place.path in self._infos:
            return self._infos[place.path]
        if not place.run:
            if place.top:
                next(ProjectClient(self._service, place.top).runs(page=1), None)
            return _folder(place.path)
        if not place.name and not place.ref:
            self.client(place).info()
            return _folder(place.path)
        for at, entry in self.enclosing(place):
            if at == place or not _is_file(at, entry):
                infos = self._contents(at, entry, at != place)
                if found := _with_folders(infos).get(place.path):
                    return found
        if place.ref or not self.entries_below(place):
            raise refusal(errno.ENOENT, place.path)
        return _folder(place.path)

    def below(self, place: Place, levels: float = math.inf, sizes: bool = True) -> dict[str, Info]:
        """All that lies in a folder, down to so many levels."""
        deepest, prefix = depth(place.path) + levels, place.path and f"{place.path}/"
        found = _with_folders(list(self._leaves(place, deepest, sizes)))
        wanted = [path for path in sorted(found) if path.startswith(prefix) and depth(path) <= deepest]
        self._infos.update(infos := {path: found[path] for path in wanted})
        return infos

    def open(self, place: Place, lease: contextlib.ExitStack) -> tuple[download.Checkpoint, Layout, Info]:
        """A file, which can be read for as long as `lease` stays open."""
        holder = Selector(version=self._infos.get(place.path, {}).get("version"))
        for at in sorted(place.checkpoints(), key=lambda at: self._pins.get(at.path) != holder):
            member = place.path.removeprefix(at.path).removeprefix("/")
            only: Callable[[str], bool] = member.__eq__ if member else bool
            with contextlib.suppress(CheckpointNotFound), contextlib.ExitStack() as trial:
                checkpoint = trial.enter_context(self._opened(at, only))
                if _is_file(at, checkpoint.entry) == (at == place) and (files := _files(checkpoint, only)):
                    lease.push(trial.pop_all())
                    return checkpoint, files[0], _described(place.path, checkpoint.entry, files[0].size)
        # Unless it is a folder, it was missing a moment ago.
        raise refusal(errno.EISDIR if is_folder(self.info(place)) else errno.ENOENT, place.path)

    def _leaves(self, place: Place, deepest: float, sizes: bool) -> Iterator[Info]:
        if place.run:
            yield from self._of_run(place, deepest, sizes)
            return
        if place.top:
            paths = [f"{place.top}/{run.name}" for run in ProjectClient(self._service, place.top).runs()]
        else:
            paths = [project.name for project in self._service.projects()]
        for path in paths:
            with contextlib.suppress(RunNotFound):  # it has just been deleted
                yield from self._leaves(Place.parse(path), deepest, sizes) if depth(path) < deepest else ()
                yield _folder(path)

    def _of_run(self, place: Place, deepest: float, sizes: bool) -> Iterator[Info]:
        newest = {at: entry for at, entry in self.enclosing(place) if not _is_file(at, entry)}
        for at, entry in () if place.ref else self.entries_below(place):
            newest.setdefault(at, entry)
        found: dict[str, list[Info]] = {}

        def add(at: Place) -> None:
            entry, room = newest[at], deepest - depth(at.path)
            found[at.path] = [_described(at.path, entry, None) if _is_file(at, entry) else _folder(at.path)]
            if room >= 0 and (sizes or not _is_file(at, entry)):
                try:
                    found[at.path] = self._contents(at, entry, room > 0)
                except (IntegrityError, DeserializeError):  # a damaged file is listed, with no size
                    if not _is_file(at, entry):
                        raise

        workers.run(list(newest), lambda: add, _MANIFESTS_AT_A_TIME)
        for path in sorted(found):
            yield from found[path]

    def _contents(self, at: Place, entry: Entry, with_files: bool) -> list[Info]:
        """The checkpoint itself and its files. Nothing, if it has just been deleted."""
        if _is_file(at, entry):
            if entry.kind == "file" and type(size := entry.metadata.get(SIZE_KEY)) is int:
                return [_described(at.path, entry, size)]
        elif not with_files:
            return [_described(at.path, entry, 0) | _folder(at.path)]
        with contextlib.suppress(CheckpointNotFound), self._opened(at, bool) as checkpoint:
            entry, files = checkpoint.entry, _files(checkpoint, bool)
            if _is_file(at, entry):
                return [_described(at.path, entry, files[0].size)]
            return self._contents(at, entry, False) + [
                _folder(f"{at.path}/{each.name[:-1]}")
                if each.name.endswith("/")
                else _described(f"{at.path}/{each.name}", entry, each.size)
                for each in files
            ]
        return []

    @contextlib.contextmanager
    def _opened(self, at: Place, only: Callable[[str], bool]) -> Iterator[download.Checkpoint]:
        with download.opened(self.client(at), self._pins.get(at.path, at.selector), files=only) as found:
            if not _is_file(at, found.entry):
                self._pins[at.path] = Selector(version=found.entry.version)
            yield found


def is_folder(info: Info) -> bool:
    return bool(info["type"] == "directory")


def _is_file(at: Place, entry: Entry) -> bool:
    return not at.ref and entry.kind != "folder"


def _files(checkpoint: download.Checkpoint, only: Callable[[str], bool]) -> list[Layout]:
    entry = checkpoint.entry
    return layout.files_of(checkpoint.manifest, layout.stem_of(entry.run, entry.version), only=only)


def _folder(path: str) -> Info:
    return {"name": path, "type": "directory", "size": 0}


def _described(path: str, entry: Entry, size: int | None) -> Info:
    about = {"mtime": entry.created_at, "checkpoint": reference(entry), "version": entry.version}
    return {"name": path, "type": "file", "size": size, "kind": entry.kind, "step": entry.step} | about


def _with_folders(infos: list[Info]) -> dict[str, Info]:
    """By path, with the folders that lead to each."""
    parents = {info["name"].rpartition("/")[0] for info in infos}
    folders = {path: _folder(path) for parent in parents for path in lineage(parent)}
    return folders | {info["name"]: info for info in infos}
