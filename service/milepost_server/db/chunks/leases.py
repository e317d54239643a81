"""Leases: how a running load keeps its chunks from collection."""

import contextlib
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from milepost_core.protocol.catalog import Lease, Selector
from milepost_core.protocol.errors import NotFound, RecorderError
from milepost_server.db.catalog import entries
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.tables import entries as entries_table
from milepost_server.db.tables import holds, leases, uploads

_INSERT = sa.insert(leases)
_END = sa.delete(leases).filter_by(uid=sa.bindparam("uid"), project_id=sa.bindparam("project_id"))
_FEW = 16
_HELD = (
    sa.select(holds.c.digest)
    .select_from(entries_table.outerjoin(uploads, uploads.c.entry_id == entries_table.c.id).outerjoin(holds))
    .where(entries_table.c.id == sa.bindparam("id"))
    .limit(_FEW + 1)
)


@dataclass(frozen=True)
class Taken:
    lease: Lease
    is_joint: bool
    # All the chunks of a small checkpoint, and otherwise only its manifest.
    first_chunks: Sequence[str]


def take(database: Database, run: RunKey, selector: Selector, lease_secs: float) -> Taken:
    """Resolve the selector and lease its entry. It takes no lock, and so waits for no writer.

    If the entry is still there once the lease is visible, whoever collects it later will see the lease.
    """
    while True:
        with database.read() as sql:
            found = entries.find(sql, run, selector)
            (entry,) = entries.describe(sql, run, [found])
        lease = Lease(secrets.token_hex(16), entry, found.manifest, lease_secs)
        with database.write(atomic=False) as sql:
            owners = {"project_id": run.project.id, "entry_id": found.id}
            sql.execute(_INSERT, {"uid": lease.id, "expires_at": time.time() + lease_secs, **owners})
            rows = sql.scalars(_HELD, {"id": found.id}).all()
        if rows:
            digests = {found.manifest, *filter(None, rows if len(rows) <= _FEW else ())}
            return Taken(lease, found.num_parts > 1, list(digests))
        end(database, run.project, lease.id)


def note_merged(database: Database, lease: Lease, digest: str) -> None:
    with database.write() as sql:
        sql.execute(sa.update(leases).filter_by(uid=lease.id).values(merged=digest, root=lease.manifest))


def roots_of(database: Database, project: ProjectKey, digests: Collection[str]) -> dict[str, str]:
    """For those of the digests that a lease has given as a merged manifest."""
    query = sa.select(leases.c.merged, leases.c.root).filter_by(project_id=project.id)
    with database.read() as sql:
        return {row.merged: row.root for row in sql.execute(query.where(leases.c.merged.in_(digests)))}


def renew(database: Database, project: ProjectKey, uid: str, lease_secs: float) -> None:
    with database.write() as sql:
        mine = sa.update(leases).filter_by(uid=uid, project_id=project.id)
        if not sql.execute(mine.values(expires_at=time.time() + lease_secs)).rowcount:
            raise NotFound("the lease has expired", "lease_expired")


def end(database: Database, project: ProjectKey, uid: str) -> None:
    with database.write(atomic=False) as sql:
        sql.execute(_END, {"uid": uid, "project_id": project.id})


class Held:
    """The lease of a read that the service does itself."""

    def __init__(self, database: Database, run: RunKey, selector: Selector, lease_secs: float) -> None:
        self._database, self._project = database, run.project
        self.lease, self._renewed = take(database, run, selector, lease_secs).lease, time.monotonic()

    def renew_if_due(self) -> None:
        if time.monotonic() - self._renewed > self.lease.lease_secs / 4:
            self._renewed = time.monotonic()
            with contextlib.suppress(RecorderError):  # if chunks are then gone, reading them fails
                renew(self._database, self._project, self.lease.id, self.lease.lease_secs)

    def close(self) -> None:
        with contextlib.suppress(RecorderError):  # then it runs out
            end(self._database, self._project, self.lease.id)
