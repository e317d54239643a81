"""Makes the rows of a project, its runs and their entries agree with their journal entries."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import sqlalchemy as sa

from milepost_core.format.journal import Account, Subject
from milepost_core.protocol.fields import MAX_INT
from milepost_server.db import tables
from milepost_server.db.catalog import commits, deletion, entries, projects, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import uploads
from milepost_server.db.database import Database, insert_new
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches
from milepost_server.db.search import staleness

_runs, _entries, _attempts = tables.runs.c, tables.entries.c, tables.attempts.c
# Gives the digests that each of these manifests names.
ChunkLister: TypeAlias = Callable[[list[str]], list[set[str]]]
_ENTRIES_AT_A_TIME = 32
_HOLDING = ("attempt", "holding", "contested")
# The fields of an entry that can change after its commit.
_CHANGING = ("overtaken", "attempt", "logged_metrics", "metrics", "metadata")


def project(database: Database, uid: str, account: Account) -> ProjectKey:
    fields = account.fields or {}
    with database.write() as sql:
        fresh = {"uid": uid, "name": f"recovered-{uid}", "created_at": time.time(), "used_bytes": 0}
        values = _columns(tables.projects, fields)
        mine = sa.select(tables.projects.c.id, tables.projects.c.uid, tables.projects.c.name).filter_by(
            uid=uid
        )
        if sql.execute(mine).first() is None:
            sql.execute(sa.insert(tables.projects).values(fresh | values))
        elif values:
            sql.execute(sa.update(tables.projects).filter_by(uid=uid).values(values))
        key = ProjectKey(*sql.execute(mine).one())
        if fields.get("deleted_at"):
            deletion.retire(sql, key.id)
        for token in fields.get("revoked_tokens", ()):
            alive = sa.update(tables.tokens).filter_by(project_id=key.id, uid=token, revoked_at=None)
            sql.execute(alive.values(revoked_at=time.time()))
        # What an upload pinned before the backup may be long gone. Its client will offer it again.
        uploads.release(sql, tables.uploads.c.project_id == key.id, tables.uploads.c.expires_at.is_not(None))
    return key


def run(
    database: Database,
    key: ProjectKey,
    uid: str,
    account: Account,
    saved: Mapping[int, Account],
    chunks_of: ChunkLister,
) -> None:
    """Call it for a project's runs in the journal's order, since the last keeps a name that they share."""
    with database.exclusive(key.id) as sql:
        row = sql.execute(sa.select(tables.runs).filter_by(project_id=key.id, uid=uid)).first()
        if account.deleted or (row and row.name is None):
            sql.execute(sa.update(tables.runs).filter_by(project_id=key.id, uid=uid).values(runs.DELETED))
            return
        restored = _restore_run(sql, key, uid, row, account.fields or {}, saved)
    _drop_deleted(database, restored, account, saved)
    living = [each.fields for _, each in sorted(saved.items()) if each.fields]
    for batch in batches(living, _ENTRIES_AT_A_TIME):
        _restore_entries(database, restored, batch, chunks_of)
    with database.exclusive(key.id) as sql:
        own = (_attempts.run_id == restored.id, _attempts.number == _entries.attempt)
        kept = sa.exists().where(*own, _attempts.last_version >= _entries.version) & ~_entries.overtaken
        since = sa.case((kept, None), else_=sa.func.coalesce(_entries.superseded_at, time.time()))
        sql.execute(sa.update(tables.entries).filter_by(run_id=restored.id).values(superseded_at=since))
        staleness.touch_all(sql, restored.id)
        staleness.touch_verdict(sql, restored.id)


def run_uids(database: Database, key: ProjectKey) -> Sequence[str]:
    with database.read() as sql:
        return sql.scalars(sa.select(_runs.uid).filter_by(project_id=key.id)).all()


def count(database: Database) -> tuple[int, int, int]:
    """How many projects, runs and checkpoints there are."""
    living = sa.select(_runs.id).where(_runs.name.is_not(None))
    with database.read() as sql:
        return (
            sql.execute(sa.select(sa.func.count()).where(*projects.reached(None))).scalar_one(),
            sql.execute(sa.select(sa.func.count()).select_from(living.subquery())).scalar_one(),
            sql.execute(sa.select(sa.func.count()).where(_entries.run_id.in_(living))).scalar_one(),
        )


def note_the_rest(sql: sa.Connection, key: ProjectKey, accounts: dict[Subject, Account]) -> None:
    """Queue a journal entry for whatever the catalog now has and the store has no sound entry of."""
    notes.note_project(sql, key.id)
    sound = {
        subject for subject, account in accounts.items() if subject.project == key.uid and not account.damaged
    }
    for event in sql.execute(sa.select(tables.audit_events).filter_by(project_id=key.id)).all():
        if Subject(key.uid, "", event.number) not in sound:
            notes.note_event(sql, key.uid, event)
    for run_id, uid in sql.execute(sa.select(_runs.id, _runs.uid).filter_by(project_id=key.id)).all():
        notes.note_run(sql, run_id)
        rows = sql.execute(sa.select(_entries.id, _entries.version).filter_by(run_id=run_id)).all()
        ids = [row.id for row in rows if Subject(key.uid, uid, row.version) not in sound]
        for batch in batches(ids):
            notes.note_entries(sql, run_id, batch)


def _restore_run(
    sql: sa.Connection,
    key: ProjectKey,
    uid: str,
    row: Any,
    fields: dict[str, Any],
    saved: Mapping[int, Account],
) -> RunKey:
    name = fields.get("name") or (row.name if row else f"recovered-{uid}")
    rival = sa.update(tables.runs).where(_runs.project_id == key.id, _runs.name == name, _runs.uid != uid)
    sql.execute(rival.values(name="recovered-" + _runs.uid, unindexed=1))
    restored = RunKey(row.id if row else runs.create(sql, key, name, None, None), name, key)
    # Retention waits for the run's next save, which leaves time to look at what has come back.
    values = _columns(tables.runs, fields) | {"uid": uid, "name": name, "retention_due_at": None}
    values["last_version"] = max(fields.get("last_version", 0), row.last_version if row else 0, *saved)
    numbers = {each.fields["attempt"] for each in saved.values() if each.fields}

    # Journal entries are written just after their transaction, so a backup can be ahead of them.
    own = sa.select(tables.attempts).filter_by(run_id=restored.id)
    starts: Sequence[Mapping[Any, Any]] = sql.execute(own).mappings().all()
    if _progress(fields.get("attempts", [])) >= _progress(starts):
        sql.execute(sa.delete(tables.attempts).filter_by(run_id=restored.id))
        starts = [_columns(tables.attempts, each) | {"run_id": restored.id} for each in fields["attempts"]]
        sql.execute(sa.insert(tables.attempts), starts)
        values.setdefault("holding", {})
    else:
        values = {name: value for name, value in values.items() if name not in _HOLDING}
    if unrecorded := numbers - {each["number"] for each in starts}:
        values |= {"attempt": max(unrecorded), "holding": {}, "contested": None}
    runs.update(sql, restored, **values)
    unbounded = {
        "run_id": restored.id,
        "last_version": MAX_INT,
        "last_step": MAX_INT,
        "created_at": time.time(),
    }
    for number in numbers:
        sql.execute(insert_new(sql, tables.attempts).values(number=number, **unbounded))
    return restored


def _progress(attempts: Sequence[Mapping[Any, Any]]) -> int:
    """A count that rises with every change to the timeline: an attempt's start, or its being given back."""
    return sum(1 + bool(each.get("returned_to")) for each in attempts)


