"""Queues journal entries, from which the store alone can rebuild the catalog.

A change queues its entry in its own transaction, and the journal's writer then puts it in the store. An entry
is never rewritten. A later one of the same subject has a higher number, so replicas may write in any order.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from milepost_core.format.journal import Subject, new_key, pack
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db.database import watermark
from milepost_server.db.tables import (
    attempts,
    audit_events,
    entries,
    projects,
    receipts,
    records,
    runs,
    tags,
    tokens,
    uploads,
)

# What a project's journal entry waits for in place of a run.
NO_RUN = 0
IS_ALIAS_MOVE = audit_events.c.action.in_(["alias.moved", "alias.removed"])

# Every other column is a field of the stored format, and must keep its name there if it is ever renamed.
_LOCAL_COLUMNS = {
    "id",
    "project_id",
    "run_id",
    "used_bytes",
    "retention_due_at",
    "superseded_at",
    "unindexed",
    "unjudged",
}

_HIGHEST = sa.select(sa.func.max(records.c.number))
# `+ 0` keeps the planner from the index on that column, where nearly all rows are alike.
_OUTDATE = sa.update(records).where(
    records.c.subject.in_(sa.bindparam("subjects", expanding=True)), (records.c.outdated_at + 0).is_(None)
)
# Versions that follow one another are all equally far ahead of their rank.
_RANKED = (
    sa.select(entries.c.version, sa.func.row_number().over(order_by=entries.c.version).label("rank"))
    .where(entries.c.run_id == sa.bindparam("run_id"))
    .subquery()
)
_VERSION_RANGES = sa.select(sa.func.min(_RANKED.c.version), sa.func.max(_RANKED.c.version)).group_by(
    _RANKED.c.version - _RANKED.c.rank
)


def note_project(sql: sa.Connection, project_id: int) -> None:
    """With the ids of revoked tokens, which an old backup would otherwise bring back.

    It also repeats each alias's last move. Were the only copy lost, the alias would name an older checkpoint.
    """
    row = sql.execute(sa.select(projects).filter_by(id=project_id)).one()
    revoked = sa.select(tokens.c.uid).filter_by(project_id=project_id).where(tokens.c.revoked_at > 0)
    own = audit_events.c.project_id == project_id
    last = sa.select(sa.func.max(audit_events.c.number)).where(own, IS_ALIAS_MOVE)
    numbers = last.group_by(audit_events.c.subject).correlate(None)
    moves = sql.execute(sa.select(audit_events).where(own, audit_events.c.number.in_(numbers))).all()
    more = {"revoked_tokens": list(sql.scalars(revoked)), "alias_moves": list(map(_fields, moves))}
    _queue(sql, NO_RUN, {Subject(row.uid): _fields(row) | more})


def note_event(sql: sa.Connection, project_uid: str, row: Any) -> None:
    """An event of the audit log. Its number stands where an entry's version would."""
    _queue(sql, NO_RUN, {Subject(project_uid, "", row.number): _fields(row)})


def note_run(sql: sa.Connection, run_id: int) -> None:
    """With the versions that it has. Any other, up to its last, has been deleted."""
    row = sql.execute(sa.select(runs).filter_by(id=run_id)).one()
    starts = sql.execute(sa.select(attempts).filter_by(run_id=run_id).order_by(attempts.c.number))
    versions = sorted(map(tuple, sql.execute(_VERSION_RANGES, {"run_id": run_id})))
    fields = _fields(row) | {"attempts": list(map(_fields, starts)), "versions": versions}
    _queue(sql, run_id, {_subject(sql, run_id): None if row.name is None else fields})


def note_commit(
    sql: sa.Connection, subject: Subject, row: Any, names: list[str], request_id: str, fingerprint: str | None
) -> None:
    """What `note_entries` would look up, a commit has at hand."""
    more = {"request_id": request_id, "fingerprint": fingerprint, "tags": names}
    _queue(sql, row.run_id, {subject: _fields(row) | more})


def note_entries(sql: sa.Connection, run_id: int, ids: Collection[int]) -> None:
    if not ids:
        return
    tags_of = defaultdict(list)
    for entry_id, tag in sql.execute(sa.select(tags.c.entry_id, tags.c.tag).where(tags.c.entry_id.in_(ids))):
        tags_of[entry_id].append(tag)
    receipt = (receipts.c.run_id == uploads.c.run_id) & (receipts.c.request_id == uploads.c.request_id)
    rows = sql.execute(
        sa.select(entries, uploads.c.request_id, receipts.c.fingerprint)
        .select_from(
            entries.outerjoin(uploads, uploads.c.entry_id == entries.c.id).outerjoin(receipts, receipt)
        )
        .where(entries.c.id.in_(ids))
    ).all()
    run = _subject(sql, run_id)
    described = {run._replace(version=row.version): _fields(row) | {"tags": tags_of[row.id]} for row in rows}
    _queue(sql, run_id, described)


def note_removal(sql: sa.Connection, run_id: int, versions: Collection[int]) -> None:
    subject = _subject(sql, run_id)
    _outdate(sql, [subject._replace(version=version) for version in versions])
    if sql.scalar(sa.select(runs.c.name).filter_by(id=run_id)) is not None:
        note_run(sql, run_id)


def note_again(sql: sa.Connection, project_id: int, subject: Subject) -> bool:
    """For a subject whose entry the store has lost. False if the subject is gone too."""
    run_id = sql.scalar(sa.select(runs.c.id).filter_by(project_id=project_id, uid=subject.run))
    if subject.is_event:
        if not (
            event := sql.execute(
                sa.select(audit_events).filter_by(project_id=project_id, number=subject.version)
            ).first()
        ):
            return False
        note_event(sql, subject.project, event)
    elif not subject.run:
        note_project(sql, project_id)
    elif run_id is None:
        return False
    elif subject.version:
        mine = sa.select(entries.c.id).filter_by(run_id=run_id, version=subject.version)
        note_entries(sql, run_id, sql.scalars(mine).all())
    else:
        note_run(sql, run_id)
    return True


def _queue(sql: sa.Connection, run_id: int, described: Mapping[Subject, dict[str, Any] | None]) -> None:
    if not described:
        return
    mark = watermark(sql)
    written = mark.number  # read first: it may rise while the query runs
    number = sql.scalar(_HIGHEST) or 0
    if number < written or mark.in_doubt:
        mark.in_doubt = True
        raise ServiceUnavailable("the database may have lost changes, and is being checked against the store")
    _outdate(sql, described)
    shared = {"number": number + 1, "waiting_for": run_id}
    rows = [
        {"key": new_key(subject, number + 1), "subject": str(subject), "body": pack(fields), **shared}
        for subject, fields in described.items()
    ]
    sql.execute(sa.insert(records), rows)


def _outdate(sql: sa.Connection, subjects: Collection[Subject]) -> None:
    sql.execute(_OUTDATE, {"subjects": list(map(str, subjects)), "outdated_at": time.time()})


def _subject(sql: sa.Connection, run_id: int) -> Subject:
    owners = sa.select(projects.c.uid, runs.c.uid).join_from(runs, projects).where(runs.c.id == run_id)
    return Subject(*sql.execute(owners).one())


def _fields(row: Any) -> dict[str, Any]:
    return {str(name): value for name, value in row._mapping.items() if name not in _LOCAL_COLUMNS}
