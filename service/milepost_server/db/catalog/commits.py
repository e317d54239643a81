"""The one transaction that turns an upload into an entry."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.format.journal import Subject
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import VISITOR, Entry, Kind, Notice
from milepost_core.protocol.errors import Conflict, InvalidRequest
from milepost_core.protocol.uploads import GIVEN_UP, Commit
from milepost_server.db import tables, webhooks
from milepost_server.db.catalog import entries, holders, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes
from milepost_server.db.telemetry import series

_RECEIPT = sa.select(tables.receipts).filter_by(
    run_id=sa.bindparam("run_id"), request_id=sa.bindparam("request_id")
)
_HIGHER_STEP = (
    sa.select(tables.entries.c.step)
    .filter_by(run_id=sa.bindparam("run_id"), superseded_at=None)
    .where(
        tables.entries.c.step > sa.bindparam("step"), tables.entries.c.created_at <= sa.bindparam("known_at")
    )
    .order_by(tables.entries.c.step.desc())
    .limit(1)
)
_CLOSE = sa.update(tables.uploads).where(tables.uploads.c.id == sa.bindparam("upload_id"))


@dataclass(frozen=True)
class Contents:
    """What the service has read from the manifest."""

    kind: Kind
    full_bytes: int
    num_tensors: int
    has_nan: bool
    num_parts: int = 1


def committed(database: Database, upload: UploadKey) -> Entry | None:
    with database.glance() as sql:
        return _receipt(sql, upload)


def commit(
    database: Database,
    upload: UploadKey,
    checked_id: int,
    wanted: Commit,
    contents: Contents,
    lease_secs: float,
) -> tuple[Entry, bool]:
    """The entry, and whether retention is now due.

    `checked_id` is the upload's row as `uploads.check_complete` saw it.
    """
    run, now = upload.run, time.time()
    with database.shared(run.project.id, run.name) as sql:
        if (repeated := _receipt(sql, upload)) is not None:
            return repeated, False
        found = uploads.row_to_close(sql, upload)
        if found is None or found.id != checked_id:
            raise uploads.incomplete(f"upload {upload.request_id} has expired")
        holders.require_position(sql, run, wanted.only_at, lease_secs)
        sender = dataclasses.replace(run, job=VISITOR) if wanted.inherited else run
        with holders.editing(sql, sender, wanted.attempt, lease_secs) as (holding, writer):
            holding.train(writer, saves=True)
        attempt, state = runs.note_write(sql, sender, wanted.attempt), runs.row(sql, run)
        overtaken = wanted.inherited and _is_overtaken(sql, run, wanted)
        in_history = attempt == state.attempt and not overtaken
        warnings = _step_warnings(sql, run, wanted.step, wanted.contact_at or now) if in_history else []
        position = wanted.logged_step if wanted.step is None else wanted.step
        values = {
            "version": state.last_version + 1,
            "attempt": attempt,
            "manifest": wanted.manifest,
            "name": wanted.name,
            "step": wanted.step,
            "position": series.last_step(sql, run) if position is None else position,
            "metrics": wanted.metrics,
            "metadata": wanted.metadata,
            "timestamp_secs": now if wanted.timestamp_secs is None else wanted.timestamp_secs,
            "stored_bytes": found.stored_bytes,
            "delta_from": wanted.delta_from,
            "created_at": now,
            "created_by": run.project.actor,
            "superseded_at": None if in_history else now,
            "overtaken": overtaken,
            "contact_at": wanted.contact_at or (0 if wanted.inherited else None),
        }
        row = entries.insert(sql, run, values | vars(contents))
        entry = entries.as_entry(run, row, set(wanted.tags))
        entries.add_tags(sql, run, row.id, entry.tags)
        sql.execute(_CLOSE, {"upload_id": found.id, "entry_id": row.id, "expires_at": None})
        if contents.num_parts > 1:
            sql.execute(sa.delete(tables.parts).filter_by(upload_id=found.id))
        is_due = not runs.retention_of(state).keeps_everything()
        runs.update(sql, run, last_version=row.version, retention_due_at=now if is_due else None)
        keep_receipt(sql, upload, entry)
        subject = Subject(run.project.uid, state.uid, row.version)
        notes.note_commit(sql, subject, row, entry.tags, upload.request_id, upload.fingerprint)
        webhooks.emit(sql, run.project, "checkpoint.saved", lambda: _announcement(run, entry))
        return dataclasses.replace(entry, warnings=warnings), is_due


def _announcement(run: RunKey, entry: Entry) -> webhooks.Message:
    checkpoint = f"{run}@{entry.version}"
    text = f"{checkpoint} is saved" + f", at step {entry.step}" * (entry.step is not None)
    data = {
        name: getattr(entry, name) for name in ("version", "name", "step", "tags", "metrics", "superseded")
    }
    return webhooks.Message(
        text + (", and superseded." if entry.superseded else "."),
        run.name,
        {"checkpoint": checkpoint, **data},
    )


def keep_receipt(sql: sa.Connection, upload: UploadKey, entry: Entry) -> None:
    receipt = {"fingerprint": upload.fingerprint, "entry": dataclasses.replace(entry, metadata={})}
    sql.execute(sa.insert(tables.receipts), receipt | _owners(upload))


def _owners(upload: UploadKey) -> dict[str, Any]:
    return {"run_id": upload.run.id, "request_id": upload.request_id}


def _receipt(sql: sa.Connection, upload: UploadKey) -> Entry | None:
    """The upload's entry as it is now or, if it has been deleted, as it was."""
    if (receipt := sql.execute(_RECEIPT, _owners(upload)).first()) is None:
        return None
    if receipt.failure:
        raise Conflict(receipt.failure, GIVEN_UP)
    entry = wire.parse(Entry, receipt.entry)
    if receipt.fingerprint != upload.fingerprint:
        cause = f"this Idempotency-Key has been used for other files or labels, in version {entry.version}"
        raise InvalidRequest(cause, "idempotency_key_reused")
    rows = sql.execute(sa.select(tables.entries).filter_by(run_id=upload.run.id, version=entry.version)).all()
    if upload.fingerprint and not rows:  # people choose these keys, and may use one again much later
        raise Conflict(
            f"this Idempotency-Key made version {entry.version}, since deleted", "idempotency_key_spent"
        )
    return entries.describe(sql, upload.run, rows)[0] if rows else entry


