"""Lightning's file paths, laid over a run's entries: which entry a path means, and deleting by path."""

import collections
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from milepost._integration import RunHandle
from milepost.errors import Conflict, NotFound, RecorderError, ServiceUnavailable
from milepost.integrations.lightning import claims
from milepost.integrations.lightning.urls import absolute, name_of
from milepost_core.protocol.catalog import Entry

_log = logging.getLogger("milepost")


def moved(path: str, old: str, new: str) -> str:
    old, new = old.rstrip("/") + "/", new.rstrip("/") + "/"
    return new + path.removeprefix(old) if path.startswith(old) else path


def _names(path: str, moves: list[list[str]]) -> list[str]:
    """What its entry may be called, since a URL's folders are part of the name, and may have moved."""
    paths = itertools.accumulate(reversed(moves), lambda at, move: moved(at, *reversed(move)), initial=path)
    return list(dict.fromkeys(map(name_of, paths)))


def details(entry: Entry) -> dict[str, Any]:
    """What `Paths.describe` said of the entry; nothing, if it was not saved from Lightning."""
    found = entry.metadata.get("lightning")
    return found if isinstance(found, dict) else {}


def is_resumable(entry: Entry) -> bool:
    return bool(details(entry).get("resumable"))


def _in_history(save: Future[Any]) -> bool:
    return save.exception() is None and not save.result().superseded


class Paths:
    """An entry is named after its file, and its metadata has the whole path, since two folders may clash."""

    def __init__(self, handle: RunHandle) -> None:
        self.handle = handle
        # Each old and new checkpoint folder, in order, for a job that has resumed in other folders.
        self.moves: list[list[str]] = []
        # The paths that would be files by now.
        self.taken: set[str] = set()
        self._last_save: Future[Any] | None = None
        # The version that a restarted job would resume from. It needs the top k of its own time.
        self._resume_point: int | None = None
        # A path to delete once a save is stored, and whether that save is itself to be spared.
        self._doomed: collections.deque[tuple[str, Future[Any] | None, bool]] = collections.deque()
        self._deleting = threading.Lock()
        claims.everyone.append(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Paths, (self.handle,), {"moves": self.moves, "taken": self.taken}

    def describe(self, path: str, resumable: bool) -> dict[str, Any]:
        """Format 2 marks each hyperparameter that it could not store. Release 0.1.0 names no format."""
        return {"lightning": {"path": path, "resumable": resumable, "moves": self.moves, "format": 2}}

    def find(self, path: str) -> Entry | None:
        """A bare file name means the newest of that name, in any folder."""
        if not os.path.basename(path):
            return None
        if not os.path.dirname(path):
            return next(self.handle.history(path), None)
        if entry := self._saved_at(absolute(path), self.moves):
            return entry
        # A process that has not resumed learns of the moves from the newest entry.
        newest = next(self.handle.history(None), None)
        moves = details(newest).get("moves") if newest else None
        return self._saved_at(absolute(path), moves) if moves else None

    def _saved_at(self, path: str, moves: list[list[str]]) -> Entry | None:
        named = (entry for name in _names(path, moves) for entry in self.handle.history(name))
        return next((entry for entry in named if self._place(entry, moves) == path), None)

    def adopt(self, moves: list[list[str]], taken: Iterable[str]) -> None:
        """Take over what other processes have saved."""
        self.moves = moves
        for path in taken:
            self.taken.add(path)
            claims.claim(self, path)

    def survey(self) -> None:
        entries = self.handle.entries()
        self.adopt(self.moves, {self._place(entry) for entry in entries if details(entry)} - self.taken)
        self._resume_point = max((each.version for each in entries if is_resumable(each)), default=None)

    def write(self, path: str, save: Future[Any]) -> None:
        """A save replaces what its path held."""
        self.taken.add(path)
        claims.claim(self, path)
        self._last_save = save
        save.add_done_callback(self._note_resume_point)
        self._doom(path, spare_save=True)

    def remove(self, path: str) -> None:
        self.taken.discard(path)
        self._doom(path, spare_save=False)

    def _note_resume_point(self, save: Future[Any]) -> None:
        if _in_history(save) and is_resumable(save.result()):
            self._resume_point = save.result().version

    def _doom(self, path: str, spare_save: bool) -> None:
        self._doomed.append((path, self._last_save, spare_save))
        if self._last_save is None:
            self.sweep()
        else:
            self._last_save.add_done_callback(lambda _: self._sweep_quickly())

    def _sweep_quickly(self) -> None:
        with contextlib.suppress(ServiceUnavailable):  # the next sweep tries again
            self.sweep(training=True)

    def sweep(self, training: bool = False) -> None:
        """Delete a path once the save that replaced it is in the history, and would survive a restart."""
        with self._deleting:
            while self._doomed:
                path, save, spare_save = self._doomed[0]
                if save is None:
                    self._delete(path, None, briefly=training)
                elif not save.done():
                    return
                elif _in_history(save):
                    version = save.result().version
                    if training and (self._resume_point or version) < version:
                        return
                    self._delete(path, version - spare_save, briefly=training)
                self._doomed.popleft()

    def _delete(self, path: str, last_version: int | None, briefly: bool) -> None:
        try:
            named = (each for name in _names(path, self.moves) for each in self.handle.entries(name, briefly))
            for entry in named:
                if self._place(entry) == path and (last_version is None or entry.version <= last_version):
                    # A tag or a fork keeps it, or retention came first.
                    with contextlib.suppress(Conflict, NotFound):
                        self.handle.delete(entry, briefly)
        except ServiceUnavailable:
            raise
        except RecorderError as error:
            _log.warning("milepost: %s is not deleted: %s", path, error)

    def _place(self, entry: Entry, moves: list[list[str]] | None = None) -> str:
        path: str = details(entry).get("path", "")
        for old, new in (moves or self.moves)[len(details(entry).get("moves", [])) :]:  # those since its save
            path = moved(path, old, new)
        return path
