"""What a change would bring about, for the dialog that asks first.

Each makes the change with the code that would really make it, looks at the result, and rolls it back.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import OFFLINE_PREFIX, VISITOR, NewAttempt, Selector
from milepost_server.db import tables
from milepost_server.db.catalog import aliases, attempts, entries, followers, health, retention, runs
from milepost_server.db.catalog.holding import Holding
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database

_entries, _aliases = tables.entries.c, tables.aliases.c


def of_delete(database: Database, run: RunKey, version: int) -> dict[str, Any]:
    """`latest` is the run's latest version before and after."""
    with _trial(database, run) as (sql, found):
        entry = entries.find(sql, run, Selector(version=version))
        former = sa.select(_aliases.name).filter_by(previous_id=entry.id).order_by(_aliases.name)
        found |= vars(entries.guards_of(sql, run, entry))
        found["former_aliases"] = sql.scalars(former).all()
        now = time.time()
        found["is_followed"] = (
            followers.held_until(sql, run, [entry], now, database.back_at, False)[entry.id] > now
        )
        latest = max(_history(sql, run), default=None)
        entries.erase(sql, [entry.id])
        found["latest"] = [latest, max(_history(sql, run), default=None)]
    return found


def of_moving_tag(database: Database, run: RunKey, version: int, tag: str) -> dict[str, Any]:
    with _trial(database, run) as (sql, found):
        entry = entries.find(sql, run, Selector(version=version))
        tagged = sa.select(tables.tags.c.entry_id).filter_by(run_id=run.id, tag=tag)
        holders = sa.select(_entries.version).where(_entries.id.in_(tagged))
        found["holders"] = sorted(set(sql.scalars(holders)) - {version})
        entries.take_tag_off(sql, run, tag)
        entries.add_tags(sql, run, entry.id, [tag])
    return found


def of_untagging(database: Database, run: RunKey, version: int, tag: str) -> dict[str, Any]:
    with _trial(database, run) as (sql, found):
        entries.take_tag_off(sql, run, tag, entry_id=entries.find(sql, run, Selector(version=version)).id)
    return found


def of_rewind(database: Database, run: RunKey, version: int, lease_secs: float) -> dict[str, Any]:
    """`with_nan` and `damaged` are versions of the step that it goes back to."""
    with _trial(database, run) as (sql, found):
        entry = entries.find(sql, run, Selector(version=version))
        before, diverged_step = _history(sql, run), health.diverged_at(sql, run)
        found |= _job(sql, run, lease_secs)
        attempts.start(sql, run, NewAttempt(version=version))
        after = _history(sql, run)
        if version not in before:
            diverged_step = health.diverged_at(sql, run)
        is_part = _entries.id == entry.id if entry.step is None else _entries.step == entry.step
        point = sa.select(tables.entries).filter_by(run_id=run.id, superseded_at=None).where(is_part)
        parts = entries.describe(sql, run, sql.execute(point.order_by(_entries.version)).all())
        named = (
            sa.select(_aliases.name, _entries.version).join(tables.entries).where(_entries.run_id == run.id)
        )
        left = before - after
        is_late = None not in (diverged_step, entry.position) and entry.position >= diverged_step
        found |= {
            "superseded": sorted(left),
            "restored": sorted(after - before),
            "latest": max(after),
            "aliases": sorted(name for name, at in sql.execute(named) if at in left),
            "with_nan": [part.version for part in parts if part.has_nan],
            "damaged": [part.version for part in parts if part.damaged],
            "diverged_step": diverged_step if is_late else None,
        }
    return found


def of_cancelling(database: Database, run: RunKey, lease_secs: float) -> dict[str, Any]:
    with database.read() as sql:
        return _job(sql, run, lease_secs)


def of_changing_alias(
    database: Database, project: ProjectKey, alias: str, to: str | None
) -> list[dict[str, Any]]:
    """Moving it to a checkpoint, or with None removing it. Each `run` that it guards has an answer."""
    owners = (
        sa.select(tables.runs.c.id, tables.runs.c.name, _aliases.number)
        .join_from(tables.runs, tables.entries)
        .join(tables.aliases, _entries.id.in_([_aliases.entry_id, _aliases.previous_id]))
        .where(_aliases.project_id == project.id, _aliases.name == alias, tables.runs.c.name.is_not(None))
    )
    with database.read() as sql:
        rows = sql.execute(owners.distinct().order_by(tables.runs.c.name)).all()
    answers = []
    for row in rows:
        with _trial(database, RunKey(row.id, row.name, project)) as (sql, found):
            entry_id = None if to is None else aliases.resolve(sql, project, to)[1].id
            aliases.point(sql, project.id, alias, entry_id, row.number, time.time())
        answers.append(found | {"run": row.name})
    return answers


@contextlib.contextmanager
def _trial(database: Database, run: RunKey) -> Iterator[tuple[sa.Connection, dict[str, Any]]]:
    """A transaction that is never committed, and the answer.

    The answer gains the versions that the change lets retention delete: at once (`deleted`), and when they
    have aged (`expiring`).
    """
    found: dict[str, Any] = {}
    with database.shared(run.project.id, run.name) as sql:
        unkept, aging = retention.outlook(sql, run, database.back_at)
        yield sql, found
        deleted, expiring = retention.outlook(sql, run, database.back_at)
        sql.rollback()
    found |= {"deleted": sorted(deleted - unkept), "expiring": sorted(expiring - deleted - aging)}


def _history(sql: sa.Connection, run: RunKey) -> set[int]:
    return set(sql.scalars(sa.select(_entries.version).filter_by(run_id=run.id, superseded_at=None)))


def _job(sql: sa.Connection, run: RunKey, lease_secs: float) -> dict[str, Any]:
    """The job that may still write. One that is `unnamed`, as over plain HTTP, may never ask for news."""
    row = runs.row(sql, run)
    holder = Holding(row, lease_secs).holder
    is_absent = holder.ended or holder.job == VISITOR or (holder.job or "").startswith(OFFLINE_PREFIX)
    return {
        "job": None if is_absent else "unnamed" if holder.job is None else "named",
        "state": runs.state_of(row, lease_secs),
    }
