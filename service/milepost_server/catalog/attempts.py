"""The timeline: where each attempt began, and so what is history and what is superseded."""

import time
from typing import Any

import sqlalchemy as sa

from milepost.protocol.catalog import Attempt, NewAttempt, Page, Selector
from milepost.protocol.fields import MAX_INT
from milepost_server.catalog import entries, records, runs, tables
from milepost_server.catalog.database import Database
from milepost_server.catalog.paging import page
from milepost_server.catalog.runs import RunKey
from milepost_server.catalog.tables import attempts

_NOTHING = (0, -1)  # below every version and every step
_MAX_SAVE_POINT = 100


def start(database: Database, run: RunKey, wanted: NewAttempt) -> Attempt:
    origin = Selector(version=wanted.version, healthy=wanted.healthy)
    with database.locked(run.project.id) as sql:
        number, now = runs.row(sql, run, lock=True).attempt + 1, time.time()
        mine = sa.select(attempts).filter_by(run_id=run.id)
        if wanted.id and (repeated := sql.execute(mine.filter_by(request_id=wanted.id)).first()):
            return _describe(repeated)
        values = {"run_id": run.id, "number": number, "request_id": wanted.id, "created_at": now}
        if wanted.version or wanted.healthy:
            entry = entries.find(sql, run, origin)
            sql.execute(
                sa.update(tables.entries).filter_by(id=entry.id).values(overtaken=False, superseded_at=None)
            )
            records.note_entries(sql, run.id, [entry.id] if entry.overtaken else [])
            values |= {
                "from_attempt": entry.attempt,
                "from_version": entry.version,
                "through_version": _end_of_save_point(sql, entry),
                "from_step": entry.position,
            }
        sql.execute(sa.insert(attempts).values(last_version=MAX_INT, last_step=MAX_INT, **values))
        runs.update(sql, run, attempt=number, retention_due_at=now)
        everything = {row.number: row for row in sql.execute(mine)}
        _redraw(sql, run, everything, number, now)
        records.note_run(sql, run.id)
        return _describe(everything[number])


def listing(database: Database, run: RunKey, cursor: int | None, limit: int) -> Page[Attempt]:
    with database.read() as sql:
        rows, following = page(
            sql, sa.select(attempts).filter_by(run_id=run.id), attempts.c.number, cursor, limit
        )
    return Page([_describe(row) for row in rows], following)


def _end_of_save_point(sql: sa.Connection, entry: Any) -> int:
    """Entries saved next, at the same step under other names, are parts of the same state: they stay."""
    table = tables.entries
    later = (
        sa.select(table)
        .filter_by(run_id=entry.run_id, attempt=entry.attempt)
        .where(table.c.version > entry.version)
    )
    end: int = entry.version
    names = {entry.name}
    for sibling in sql.execute(later.order_by(table.c.version).limit(_MAX_SAVE_POINT)).all():
        if entry.step is None or sibling.step != entry.step or sibling.name in names:
            break
        end = sibling.version
        names.add(sibling.name)
    return end


def _redraw(sql: sa.Connection, run: RunKey, everything: dict[int, Any], current: int, now: float) -> None:
    """The history is the current attempt and, up to where each was left, those that it descends from."""
    kept = {current: (MAX_INT, MAX_INT)}
    child, last_step = everything[current], MAX_INT
    while child.from_attempt is not None:
        last_step = min(last_step, -1 if child.from_step is None else child.from_step)
        kept[child.from_attempt] = (child.through_version, last_step)
        child = everything[child.from_attempt]

    table = tables.entries
    for number, row in everything.items():
        last_version, last_step = kept.get(number, _NOTHING)
        if (last_version, last_step) == (row.last_version, row.last_step):
            continue
        attempt = sa.update(attempts).filter_by(run_id=run.id, number=number)
        sql.execute(attempt.values(last_version=last_version, last_step=last_step))
        own, version = sa.update(table).filter_by(run_id=run.id, attempt=number), table.c.version
        left = (version > last_version, table.c.superseded_at.is_(None))
        regained = (version > row.last_version, version <= last_version, ~table.c.overtaken)
        sql.execute(own.where(*left).values(superseded_at=now))
        sql.execute(own.where(*regained).values(superseded_at=None))


def _describe(row: Any) -> Attempt:
    return Attempt(row.number, row.from_version, row.from_step, row.created_at)
