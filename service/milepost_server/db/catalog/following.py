"""What a follower asks of a run: its entries after a version, and whether any more can come."""

from collections.abc import Hashable, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.following import NewEntries
from milepost_server.db import tables
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.holding import Holding
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.paging import batches

_STATES = sa.select(
    *tables.runs.c["id", "last_version", "attempt", "state", "reason", "holding", "heartbeat_at"]
).where(tables.runs.c.id.in_(sa.bindparam("ids", expanding=True)), tables.runs.c.name.is_not(None))


def look(
    database: Database, run: RunKey, name: str | None, after: int, limit: int, lease_secs: float
) -> tuple[NewEntries, Hashable]:
    """The answer, and the run's mark. Entries and state come from one view, so no entry is missed."""
    with database.read() as sql:
        found = runs.row(sql, run)
        items, is_all = [], found.last_version <= after
        if limit and not is_all:
            page = entries.page_of(sql, run, Selector(name=name), after, limit)
            items, is_all = page.items, page.next is None
    *_, is_over = mark = _mark(database, found, lease_secs)
    return NewEntries(items, runs.state_of(found, lease_secs), is_over and is_all), mark


def marks(database: Database, ids: Sequence[int], lease_secs: float) -> dict[int, Hashable]:
    """For each of these runs, a value that changes whenever `look` may have more to say."""
    with database.glance() as sql:
        rows = [row for batch in batches(ids) for row in sql.execute(_STATES, {"ids": batch})]
    return {row.id: _mark(database, row, lease_secs) for row in rows}


def _mark(database: Database, run: Any, lease_secs: float) -> tuple[int, int, bool]:
    """A run is over when its jobs are, whatever its state: a cancelled job may still save."""
    holding = Holding(run, lease_secs)
    jobs = [holding.holder, *(hold for hold in holding.displaced if hold.heard)]
    has_heard_all = holding.now > database.back_at + runs.RECONNECT_SECS
    is_over = all(
        job.ended or (has_heard_all and holding.now > job.heartbeat_at + lease_secs) for job in jobs
    )
    return run.last_version, run.attempt, is_over and not holding.undecided_secs()
