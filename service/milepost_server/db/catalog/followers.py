"""The holds of followers: the entries that each has yet to finish with, which retention spares."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.following import FollowerHold
from milepost_server.db.catalog import runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database, insert_new
from milepost_server.db.tables import followers

_LONGEST_LEASE_SECS = 20


def hold(
    database: Database, run: RunKey, uid: str, name: str | None, after: int, lease_secs: float
) -> FollowerHold:
    """Take, move or renew a hold. It never moves back, since a renewal may arrive after a later request."""
    lease_secs = min(lease_secs, _LONGEST_LEASE_SECS)
    values = {"name": name, "renewed_at": time.time(), "lease_secs": lease_secs}
    done = followers.c.done_version
    mine = sa.update(followers).filter_by(run_id=run.id, uid=uid)
    with database.write() as sql:
        if sql.execute(
            mine.values(done_version=sa.case((done > after, done), else_=after), **values)
        ).rowcount:
            return FollowerHold(lease_secs, is_new=False)
    # In the run's turn, so that retention either has finished or will see the hold.
    with database.shared(run.project.id, run.name) as sql:
        runs.row(sql, run)
        sql.execute(insert_new(sql, followers).values(run_id=run.id, uid=uid, done_version=after, **values))
    return FollowerHold(lease_secs, is_new=True)


def release(database: Database, run: RunKey, uid: str) -> bool:
    """Whether retention is waiting to look at the run again, as it does when a hold has spared an entry."""
    with database.shared(run.project.id, run.name) as sql:
        sql.execute(sa.delete(followers).filter_by(run_id=run.id, uid=uid))
        return runs.row(sql, run).retention_due_at is not None


def held_until(
    sql: sa.Connection, run: RunKey, rows: Sequence[Any], now: float, back_at: float, is_locked: bool
) -> dict[int, float]:
    """When the last hold on each of these entries lapses, by entry id. The rows are in order of version.

    Nobody could renew a hold before `back_at`. With `is_locked`, the holds that have lapsed are deleted.
    """
    table = followers.c
    until = sa.case((table.renewed_at > back_at, table.renewed_at), else_=back_at) + table.lease_secs
    if is_locked:
        sql.execute(sa.delete(followers).filter_by(run_id=run.id).where(until <= now))
    living = sa.select(table.done_version, table.name, until).filter_by(run_id=run.id).where(until > now)
    holds = list(sql.execute(living.order_by(table.done_version.desc())))
    by_name: dict[str | None, float] = {}
    held = {}
    for row in rows:
        while holds and holds[-1].done_version < row.version:
            _, name, lapses_at = holds.pop()
            by_name[name] = max(lapses_at, by_name.get(name, 0))
        held[row.id] = max(by_name.get(None, 0), by_name.get(row.name, 0))
    return held
