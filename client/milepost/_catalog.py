"""The recorder's view of a run's entries: finding, following, changing, deleting and comparing them."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from milepost._client import download
from milepost._client.following import Follower
from milepost._client.routes import RunClient
from milepost._session.connection import Connection
from milepost._state import labels
from milepost.entry import CheckpointEntry, reference
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost_core.engine import diff
from milepost_core.engine.diff import Diff
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Selector
from milepost_core.protocol.fields import MAX_METRICS, Count, Seconds, Version, brief
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.references import parse_ref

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


def _scores(values: Iterable[tuple[Any, Any]], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Metrics under the names that a save gives them. Unlike a save, it leaves no value out."""
    for key, value in values:
        is_vector = isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and len(value) != 1)
        if (is_vector or isinstance(value, Mapping)) and depth < wire.MAX_DEPTH:
            yield from _scores(enumerate(value) if is_vector else value.items(), f"{prefix}{key}/", depth + 1)
        else:
            yield f"{prefix}{key}", value


class Catalog:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._client = connection, connection.client

    def entries(
        self, name: Label = None, *, tag: str | None = None, step: int | None = None, superseded: bool = False
    ) -> list[CheckpointEntry]:
        """The entries of that name, tag and step, oldest first. `superseded` adds those left behind."""
        picked = selector(name, {"tag": tag, "step": step})
        found = self._client.entries(
            name=picked.name, tag=picked.tag, step=picked.step, superseded=bool(superseded)
        )
        return list(map(self._lazy, found))

    def entry(self, name: Label = None, **selectors: Unpack[Selectors]) -> CheckpointEntry:
        """The newest entry that matches all that is given.

        Args:
            name: The label that it was saved with.
            selectors: `version`, `tag`, `step`, `healthy=True`, and `best`. With `best=True` the run's
                retention metric ranks the entries, and `best=("acc", "max")` names another.

        Raises:
            CheckpointNotFound: No entry matches.
        """
        return self._lazy(self._client.find(selector(name, selectors)))

    def latest(self, name: Label = None) -> CheckpointEntry | None:
        """The newest entry, or the newest of that name. None only if the service says that there is none."""
        try:
            return self.entry(name)
        except CheckpointNotFound:
            return None

    def follow(
        self, name: Label = None, *, after: int = 0, hold: bool = False, timeout: float | None = None
    ) -> Generator[CheckpointEntry, None, None]:
        """Yield entries in order as they commit, until the run has ended. Superseded ones are left out.

            for entry in recorder.follow(hold=True):
                score = evaluate(recorder.load(version=entry.version))
                recorder.update(entry.version, metrics={"accuracy": score})

        A run has ended when its job has finished, has failed or is lost, and no other job has resumed it.

        Args:
            name: Only the entries of this name.
            after: Only the versions after this one.
            hold: Have retention spare the entry in hand and all later ones, from this call until the
                generator is closed or dropped, or the process dies. It needs a token with the write role.
            timeout: The most seconds to wait for each entry.

        Raises:
            TimeoutError: No entry came in time, and the run has not ended.
            RunNotFound: The run has been deleted.
        """
        secs = wire.parse(Seconds | None, None if timeout == math.inf else timeout, "timeout")
        # With the run's id, which a reader does not send otherwise, it never goes on in a namesake.
        client = self._client.as_visitor(self._connection.opened.id)
        follower = Follower(client, selector(name, {}).name, wire.parse(Count, after, "after"))

        def entries() -> Generator[Any, None, None]:
            with follower.holding() if hold else contextlib.nullcontext():
                yield None
                yield from map(self._lazy, follower.entries(secs))

        # Its first step takes the hold, which then covers the time until the caller's loop begins.
        next(started := entries())
        return started

    def update(
        self,
        version: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> CheckpointEntry:
        """Merge metrics and metadata into an entry, key by key. `best` and retention use them at once.

            recorder.update(12, metrics={"accuracy": 0.93})

        Both take what `record` takes, but a value that cannot be stored is an error, and nothing changes.

        Raises:
            CheckpointNotFound: There is no such version.
            TooLarge: The entry would have over 1,000 metrics, or over 1 MiB of metadata.
        """
        self._connection.check_writable()
        if not isinstance(metrics, Mapping | None):
            raise InvalidRequest(f"metrics must be a dict of numbers by name, not {brief(metrics)}")
        given = {
            "metrics": dict(
                itertools.islice(_scores(() if metrics is None else metrics.items()), MAX_METRICS + 1)
            ),
            "metadata": {} if metadata is None else labels.document(metadata, "metadata"),
        }
        return self._lazy(self._client.update(version, wire.parse(EntryChange, given)))

    def tag(self, version: int, tag: str, move: bool = False) -> CheckpointEntry:
        """Tag a version, which keeps it from retention. `move` takes the tag off all others.

        Raises `CheckpointNotFound` if there is no such version, as do `untag`, `delete` and `diff`.
        """
        self._connection.check_writable()
        return self._lazy(self._client.tag(version, tag, bool(move)))

    def untag(self, version: int, tag: str) -> CheckpointEntry:
        """Take a tag off a version, if it has it."""
        self._connection.check_writable()
        return self._lazy(self._client.untag(version, tag))

    def delete(self, version: int, force: bool = False) -> None:
        """Delete a version. No other checkpoint depends on it.

        Raises:
            Conflict: It is tagged, or a fork has yet to resume from it, and `force` is False.
        """
        self._connection.check_writable()
        self._client.delete_entry(version, bool(force))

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

    def _resolve(self, ref: int | str | Entry) -> tuple[RunClient, Selector]:
        if isinstance(ref, str) and ("/" in ref or "@" in ref[1:]):
            return self._client.checkpoint(ref)
        if isinstance(ref, str):
            return self._client, parse_ref(ref.removeprefix("@"))
        if isinstance(ref, Entry):
            return self._resolve(reference(ref))
        return self._client, Selector(version=wire.parse(Version, ref, "version"))

    def _lazy(self, entry: Entry) -> CheckpointEntry:
        return CheckpointEntry._lazy(
            entry, functools.partial(self._client.find, Selector(version=entry.version), True)
        )