def _drop_deleted(database: Database, run: RunKey, account: Account, saved: Mapping[int, Account]) -> None:
    """Also an entry that was never acknowledged, if its version has gone to another since."""
    manifests = {version: each.fields["manifest"] for version, each in saved.items() if each.fields}
    with database.read() as sql:
        rows = sql.execute(
            sa.select(_entries.id, _entries.version, _entries.manifest).filter_by(run_id=run.id)
        )
        gone = [
            row.id
            for row in rows
            if account.lacks(row.version) or manifests.get(row.version, row.manifest) != row.manifest
        ]
    for ids in batches(gone):
        with database.exclusive(run.project.id) as sql:
            entries.erase(sql, ids)


def _restore_entries(
    database: Database, run: RunKey, batch: Sequence[dict[str, Any]], chunks_of: ChunkLister
) -> None:
    with database.read() as sql:
        there = sa.select(_entries.version, _entries.id, _entries.manifest).filter_by(run_id=run.id)
        rows = sql.execute(there.where(_entries.version.in_([fields["version"] for fields in batch])))
        known = {(row.version, row.manifest): row.id for row in rows}
        # A receipt without its entry is the database's own word that it has been deleted.
        receipts = sa.select(tables.receipts.c.request_id).filter_by(run_id=run.id)
        seen = set(
            sql.scalars(receipts.where(tables.receipts.c.request_id.in_([f["request_id"] for f in batch])))
        )
    batch = [f for f in batch if (f["version"], f["manifest"]) in known or f["request_id"] not in seen]
    manifests = [f["manifest"] for f in batch if (f["version"], f["manifest"]) not in known]
    needs = dict(zip(manifests, chunks_of(manifests), strict=True))
    with database.exclusive(run.project.id) as sql:
        for fields in batch:
            entry_id = known.get((fields["version"], fields["manifest"])) or _insert(
                sql, run, fields, needs[fields["manifest"]]
            )
            entries.rewrite(sql, entry_id, {name: fields[name] for name in _CHANGING if name in fields})
            staleness.touch(sql, run.project.id, run.id, fields["metrics"] | fields.get("logged_metrics", {}))
            sql.execute(sa.delete(tables.tags).filter_by(entry_id=entry_id))
            entries.add_tags(sql, run, entry_id, fields["tags"])


def _insert(sql: sa.Connection, run: RunKey, fields: dict[str, Any], digests: set[str]) -> int:
    row = entries.insert(sql, run, _columns(tables.entries, fields))
    upload = sa.insert(tables.uploads).values(
        project_id=run.project.id,
        run_id=run.id,
        request_id=fields["request_id"],
        entry_id=row.id,
        stored_bytes=row.stored_bytes,
    )
    uploads.pin(sql, sql.execute(upload.returning(tables.uploads)).one(), digests)
    entry = entries.as_entry(run, row, fields["tags"])
    commits.keep_receipt(sql, uploads.UploadKey(run, fields["request_id"], fields["fingerprint"]), entry)
    entry_id: int = row.id
    return entry_id


def _columns(table: sa.Table, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in table.c}
