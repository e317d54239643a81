"""The timeline: where each attempt began, and so what is history and what is superseded."""

import time
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Attempt, NewAttempt, Notice, Page, Provenance, Selector
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import MAX_INT
from milepost_server.db import audit, tables
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches, page
from milepost_server.db.search import staleness
from milepost_server.db.tables import attempts
from milepost_server.db.telemetry import series

_NOTHING = (0, -1)  # below every version and every step


def start(sql: sa.Connection, run: RunKey, wanted: NewAttempt) -> Attempt:
    """Add an attempt, and redraw the history for it. The caller makes it the run's current one."""
    last = sql.execute(sa.select(sa.func.max(attempts.c.number)).filter_by(run_id=run.id)).scalar_one()
    number, now = last + 1, time.time()
    values = {
        "run_id": run.id,
        "number": number,
        "request_id": wanted.id,
        "created_at": now,
        "provenance": wanted.provenance,
    }
    if cut := wanted.cut:
        if cut.attempt > last:
            raise InvalidRequest(f"{run} has no attempt {cut.attempt}")
        values |= {
            "from_attempt": cut.attempt,
            "from_version": wanted.version,
            "through_version": cut.version,
            "from_step": cut.step,
        }
    elif wanted.version or wanted.healthy:
        entry = entries.find(sql, run, Selector(version=wanted.version, healthy=wanted.healthy))
        sql.execute(
            sa.update(tables.entries).filter_by(id=entry.id).values(overtaken=False, superseded_at=None)
        )
        notes.note_entries(sql, run.id, [entry.id] if entry.overtaken else [])
        values |= {
            "from_attempt": entry.attempt,
            "from_version": entry.version,
            "through_version": _end_of_save_point(sql, entry),
            "from_step": entry.position,
        }
    job = run.job if wanted.resumes else None
    fresh = sa.insert(attempts).values(last_version=MAX_INT, last_step=MAX_INT, job=job, **values)
    attempt = _describe(sql.execute(fresh.returning(attempts)).one())
    if (count := _redraw(sql, run, number)) or not wanted.resumes:
        audit.record(
            sql, run.project, "run.rewound", str(run), version=attempt.from_version, superseded=count
        )
    if count and wanted.resumes:
        origin = f"version {attempt.from_version}" if attempt.from_version else "the start"
        detail = f"resuming {run} from {origin} supersedes {count:,} later checkpoint(s); none is deleted"
        attempt.warnings.append(Notice("checkpoints_superseded", detail))
    return attempt


def started_by(sql: sa.Connection, run: RunKey, request_id: str | None) -> Attempt | None:
    """The answer to a request that has been sent again."""
    mine = sa.select(attempts).filter_by(run_id=run.id, request_id=request_id)
    return _describe(row) if request_id and (row := sql.execute(mine).first()) else None


def has_logged(sql: sa.Connection, run: RunKey) -> bool:
    return bool(sql.scalar(sa.select(tables.blocks.c.attempt).filter_by(run_id=run.id).limit(1)))


def first_if_blank(sql: sa.Connection, run: RunKey, wanted: NewAttempt) -> Attempt | None:
    """A first start has nothing to supersede, and needs no attempt of its own."""
    if has_logged(sql, run) or wanted.version or wanted.healthy or runs.row(sql, run).last_version:
        return None
    return _describe(sql.execute(sa.select(attempts).filter_by(run_id=run.id, number=1)).one())


def give_back(sql: sa.Connection, run: RunKey, number: int) -> None:
    """Make an earlier attempt whole again. What visitors added to the history since then moves into it."""
    table = tables.entries
    added = sa.update(table).filter_by(run_id=run.id, superseded_at=None).where(table.c.attempt > number)
    for ids in batches(sql.scalars(added.values(attempt=number).returning(table.c.id)).all()):
        notes.note_entries(sql, run.id, ids)
    series.move_later_attempts(sql, run, number)
    later = sa.update(attempts).filter_by(run_id=run.id, returned_to=None).where(attempts.c.number > number)
    sql.execute(later.values(returned_to=number))
    _redraw(sql, run, number)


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
        sa.select(table.c.version, table.c.step, table.c.name)
        .filter_by(run_id=entry.run_id, attempt=entry.attempt)
        .where(table.c.version > entry.version)
    )
    end: int = entry.version
    names = {entry.name}
    for sibling in sql.execute(later.order_by(table.c.version)).all():
        if entry.step is None or sibling.step != entry.step or sibling.name in names:
            break
        end = sibling.version
        names.add(sibling.name)
    return end


def _redraw(sql: sa.Connection, run: RunKey, current: int) -> int:
    """The history is the current attempt and, up to where each was left, those that it descends from.

    Returns how many entries have left it.
    """
    everything = {row.number: row for row in sql.execute(sa.select(attempts).filter_by(run_id=run.id))}
    kept = {current: (MAX_INT, MAX_INT)}
    child, last_step = everything[current], MAX_INT
    while child.from_attempt is not None:
        last_step = min(last_step, -1 if child.from_step is None else child.from_step)
        kept[child.from_attempt] = (child.through_version, last_step)
        child = everything[child.from_attempt]

    table, now, count = tables.entries, time.time(), 0
    for number, row in everything.items():
        last_version, last_step = kept.get(number, _NOTHING)
        if (last_version, last_step) == (row.last_version, row.last_step):
            continue
        attempt = sa.update(attempts).filter_by(run_id=run.id, number=number)
        sql.execute(attempt.values(last_version=last_version, last_step=last_step))
        own, version = sa.update(table).filter_by(run_id=run.id, attempt=number), table.c.version
        left = (version > last_version, table.c.superseded_at.is_(None))
        regained = (version > row.last_version, version <= last_version, ~table.c.overtaken)
        count += sql.execute(own.where(*left).values(superseded_at=now)).rowcount
        sql.execute(own.where(*regained).values(superseded_at=None))
    runs.update(sql, run, retention_due_at=now)
    staleness.touch_verdict(sql, run.id)
    staleness.touch_all(sql, run.id)
    return count


def _describe(row: Any) -> Attempt:
    provenance = row.provenance and Provenance(**row.provenance)
    return Attempt(
        row.number, row.from_version, row.from_step, row.created_at, [], row.request_id, provenance
    )
