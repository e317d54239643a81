"""Keeps the store's records in step with the catalogue."""

import contextlib
import time

import sqlalchemy as sa

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db import journal
from milepost_server.db.tables import records as table
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel

_AT_A_TIME = 64
# Far longer than a write can be on its way, so that none lands after its key has been forgotten.
_SETTLE_SECS = 600

_BODIES = sa.select(table.c.key, table.c.number, table.c.body).limit(_AT_A_TIME)
_ALL_WAITING = _BODIES.where(table.c.waiting_for >= 0)
_SOME_WAITING = _BODIES.where(table.c.waiting_for.in_([journal.NO_RUN, sa.bindparam("run_id")]))
# Waiting for a row that is being outdated could deadlock. It will be written again.
_FREE = sa.select(table.c.key).where(table.c.key.in_(sa.bindparam("keys", expanding=True)))
_MARK_WRITTEN = (
    sa.update(table)
    .where(table.c.key.in_(_FREE.with_for_update(skip_locked=True)))
    .values(body=None, waiting_for=None)
    .values(outdated_at=sa.case((table.c.outdated_at.is_not(None), sa.bindparam("now", type_=sa.Double))))
)


def flush(service: Service, run_id: int | None = None) -> None:
    """Write what waits: of one run and of the projects, or else everything. Call it before acknowledging."""
    while True:
        with service.database.read() as sql:
            rows = sql.execute(_ALL_WAITING if run_id is None else _SOME_WAITING, {"run_id": run_id}).all()
        if not rows:
            return
        in_parallel(lambda row: service.store.put(row.key, row.body), rows)
        service.database.watermark.raise_to(max(row.number for row in rows))
        with service.database.write() as sql:
            sql.execute(_MARK_WRITTEN, {"keys": [row.key for row in rows], "now": time.time()})
        if len(rows) < _AT_A_TIME:
            return


def try_flush(service: Service, run_id: int) -> None:
    """A job may start and end while the store is down. Its next commit, or collection, then writes this."""
    with contextlib.suppress(ServiceUnavailable):
        flush(service, run_id)


def purge(service: Service) -> bool:
    """Delete some outdated records, and say whether there may be more. Their successors must be written."""
    # The newest of all stays: it is what gives a restore away.
    newest = sa.select(table.c.number).where(table.c.body.is_(None)).order_by(table.c.number.desc()).limit(1)
    ripe = table.c.outdated_at < time.time() - _SETTLE_SECS, table.c.body.is_(None)
    with service.database.read() as sql:
        older = table.c.number < (sql.scalar(newest) or 0)
        keys = sql.scalars(sa.select(table.c.key).where(*ripe, older).limit(MAX_BATCH)).all()
    if not keys:
        return False
    gone = service.store.delete(keys)
    with service.database.write() as sql:
        sql.execute(sa.delete(table).where(table.c.key.in_(gone)))
    return bool(gone)
