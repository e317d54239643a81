"""The steps of collection. Each is a small transaction that excludes writers, and marking is final."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db import tables
from milepost_server.db.catalog import entries, joint_saves, projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.database import Database
from milepost_server.db.journal import notes
from milepost_server.db.telemetry import copies

_uploads, _objects, _holds, _leases = tables.uploads.c, tables.objects.c, tables.holds.c, tables.leases.c


def with_work(database: Database) -> list[ProjectKey]:
    """Most projects are idle, and should cost neither a lock nor a query of their own."""
    now, runs = time.time(), tables.runs.c
    signs = [
        (runs.project_id, runs.name.is_(None) | (runs.retention_due_at <= now)),
        (_uploads.project_id, _uploads.expires_at < now),
        (_uploads.project_id, _uploads.released_at > 0),
        (_leases.project_id, _leases.expires_at < now),
        (_objects.project_id, _objects.upload_id > 0),
        (_objects.project_id, _objects.released_at > 0),
        (_objects.project_id, _objects.delete_after <= now),
        (tables.charges.c.project_id, sa.true()),
    ]
    with database.read() as sql:
        busy = set(sql.scalars(sa.union(*(sa.select(owner + 0).where(sign) for owner, sign in signs))))
    return [project for project in projects.every(database) if project.id in busy]


def mark(database: Database, project: ProjectKey, grace_secs: float) -> None:
    """Condemn every object that nothing needs."""
    for step in (_purge_deleted_runs, _expire, _drop_unconfirmed, _drop_holds, _mark, _fold_charges):
        more = True
        while more:
            with database.exclusive(project.id) as sql:
                more = step(sql, project, grace_secs)


def ripe(database: Database, project: ProjectKey) -> dict[str, int]:
    """Some condemned objects that may be deleted now: their ids by their keys."""
    query = sa.select(tables.objects).where(_objects.delete_after <= time.time(), _in(project))
    with database.read() as sql:
        return {
            objects.key_of(project, r.digest, r.suffix): r.id for r in sql.execute(query.limit(MAX_BATCH))
        }


def forget(database: Database, ids: Sequence[int]) -> Sequence[int]:
    """These objects have left the store. Returns their sizes."""
    with database.write() as sql:
        return sql.scalars(
            sa.delete(tables.objects).where(_objects.id.in_(ids)).returning(_objects.size)
        ).all()


# Each of these steps does a bounded amount of work, and says whether there may be more.


def _purge_deleted_runs(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    run_id = sql.scalar(sa.select(tables.runs.c.id).filter_by(project_id=project.id, name=None).limit(1))
    if run_id is None:
        return False
    if ids := sql.scalars(sa.select(tables.entries.c.id).filter_by(run_id=run_id).limit(MAX_BATCH)).all():
        entries.remove(sql, run_id, ids)
        return True
    for table in (tables.blocks, tables.messages, tables.receipts, tables.summaries):
        some = sa.select(*table.primary_key).filter_by(run_id=run_id).limit(MAX_BATCH)
        if sql.execute(sa.delete(table).where(sa.tuple_(*table.primary_key).in_(some))).rowcount:
            return True
    uploads.release(sql, _uploads.run_id == run_id, _uploads.released_at.is_(None))
    copies.release(sql, run_id)
    if "/" in project.name:  # the project's deletion left its runs' journal entries as they were
        notes.note_run(sql, run_id)
    sql.execute(sa.delete(tables.runs).filter_by(id=run_id))
    return True


def _expire(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    now = time.time()
    uploads.release(sql, _uploads.project_id == project.id, _uploads.expires_at < now, ~joint_saves.HAS_PARTS)
    sql.execute(sa.delete(tables.leases).where(_leases.project_id == project.id, _leases.expires_at < now))
    return False


def _drop_unconfirmed(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    """Objects that were signed for by an upload that is no longer open."""
    is_open = sa.exists().where(_uploads.id == _objects.upload_id, _uploads.expires_at.is_not(None))
    orphans = sa.select(_objects.id).where(_objects.upload_id > 0, _in(project), ~is_open)
    ids = sql.scalars(orphans.limit(MAX_BATCH)).all()
    objects.condemn(sql, project, ids, grace_secs)
    return bool(ids)


def _drop_holds(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    being_read = sa.exists().where(_leases.entry_id == _uploads.entry_id)
    released = sa.select(_uploads.id).where(
        _uploads.project_id == project.id, _uploads.released_at > 0, ~being_read
    )
    upload_id = sql.scalar(released.limit(1))
    if upload_id is None:
        return False
    digests = sql.scalars(sa.select(_holds.digest).filter_by(upload_id=upload_id).limit(MAX_BATCH)).all()
    objects.release(sql, project, digests)
    sql.execute(sa.delete(tables.holds).where(_holds.upload_id == upload_id, _holds.digest.in_(digests)))
    if len(digests) < MAX_BATCH:
        sql.execute(sa.delete(tables.uploads).filter_by(id=upload_id))
    return True


def _mark(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    """Condemn the released chunks that nothing needs. That releases their bases in turn."""
    held = sa.exists().where(_holds.project_id == project.id, _holds.digest == _objects.digest)
    released = sa.select(_objects.id, _objects.digest, held.label("held")).where(
        _objects.released_at > 0, _in(project)
    )
    rows = sql.execute(released.limit(MAX_BATCH)).all()
    if not rows:
        return False
    bases = objects.serving_as_bases(sql, project, [row.digest for row in rows if not row.held])
    sql.execute(
        sa.update(tables.objects).where(_objects.id.in_([row.id for row in rows])).values(released_at=None)
    )
    objects.condemn(
        sql, project, [row.id for row in rows if not row.held and row.digest not in bases], grace_secs
    )
    return True


def _fold_charges(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    projects.fold_charges(sql, project)
    return False


def _in(project: ProjectKey) -> sa.ColumnElement[bool]:
    """The `+ 0` keeps the planner from walking all of a project's objects instead of the few in question."""
    return _objects.project_id + 0 == project.id
