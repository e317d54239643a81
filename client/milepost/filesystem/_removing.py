"""Which checkpoints go when paths are removed."""

import contextlib
import errno
import math

from milepost._client.routes import RunClient
from milepost.entry import reference
from milepost.errors import CheckpointNotFound, Conflict
from milepost.filesystem._errors import read_only, refusal, translated
from milepost.filesystem._places import Place, depth
from milepost.filesystem._tree import Tree, is_folder
from milepost_core.protocol.catalog import Entry


class Removal:
    """Every path is checked before anything is deleted, and what is written after that stays."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._doomed: dict[tuple[str, int], tuple[RunClient, str]] = {}

    def add(self, place: Place, levels: float = 0) -> None:
        """A file, or the files of a folder down to so many levels. A run itself is never removed."""
        if not place.run:
            raise refusal(errno.EACCES, place.path, "only what is in a run can be removed")
        with translated(place.path):
            client = self._tree.client(place)
            client = client.as_visitor(client.info().id)
            for at, entry in self._entries(client, place, levels):
                try:
                    client.guards(entry.version).check(reference(entry))
                except CheckpointNotFound:
                    continue
                except Conflict as error:
                    raise refusal(errno.EACCES, at.path, f"{error}, with `milepost rm`") from error
                self._doomed[entry.run, entry.version] = client, at.path

    def run(self) -> None:
        """The oldest go first, so that none is ever the newest of its name again."""
        for (_, version), (client, path) in sorted(self._doomed.items()):
            with translated(path), contextlib.suppress(CheckpointNotFound):
                try:
                    client.delete_entry(version)
                except Conflict as error:  # it has just been tagged
                    raise refusal(errno.EACCES, path, error) from error

    def _entries(self, client: RunClient, place: Place, levels: float) -> list[tuple[Place, Entry]]:
        at, entry = next(self._tree.enclosing(place), (None, None))
        if at != place or place.ref or (entry and entry.kind == "folder"):
            if is_folder(self._tree.info(place)) and not levels:
                raise refusal(errno.EISDIR, place.path)
            # With a limit on the depth, some of its files might be meant to stay.
            if at and (at != place or levels < math.inf):
                raise read_only(place.path)
        if place.ref:
            return [(place, entry)] if entry else []
        found = [(place, each) for each in client.entries(name=place.name)] if at else []
        below = self._tree.entries_below(place) if levels else []
        folders = {at for at, each in below if each.kind == "folder" and levels < math.inf}
        deepest = depth(place.path) + levels
        return found + [(at, each) for at, each in below if depth(at.path) <= deepest and at not in folders]
