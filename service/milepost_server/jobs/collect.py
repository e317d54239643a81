"""Collection: frees what no entry, difference, open upload or running load needs.

Each step is a small transaction under the project's lock, and marking an object is final, so any
number of collectors may run at once and be killed at any moment.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from milepost_core.protocol.errors import RunNotFound, ServiceUnavailable
from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db import journal, tables
from milepost_server.db.catalog import entries, holders, projects, retention
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.database import Database
from milepost_server.journal import writer as mirror
from milepost_server.service import Service

_uploads, _objects, _holds, _leases = tables.uploads.c, tables.objects.c, tables.holds.c, tables.leases.c


@dataclass
class Collected:
    entries_deleted: int = 0
    objects_deleted: int = 0
    bytes_freed: int = 0
    # Marked, but their URLs or the grace have yet to expire.
    objects_waiting: int = 0


def collect(service: Service, stopping: Callable[[], bool] = lambda: False) -> Collected:
    database, total = service.database, Collected()
    service.pairing.check()
    service.pairing.require()
    mirror.flush(service)
    failures = []
    for project in _with_work(database):
        try:
            _collect_project(service, project, total, stopping)
        except ServiceUnavailable as error:  # one stuck project must not hold up the others
            failures.append(error)
    if failures:
        raise failures[0]
    mirror.flush(service)
    while not stopping() and mirror.purge(service):
        pass
    service.store.tidy()
    with database.read() as sql:
        total.objects_waiting = sql.execute(
            sa.select(sa.func.count()).where(_objects.delete_after > 0)
        ).scalar_one()
    return total


def _with_work(database: Database) -> list[ProjectKey]:
    """Most projects are idle, and should cost neither a lock nor a query of their own."""
    now, runs = time.time(), tables.runs.c
    signs = [
        (runs.project_id, runs.name.is_(None) | (runs.retention_due_at <= now)),
        (runs.project_id, runs.contested == sa.true()),
        (_uploads.project_id, _uploads.expires_at < now),
        (_uploads.project_id, _uploads.released_at > 0),
        (_leases.project_id, _leases.expires_at < now),
        (_objects.project_id, _objects.upload_id > 0),
        (_objects.project_id, _objects.released_at > 0),
        (_objects.project_id, _objects.delete_after <= now),
    ]
    with database.read() as sql:
        busy = set(sql.scalars(sa.union(*(sa.select(owner + 0).where(sign) for owner, sign in signs))))
    return [project for project in projects.every(database) if project.id in busy]


def _collect_project(
    service: Service, project: ProjectKey, total: Collected, stopping: Callable[[], bool]
) -> None:
    holders.settle_contested(service.database, project, service.settings.lease_secs)
    for run in retention.due(service.database, project):
        with contextlib.suppress(RunNotFound):
            total.entries_deleted += retention.enforce(service.database, run)
    for step in (_purge_deleted_runs, _expire, _drop_unconfirmed, _drop_holds, _mark):
        more = True
        while more and not stopping():
            with service.database.locked(project.id) as sql:
                more = step(sql, project, service.settings.gc_grace_secs)
    while not stopping() and _sweep(service, project, total):
        pass


# Each of these steps does a bounded amount of work, and says whether there may be more.


def _purge_deleted_runs(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    run_id = sql.scalar(sa.select(tables.runs.c.id).filter_by(project_id=project.id, name=None).limit(1))
    if run_id is None:
        return False
    if ids := sql.scalars(sa.select(tables.entries.c.id).filter_by(run_id=run_id).limit(MAX_BATCH)).all():
        entries.remove(sql, run_id, ids)
        return True
    for table in (tables.blocks, tables.messages, tables.receipts):
        some = sa.select(*table.primary_key).filter_by(run_id=run_id).limit(MAX_BATCH)
        if sql.execute(sa.delete(table).where(sa.tuple_(*table.primary_key).in_(some))).rowcount:
            return True
    uploads.release(sql, _uploads.run_id == run_id, _uploads.released_at.is_(None))
    sql.execute(sa.delete(tables.runs).filter_by(id=run_id))
    return True


def _expire(sql: sa.Connection, project: ProjectKey, grace_secs: float) -> bool:
    now = time.time()
    uploads.release(sql, _uploads.project_id == project.id, _uploads.expires_at < now)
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


def _sweep(service: Service, project: ProjectKey, total: Collected) -> bool:
    """Delete condemned objects from the store, and only then forget their keys."""
    ripe = sa.select(tables.objects).where(_objects.delete_after <= time.time(), _in(project))
    with service.database.read() as sql:
        rows = {
            objects.key_of(project, row.digest, row.suffix): row for row in sql.execute(ripe.limit(MAX_BATCH))
        }
    if not rows:
        return False
    # The store hears of it first: a database restored to before now would count on these objects.
    with service.database.locked(project.id) as sql:
        journal.note_project(sql, project.id)
    mirror.flush(service)
    gone = [rows[key].id for key in service.store.delete(list(rows))]
    with service.database.write() as sql:
        sizes = sql.scalars(
            sa.delete(tables.objects).where(_objects.id.in_(gone)).returning(_objects.size)
        ).all()
    total.objects_deleted += len(sizes)
    total.bytes_freed += sum(sizes)
    return bool(gone)


def _in(project: ProjectKey) -> sa.ColumnElement[bool]:
    """The `+ 0` keeps the planner from walking all of a project's objects instead of the few in question."""
    return _objects.project_id + 0 == project.id
