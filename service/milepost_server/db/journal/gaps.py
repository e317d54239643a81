"""The table of objects during recovery, and the gaps in it: what the store should have had and did not."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.format.chunk import Header
from milepost_server.db import tables
from milepost_server.db.catalog import projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.database import Database, insert_new
from milepost_server.db.paging import batches

# Held in place of the chunks of a manifest that cannot be read. It is never stored, so the entry is damaged.
UNLISTED = "00" * 32
# The suffix of an object whose key is not known.
_ABSENT = "absent"
_objects, _holds = tables.objects.c, tables.holds.c


def every_object(database: Database, project: ProjectKey) -> Sequence[Any]:
    with database.read() as sql:
        return sql.execute(sa.select(tables.objects).filter_by(project_id=project.id)).all()


def replace_objects(database: Database, project: ProjectKey, rows: Sequence[dict[str, Any]]) -> None:
    with database.exclusive(project.id) as sql:
        sql.execute(sa.delete(tables.objects).filter_by(project_id=project.id))
    for batch in batches(rows):
        with database.exclusive(project.id) as sql:
            sql.execute(sa.insert(tables.objects), batch)


def settle(database: Database, project: ProjectKey, all_read: bool) -> None:
    """Once the holds are back: mark what they need and the store lacks, and have collection see the rest."""
    chosen = (_objects.project_id == project.id, _objects.chosen.is_not(None))
    committed = sa.select(tables.uploads.c.id).where(tables.uploads.c.entry_id.is_not(None))
    held = sa.select(_holds.digest).where(_holds.project_id == project.id, _holds.upload_id.in_(committed))
    with database.read() as sql:
        stored: dict[str, str | None] = {
            row.digest: row.base
            for row in sql.execute(sa.select(_objects.digest, _objects.base).where(*chosen))
        }
        needed = set(sql.scalars(held.distinct()))
    needed |= {stored.get(digest) for digest in needed} - {None}
    with database.exclusive(project.id) as sql:
        mark_absent(sql, project, needed - stored.keys())
    # Chunks that only a damaged journal entry or manifest names are better leaked than lost.
    unneeded = list(stored.keys() - needed) if all_read and UNLISTED not in needed else []
    for digests in batches(unneeded):
        with database.exclusive(project.id) as sql:
            objects.release(sql, project, digests)
    with database.exclusive(project.id) as sql:
        used = sql.scalar(sa.select(sa.func.sum(_objects.size)).where(*chosen)) or 0
        projects.fold_charges(sql, project, int(used))


def mark_absent(sql: sa.Connection, project: ProjectKey, digests: Collection[str]) -> None:
    """Those that have an object stay as they are."""
    absent = {"project_id": project.id, "suffix": _ABSENT, "size": 0, "writable_until": 0, "chosen": True}
    if digests:
        rows = [absent | {"digest": digest, "damaged_at": time.time()} for digest in digests]
        sql.execute(insert_new(sql, tables.objects), rows)


def absent(database: Database, project: ProjectKey) -> Sequence[str]:
    """The digests that have no object."""
    query = sa.select(_objects.digest).filter_by(project_id=project.id, suffix=_ABSENT)
    with database.read() as sql:
        return sql.scalars(query.where(_objects.damaged_at > 0)).all()


def adopt(database: Database, project: ProjectKey, header: Header, suffix: str, size: int) -> None:
    """An object has been put back for an absent digest."""
    own = {"project_id": project.id, "digest": header.digest}
    with database.exclusive(project.id) as sql:
        # A key that the table has is a condemned one, or one still on its way.
        unknown = sql.scalar(sa.select(_objects.id).filter_by(suffix=suffix, **own)) is None
        mine = sa.update(tables.objects).filter_by(suffix=_ABSENT, chosen=True, **own)
        found = mine.values(suffix=suffix, size=size, base=header.base, format=header.version)
        if unknown and sql.execute(found).rowcount:
            mark_absent(sql, project, [header.base] if header.base else [])
            projects.charge(sql, project, size, refusing=False)


def unlisted(database: Database, project: ProjectKey) -> Sequence[Any]:
    """The uploads of the entries whose manifests could not be read, each with that manifest's digest."""
    waiting = (
        sa.select(tables.uploads.c.id, tables.uploads.c.project_id, tables.entries.c.manifest)
        .join(tables.holds)
        .join(tables.entries, tables.entries.c.id == tables.uploads.c.entry_id)
        .where(_holds.project_id == project.id, _holds.digest == UNLISTED)
    )
    with database.read() as sql:
        return sql.execute(waiting).all()


def relist(database: Database, project: ProjectKey, upload: Any, digests: Collection[str]) -> None:
    with database.exclusive(project.id) as sql:
        if sql.execute(sa.delete(tables.holds).filter_by(upload_id=upload.id, digest=UNLISTED)).rowcount:
            uploads.pin(sql, upload, digests)
            mark_absent(sql, project, digests)
            objects.release(sql, project, [UNLISTED])
