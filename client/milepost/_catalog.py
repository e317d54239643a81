"""The recorder's view of a run's entries: finding, tagging, deleting and comparing them."""

import contextlib
import functools
import os
from typing import Any, Literal, TypeAlias, TypedDict, Unpack
from urllib.parse import quote

from milepost._client import download
from milepost._client.routes import Link
from milepost._session.connection import Connection
from milepost.entry import CheckpointEntry, reference
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost_core.engine import diff
from milepost_core.engine.diff import Diff
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Selector
from milepost_core.protocol.fields import Name, Version
from milepost_core.protocol.references import parse_checkpoint, parse_ref

Label: TypeAlias = str | os.PathLike[str] | None


class Selectors(TypedDict, total=False):
    """`best=True` goes by the run's retention metric; `best=("acc", "max")` names one."""

    version: int | None
    tag: str | None
    step: int | None
    best: bool | tuple[str, Literal["min", "max"]] | None
    healthy: bool


def label(name: Label) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def selector(name: Label, given: Selectors) -> Selector:
    if unknown := given.keys() - Selectors.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if isinstance(name, int):
        raise InvalidRequest(f"the first argument is a name; for a version, pass version={name}")
    fields: dict[str, Any] = {**given, "name": label(name)}
    match given.get("best"):
        case bool() | None as best:
            fields["best"] = bool(best)
        case (metric, mode):
            fields |= {"best": True, "metric": metric, "mode": mode}
        case other:
            raise InvalidRequest(
                f"best must be True, or a metric and a mode such as ('acc', 'max'), not {other!r}"
            )
    return wire.parse(Selector, fields)


def locate(link: Link, checkpoint: str) -> tuple[Link, Selector]:
    """Where a name such as `project/run@12` leads, on the service of `link`."""
    address, picked = parse_checkpoint(checkpoint)
    return Link(link.api, address), picked


class Catalogue:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._link = connection, connection.link

    def entries(
        self, name: Label = None, *, tag: str | None = None, step: int | None = None, superseded: bool = False
    ) -> list[CheckpointEntry]:
        """The entries that match, oldest first. `superseded` adds those that a resume left behind."""
        picked = selector(name, {"tag": tag, "step": step})
        filters: dict[str, Any] = {
            "name": picked.name,
            "tag": picked.tag,
            "step": picked.step,
            "superseded": bool(superseded),
        }
        return [
            self._lazy(entry)
            for entry in self._link.api.pages(Entry, f"{self._link.path}/checkpoints", **filters)
        ]

    def entry(self, name: Label = None, **selectors: Unpack[Selectors]) -> CheckpointEntry:
        """The newest entry that matches, or `CheckpointNotFound`."""
        return self._lazy(self._link.find(selector(name, selectors)))

    def latest(self, name: Label = None) -> CheckpointEntry | None:
        """None only if the service itself says that there is none."""
        try:
            return self.entry(name)
        except CheckpointNotFound:
            return None

    def tag(self, version: int, tag: str, move: bool = False) -> CheckpointEntry:
        """Tag an entry, which keeps it from retention. `move` takes the tag off all others."""
        return self._lazy(self._link.call(Entry, "PUT", self._tag_route(version, tag), move=bool(move)))

    def untag(self, version: int, tag: str) -> CheckpointEntry:
        return self._lazy(self._link.call(Entry, "DELETE", self._tag_route(version, tag)))

    def delete(self, version: int, force: bool = False) -> None:
        """Delete an entry; no other depends on it. A tagged one needs `force`."""
        self._link.api.delete(self._link.path + self._route_to_change(version), force=bool(force))

    def diff(self, a: int | str | Entry, b: int | str | Entry, *, distances: bool = False) -> Diff:
        """What became of each tensor from `a` to `b`: versions, entries, or names such as `project/run@best`.

        `distances` reads the changed tensors, to measure how far each moved.
        """
        cache = self._connection.saver.cache.read_only()
        with contextlib.ExitStack() as leases:
            before, after = (
                (checkpoint.manifest, functools.partial(checkpoint.read, cache=cache))
                for checkpoint in [
                    leases.enter_context(download.opened(*self._resolve(ref))) for ref in (a, b)
                ]
            )
            return diff.compare(before, after, distances)

    def _resolve(self, ref: int | str | Entry) -> tuple[Link, Selector]:
        if isinstance(ref, str) and "/" in ref:
            return locate(self._link, ref)
        if isinstance(ref, str):
            return self._link, parse_ref(ref.removeprefix("@"))
        if isinstance(ref, Entry):
            return self._resolve(reference(ref))
        return self._link, Selector(version=wire.parse(Version, ref, "version"))

    def _route_to_change(self, version: int) -> str:
        self._connection.check_writable()
        return f"/checkpoints/{wire.parse(Version, version, 'version')}"

    def _tag_route(self, version: int, tag: str) -> str:
        return f"{self._route_to_change(version)}/tags/{quote(wire.parse(Name, tag, 'tag'), safe='')}"

    def _lazy(self, entry: Entry) -> CheckpointEntry:
        return CheckpointEntry._lazy(
            entry, functools.partial(self._link.find, Selector(version=entry.version), True)
        )
