"""Joint saves: the parts that have arrived under an upload's id, and giving up on those that do not."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Notice
from milepost_core.protocol.errors import Conflict, InvalidRequest
from milepost_core.protocol.uploads import GIVEN_UP, Commit, PartCommit, Progress
from milepost_server.db import paging, tables
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.db.database import Database, insert_new

_parts, _uploads, _holds = tables.parts.c, tables.uploads.c, tables.holds.c
_OF_UPLOAD = _parts.upload_id == sa.bindparam("upload_id")
_NUMBERS = sa.select(_parts.number).where(_OF_UPLOAD)
_FIRST = sa.select(_parts.total, _parts.request).where(_OF_UPLOAD).order_by(_parts.number).limit(1)
_MISSING_NAMED = 8
HAS_PARTS = sa.exists().where(_parts.upload_id == _uploads.id)


@dataclass(frozen=True)
class Arrived:
    """All the parts of a save. `commit` is that of the whole, but for its manifest."""

    upload_id: int
    job: str | None
    commit: Commit
    # Each part's digest and summary.
    parts: list[tuple[str, bytes]]
    # The chunks that a part names and another had yet to send.
    awaited: Sequence[str]


def add_part(
    database: Database,
    upload: UploadKey,
    number: int,
    wanted: PartCommit,
    digests: Sequence[str],
    summary: bytes,
) -> None:
    """A repeat changes nothing. Each of its chunks must be stored, or be another part's to send."""
    checked_id, awaited = uploads.check_complete(database, upload, digests, number)
    request = Commit(**{name: value for name, value in vars(wanted).items() if name != "count"})
    if number:
        request = dataclasses.replace(request, tags=[], metrics={}, metadata={})
    with database.shared(upload.run.project.id) as sql:
        if uploads.open_row(sql, upload).id != checked_id:
            raise uploads.incomplete(f"upload {upload.request_id} has expired")
        first = sql.execute(_FIRST, {"upload_id": checked_id}).first()
        if number >= wanted.count or (first and first.total != wanted.count):
            count = first.total if first else wanted.count
            raise InvalidRequest(f"the save has {count} parts, so none is part {number} of {wanted.count}")
        for batch in paging.batches(sorted(awaited)):
            unmarked = (_holds.upload_id == checked_id, _holds.digest.in_(batch), _holds.awaited.is_(None))
            in_order = sa.select(_holds.digest).where(*unmarked).order_by(_holds.digest)
            locked = _holds.digest.in_(in_order.with_for_update())
            sql.execute(sa.update(tables.holds).where(unmarked[0], locked).values(awaited=True))
        row = {"upload_id": checked_id, "number": number, "total": wanted.count, "job": upload.run.job}
        sql.execute(insert_new(sql, tables.parts), row | {"request": request, "summary": summary})


def progress(database: Database, upload: UploadKey) -> Progress | None:
    """None unless the upload is open, and has a part."""
    with database.read() as sql:
        found = uploads.row(sql, upload)
        return _progress(sql, found) if found and found.expires_at else None


def arrived(database: Database, upload: UploadKey) -> Arrived:
    with database.read() as sql:
        found = uploads.row(sql, upload)
        rows = (
            found
            and sql.execute(sa.select(tables.parts).filter_by(upload_id=found.id).order_by("number")).all()
        )
        if not rows or [row.total for row in rows] != [len(rows)] * len(rows):
            raise Conflict(f"upload {upload.request_id} does not have its parts", GIVEN_UP)
        awaited = sql.scalars(sa.select(_holds.digest).filter_by(upload_id=found.id, awaited=True)).all()
    each = [wire.parse(Commit, row.request) for row in rows]
    commit = dataclasses.replace(
        each[0],
        delta_from=max(part.delta_from or 0 for part in each) or None,
        inherited=any(part.inherited for part in each),
    )
    parts = [(part.manifest, row.summary) for part, row in zip(each, rows, strict=True)]
    return Arrived(found.id, rows[0].job, commit, parts, awaited)


def silent(
    database: Database, project: ProjectKey, wait_secs: float
) -> list[tuple[UploadKey, Progress, bool]]:
    """The joint saves whose lease has run out, each with whether to wait no longer.

    A missing part may lie in a spool. Once a later attempt has saved, though, nobody will resume from it.
    """
    now, runs, entries = time.time(), tables.runs.c, tables.entries.c
    query = (
        sa.select(tables.uploads, runs.name)
        .join(tables.runs, runs.id == _uploads.run_id)
        .where(
            _uploads.project_id == project.id, _uploads.expires_at < now, HAS_PARTS, runs.name.is_not(None)
        )
    )
    stalled = []
    with database.read() as sql:
        for found in sql.execute(query).all():
            request = sql.execute(_FIRST, {"upload_id": found.id}).one().request
            later = sa.select(entries.id).filter_by(run_id=found.run_id, superseded_at=None).limit(1)
            is_passed = request["attempt"] and sql.scalar(later.where(entries.attempt > request["attempt"]))
            if seen := _progress(sql, found):
                key = UploadKey(RunKey(found.run_id, found.name, project), found.request_id)
                stalled.append((key, seen, bool(is_passed) or found.expires_at + wait_secs < now))
    return stalled


def give_up(database: Database, upload: UploadKey, reason: str, grace_secs: float) -> str | None:
    """Close the upload for good, and say why in the run's messages. Returns that, unless it was committed."""
    run = upload.run
    with database.shared(run.project.id, run.name) as sql:
        found, first = uploads.row_to_close(sql, upload), None
        if found:
            first = sql.execute(_FIRST, {"upload_id": found.id}).first()
        text = f"{_named(first)} was given up: {reason}"
        owners = {"run_id": run.id, "request_id": upload.request_id}
        receipt = insert_new(sql, tables.receipts).returning(tables.receipts.c.run_id)
        if not sql.scalar(receipt, owners | {"entry": None, "failure": text}):
            return None
        if found:
            uploads.discard(sql, run.project, found.id, grace_secs)
        attempt = sql.scalar(sa.select(tables.runs.c.attempt).filter_by(id=run.id))
        message = {"attempt": attempt, "level": "error", "text": text, "timestamp_secs": time.time()}
        sql.execute(insert_new(sql, tables.messages), owners | message)
    return text


def unfinished(sql: sa.Connection, run: RunKey) -> list[Notice]:
    """For a job that resumes while later work waits in some machine's spool, or was lost with it."""
    waiting = sa.select(tables.uploads).where(_uploads.run_id == run.id, _uploads.expires_at > 0, HAS_PARTS)
    return [
        Notice(
            "save_incomplete",
            f"{_named(sql.execute(_FIRST, {'upload_id': found.id}).first())} is not a checkpoint of {run}: "
            f"it lacks {seen.describe_missing()}",
        )
        for found in sql.execute(waiting.order_by(_uploads.id.desc()).limit(1)).all()
        if (seen := _progress(sql, found))
    ]


def _progress(sql: sa.Connection, found: Any) -> Progress | None:
    if (first := sql.execute(_FIRST, {"upload_id": found.id}).first()) is None:
        return None
    there = set(sql.scalars(_NUMBERS, {"upload_id": found.id}))
    missing = itertools.islice(
        (number for number in range(first.total) if number not in there), _MISSING_NAMED
    )
    return Progress(None, list(missing), first.total - len(there), found.expires_at + found.stored_bytes)


def _named(part: Any) -> str:
    return wire.parse(Commit, part.request).describe() if part else "a joint save"
