"""The table of the journal entries that the store has, or is about to get."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.format.journal import Subject
from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database, insert_new
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches, pages
from milepost_server.db.tables import records as table

AT_A_TIME = 64
# Far longer than a write can be on its way, so that none lands after its key has been forgotten.
_SETTLE_SECS = 600

_BODIES = sa.select(table.c.key, table.c.number, table.c.body).limit(AT_A_TIME)
_ALL_WAITING = _BODIES.where(table.c.waiting_for >= 0)
_SOME_WAITING = _BODIES.where(table.c.waiting_for.in_([notes.NO_RUN, sa.bindparam("run_id")]))
# Waiting for a row that is being outdated could deadlock. It will be written again.
_FREE = sa.select(table.c.key).where(table.c.key.in_(sa.bindparam("keys", expanding=True)))
_MARK_WRITTEN = (
    sa.update(table)
    .where(table.c.key.in_(_FREE.with_for_update(skip_locked=True)))
    .values(body=None, waiting_for=None)
    .values(outdated_at=sa.case((table.c.outdated_at.is_not(None), sa.bindparam("now", type_=sa.Double))))
)


def waiting(database: Database, run_id: int | None) -> Sequence[Any]:
    """Some unwritten entries: of one run and of the projects, or else of anything."""
    with database.glance() as sql:
        return sql.execute(_ALL_WAITING if run_id is None else _SOME_WAITING, {"run_id": run_id}).all()


def mark_written(database: Database, rows: Sequence[Any]) -> None:
    database.watermark.raise_to(max(row.number for row in rows))
    with database.write(atomic=False) as sql:
        sql.execute(_MARK_WRITTEN, {"keys": [row.key for row in rows], "now": time.time()})


def newest_written(database: Database) -> tuple[int, str | None]:
    written = sa.select(table.c.number, table.c.key).where(table.c.body.is_(None))
    with database.read() as sql:
        row = sql.execute(written.order_by(table.c.number.desc()).limit(1)).first()
    return (row.number, row.key) if row else (0, None)


def known(database: Database, keys: Sequence[str]) -> set[str]:
    with database.read() as sql:
        return set(sql.scalars(sa.select(table.c.key).where(table.c.key.in_(keys))))


def outdated(database: Database) -> Sequence[str]:
    """Some keys that may be deleted. The newest entry stays, so that a restored database can be detected."""
    older = table.c.number < newest_written(database)[0]
    ripe = table.c.outdated_at < time.time() - _SETTLE_SECS, table.c.body.is_(None)
    with database.read() as sql:
        return sql.scalars(sa.select(table.c.key).where(*ripe, older).limit(MAX_BATCH)).all()


def current(database: Database, project: ProjectKey) -> Iterator[list[str]]:
    """The keys of a project's entries that have been written and are not outdated, a page at a time."""
    mine = (
        table.c.subject.startswith(f"{project.uid}-"),
        table.c.outdated_at.is_(None),
        table.c.body.is_(None),
    )
    return (
        [row.key for row in rows]
        for rows in pages(database, sa.select(table.c.key).where(*mine), table.c.key)
    )


def learn(sql: sa.Connection, found: Sequence[tuple[str, Subject, int, bool]]) -> None:
    """Add entries that the store has: each key, subject and number, and whether it is outdated."""
    for batch in batches(found):
        rows = [
            {
                "key": key,
                "subject": str(subject),
                "number": number,
                "outdated_at": time.time() if old else None,
            }
            for key, subject, number, old in batch
        ]
        sql.execute(insert_new(sql, table), rows)


def forget(database: Database, keys: Sequence[str] | None) -> None:
    """With None, every entry."""
    with database.write() as sql:
        sql.execute(sa.delete(table) if keys is None else sa.delete(table).where(table.c.key.in_(keys)))