def _is_overtaken(sql: sa.Connection, run: RunKey, wanted: Commit) -> bool:
    """Whether the run has saved later state while this save lay in a spool.

    Only the service's clock counts. A spool of 0.1.0 has no reading of it, and is judged by its step alone.
    """
    table, later = tables.entries.c, []
    made_at = sa.func.coalesce(table.contact_at, table.created_at)
    if wanted.step is not None:
        later.append((table.step > wanted.step) & (made_at >= (wanted.contact_at or 0)))
    if wanted.contact_at:
        same = (table.step == wanted.step) & table.name.is_not_distinct_from(wanted.name)
        incomparable = sa.true() if wanted.step is None else table.step.is_(None)
        later.append((same | incomparable) & (made_at > wanted.contact_at))
    history = sa.select(table.id).filter_by(run_id=run.id, superseded_at=None)
    return sql.scalar(history.where(sa.or_(sa.false(), *later)).limit(1)) is not None


def _step_warnings(sql: sa.Connection, run: RunKey, step: int | None, known_at: float) -> list[Notice]:
    """Saves that were made side by side commit in any order, so only entries from before this one count."""
    given = {"run_id": run.id, "step": step, "known_at": known_at}
    if step is None or (highest := sql.scalar(_HIGHER_STEP, given)) is None:
        return []
    detail = (
        f"the step goes backward, to {step}, and {run} has a checkpoint at step {highest}; "
        "`latest` goes by the order of commits, so it is this one now"
    )
    return [Notice("step_goes_backward", detail)]
