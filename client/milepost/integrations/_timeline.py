"""Resuming in two halves, for a framework that does the loading in between: find, then go on."""

import itertools
from collections.abc import Callable, Iterator

from milepost._catalog import locate
from milepost._client.routes import Link
from milepost._distributed import ranks
from milepost._load import resuming
from milepost._session.connection import Connection
from milepost.errors import DeserializeError, RunNotFound
from milepost_core.protocol.catalog import VISITOR, Entry, Run, Selector


def origin(connection: Connection, healthy: bool, fits: Callable[[Entry], bool], needs: str) -> Entry | None:
    """The newest entry that `fits`. None only on the service's word that the run has no checkpoint."""
    connection.session().outbox.catch_up()
    if (found := resuming.find_origin(connection, Selector(healthy=healthy))) is None:
        return None
    link, selector = locate(connection.link, found)
    newest, forked = link.find(selector), link.address != connection.link.address
    for entry in itertools.chain([newest], _entries(link, None, newest.version - 1)):
        if forked and entry.step != newest.step:  # a fork starts from the state that it names, or not at all
            break
        if not (healthy and (entry.has_nan or entry.damaged)) and fits(entry):
            return entry
    raise DeserializeError(f"cannot resume from {found} or anything before it: it takes {needs}")


def history(connection: Connection, name: str) -> Iterator[Entry]:
    """The entries of that name, newest first, and then those of the runs that this one was forked from."""
    yield from _entries(connection.link, name, None)
    parent, seen = connection.opened.parent, set()
    while parent is not None and parent not in seen:  # a deleted run's name may have gone to its own fork
        seen.add(parent)
        link, selector = locate(connection.link, parent)
        try:
            parent = link.call(Run, "GET", "").parent
        except RunNotFound:
            return
        yield from _entries(link, name, selector.version)


def _entries(link: Link, name: str | None, last_version: int | None) -> Iterator[Entry]:
    for entry in link.api.pages(Entry, f"{link.path}/checkpoints", name=name, order="newest"):
        if last_version is None or entry.version <= last_version:
            yield entry


def follow(connection: Connection) -> None:
    """Leave it to rank 0 to log, and to say how the run ends."""
    if not connection.follows:
        connection.follow(VISITOR, connection.job.attempt)


def go_on_from(connection: Connection, loaded: Entry | None) -> None:
    """Start the next attempt. Every rank must call this, once it has loaded."""
    ranks.together(lambda: None)  # a rank that could not load never gets here
    resuming.start_attempt(connection, loaded, leader=0, catch_up=True)
