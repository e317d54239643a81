"""Records: small copies of projects, runs and entries, from which the store alone can rebuild the catalogue.

A change queues its record in its own transaction, and `mirror` then writes it. A record is never rewritten.
A later one of the same subject has a higher number, so replicas may write them in any order.
"""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import blake3
import orjson
import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.errors import IntegrityError, InvalidRequest, ServiceUnavailable
from milepost_server.db.database import watermark
from milepost_server.db.tables import (
    attempts,
    entries,
    projects,
    receipts,
    records,
    runs,
    tags,
    tokens,
    uploads,
)

PREFIX = "_milepost/records/"
# What a project's record waits for in place of a run.
NO_RUN = 0

_MAGIC = b"MPRC 1 "
# Keys count down from this, so that a listing begins with the newest.
_TOP = 10**15 - 1
_KEY = re.compile(rf"{PREFIX}(\d{{15}})-([0-9a-f]+)-([0-9a-f]*)-(\d{{1,19}})-[0-9a-f]+", re.ASCII)
# Every other column is a field of the stored format, and must keep its name there if it is ever renamed.
_LOCAL_COLUMNS = {"id", "project_id", "run_id", "used_bytes", "retention_due_at", "superseded_at"}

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


class Subject(NamedTuple):
    """A project's uid; for a run also the run's; and for an entry also its version."""

    project: str
    run: str = ""
    version: int = 0

    def __str__(self) -> str:
        return f"{self.project}-{self.run}-{self.version}"


def parse_key(key: str) -> tuple[Subject, int] | None:
    match = _KEY.fullmatch(key)
    return (Subject(match[2], match[3], int(match[4])), _TOP - int(match[1])) if match else None


def unpack(data: bytes) -> dict[str, Any] | None:
    """A record's fields, or None for a run that has been deleted."""
    head, _, body = data.partition(b"\n")
    if not head.endswith(b" " + blake3.blake3(body).hexdigest().encode()):
        raise IntegrityError("the record is damaged")
    if not head.startswith(_MAGIC):
        raise InvalidRequest("the store was written by a newer Milepost")
    fields: dict[str, Any] | None = orjson.loads(body)
    return fields


def note_project(sql: sa.Connection, project_id: int) -> None:
    """With the ids of revoked tokens, which an old backup would otherwise bring back."""
    row = sql.execute(sa.select(projects).filter_by(id=project_id)).one()
    revoked = sa.select(tokens.c.uid).filter_by(project_id=project_id).where(tokens.c.revoked_at > 0)
    _queue(sql, NO_RUN, {Subject(row.uid): _fields(row) | {"revoked_tokens": list(sql.scalars(revoked))}})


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
    rows = []
    for subject, fields in described.items():
        body = wire.dumps(fields)
        rows.append(
            {
                "key": f"{PREFIX}{_TOP - number - 1:015d}-{subject}-{secrets.token_hex(4)}",
                "number": number + 1,
                "subject": str(subject),
                "body": _MAGIC + blake3.blake3(body).hexdigest().encode() + b"\n" + body,
                "waiting_for": run_id,
            }
        )
    sql.execute(sa.insert(records), rows)


def _outdate(sql: sa.Connection, subjects: Collection[Subject]) -> None:
    sql.execute(_OUTDATE, {"subjects": list(map(str, subjects)), "outdated_at": time.time()})


def _subject(sql: sa.Connection, run_id: int) -> Subject:
    owners = sa.select(projects.c.uid, runs.c.uid).join_from(runs, projects).where(runs.c.id == run_id)
    return Subject(*sql.execute(owners).one())


def _fields(row: Any) -> dict[str, Any]:
    return {str(name): value for name, value in row._mapping.items() if name not in _LOCAL_COLUMNS}
