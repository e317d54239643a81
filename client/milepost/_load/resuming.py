"""Resuming a run: finding where to go on from, loading it, and starting the next attempt."""

import dataclasses
from typing import Any

from milepost._distributed.joint import ONE_SPOOL
from milepost._distributed.ranks import World
from milepost._load.driver import load
from milepost._session.connection import Connection
from milepost._state.restore.contents import world_of
from milepost.entry import CheckpointEntry, reference
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost_core.protocol.catalog import OFFLINE_PREFIX, Entry, Selector
from milepost_core.protocol.retry import repeating


def resume(connection: Connection, into: Any, selector: Selector, strict: bool) -> CheckpointEntry | None:
    """In a process group, the lowest rank that has this run decides, and the others follow."""
    if into is None:
        raise InvalidRequest("resume needs the objects to restore, such as {'model': model}")

    world = world_of(into)
    leader = catch_up_together(connection, world)
    leads = leader == world.rank
    tried: str | None = None

    def once() -> CheckpointEntry | None:
        nonlocal tried
        origin = world.together(lambda: find_origin(connection, selector) if leads else None)[leader]
        if origin is None and tried:  # the objects may hold its values, so this is no fresh start
            raise CheckpointNotFound(f"{tried} was deleted while it was being loaded")
        tried = origin
        entry = None if origin is None else _restore(connection, origin, into, strict, resuming=True)
        start_attempt(connection, world, entry, leader)
        return entry

    # While it loads, a job that is still saving may have retention delete the checkpoint.
    return repeating(once, CheckpointNotFound)


def catch_up_together(connection: Connection, world: World) -> int:
    """Every rank sends what its machine holds for the run. Returns the lowest rank that has this run."""

    def catch_up() -> tuple[str, str]:
        connection.check_may_hold("resume")
        connection.session().outbox.catch_up()
        return str(connection.client.address), connection.opened.id

    runs = world.together(catch_up)
    offline = {run for run, run_id in runs if run_id.startswith(OFFLINE_PREFIX)}
    if sum(run in offline for run, _ in set(runs)) > len(offline):  # each would resume from a step of its own
        raise InvalidRequest(ONE_SPOOL)
    return runs.index((str(connection.client.address), connection.opened.id))


def start_attempt(connection: Connection, world: World, loaded: Entry | None, leader: int) -> None:
    """Go on from what every rank has loaded."""
    leads = leader == world.rank

    def start() -> tuple[str, int]:
        own = loaded.version if loaded and loaded.run == str(connection.client.address) else None
        number = connection.start_attempt(own, resumes=True).number
        connection.join_attempt(number)
        return connection.job.id, number

    started = world.together(lambda: start() if leads else None)[leader]
    if started and not leads:
        connection.follow(*started)


def load_together(connection: Connection, into: Any, selector: Selector, strict: bool) -> CheckpointEntry:
    """Rank 0 picks the version, and every rank loads it."""
    world = world_of(into)
    if len(set(world.gather(connection.opened.id))) > 1:
        raise InvalidRequest("the ranks have opened different runs; all must load from one")
    picked = world.first(lambda: reference(connection.client.find(selector)))
    return _restore(connection, picked, into, strict, resuming=False)


def find_origin(connection: Connection, selector: Selector) -> str | None:
    """The checkpoint to go on from. Only the service's answer that there is none allows a fresh start."""
    client = connection.client
    connection.prepare_resume()
    try:
        entry = client.find(selector)
    except CheckpointNotFound as error:
        if error.code != "no_checkpoint_yet":
            raise
        if connection.opened.parent is None:
            return None
        client, parent = client.checkpoint(connection.opened.parent)
        entry = client.find(parent)
        if entry.created_at > connection.opened.created_at:
            raise CheckpointNotFound(
                f"{connection.opened.parent}, which {connection.client.address} is a fork of, has been "
                "deleted, and another run has its name now"
            ) from None
        # The name may be that of another part of the parent's save point.
        if selector.name in (None, entry.name) or entry.step is None:
            entry = client.find(dataclasses.replace(selector, version=entry.version))
        else:
            entry = client.find(dataclasses.replace(selector, step=entry.step))
    return reference(entry)


def _restore(connection: Connection, origin: str, into: Any, strict: bool, resuming: bool) -> CheckpointEntry:
    client, picked = connection.client.checkpoint(origin)
    tree, entry = load(connection, client, picked, together=True, into=into, strict=strict, resuming=resuming)
    if tree is not into:
        raise InvalidRequest(f"a {type(into).__name__} cannot be restored in place; put it in a dict")
    return entry
