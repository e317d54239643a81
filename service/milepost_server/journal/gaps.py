"""What recovery could not find in the store, and taking it up once it has been put back."""

import contextlib
import time
from collections.abc import Collection

import numpy as np
import sqlalchemy as sa

from milepost_core.engine import reader
from milepost_core.format.chunk import HEADER_BYTES, Header
from milepost_core.protocol.errors import IntegrityError
from milepost_server.db import tables
from milepost_server.db.catalog import projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.database import insert_new
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

# Held in place of the chunks of a manifest that cannot be read. It is never stored, so the entry is damaged.
UNLISTED = "00" * 32
# The suffix of an object whose key is not known.
_ABSENT = "absent"
_objects, _holds = tables.objects.c, tables.holds.c


def chunks_named(service: Service, project: ProjectKey, manifest: str) -> set[str]:
    with contextlib.suppress(IntegrityError):
        listed = reader.read_manifest(StoredChunks(service, project), manifest).chunks
        return {manifest, *(chunk.digest for chunk in listed)}
    return {manifest, UNLISTED}


def header_of(service: Service, key: str, digest: str, size: int) -> Header | None:
    """None unless the object begins as one of that digest should."""
    head = service.store.get(key, min(size, HEADER_BYTES))
    with contextlib.suppress(IntegrityError):
        if (header := Header.parse(np.frombuffer(head or b"", np.uint8))).digest == digest:
            return header
    return None


def mark_absent(sql: sa.Connection, project: ProjectKey, digests: Collection[str]) -> None:
    """Those that have an object stay as they are."""
    absent = {"project_id": project.id, "suffix": _ABSENT, "size": 0, "writable_until": 0, "chosen": True}
    if digests:
        rows = [absent | {"digest": digest, "damaged_at": time.time()} for digest in digests]
        sql.execute(insert_new(sql, tables.objects), rows)


def fill(service: Service, project: ProjectKey) -> None:
    """Twice, since a manifest that has come back names more chunks to look for."""
    _adopt(service, project)
    _list_again(service, project)
    _adopt(service, project)


def _adopt(service: Service, project: ProjectKey) -> None:
    absent = sa.select(_objects.id, _objects.digest).filter_by(project_id=project.id, suffix=_ABSENT)
    with service.database.read() as sql:
        rows = sql.execute(absent.where(_objects.damaged_at > 0)).all()
    for row in rows:
        for key, size in service.store.listing(objects.key_of(project, row.digest, "")):
            if header := header_of(service, key, row.digest, size):
                base = header.base
                with service.database.locked(project.id) as sql:
                    # A key that the table has is a condemned one, or one still on its way.
                    own = {"project_id": project.id, "digest": row.digest, "suffix": key.rpartition("/")[2]}
                    unknown = sql.scalar(sa.select(_objects.id).filter_by(**own)) is None
                    mine = sa.update(tables.objects).filter_by(id=row.id, suffix=_ABSENT, chosen=True)
                    if unknown and sql.execute(mine.values(size=size, base=base, **own)).rowcount:
                        mark_absent(sql, project, [base] if base else [])
                        projects.charge(sql, project, size, refusing=False)


def _list_again(service: Service, project: ProjectKey) -> None:
    waiting = (
        sa.select(tables.uploads.c.id, tables.uploads.c.project_id, tables.entries.c.manifest)
        .join(tables.holds)
        .join(tables.entries, tables.entries.c.id == tables.uploads.c.entry_id)
        .where(_holds.project_id == project.id, _holds.digest == UNLISTED)
    )
    with service.database.read() as sql:
        rows = sql.execute(waiting).all()
    for row in rows:
        if UNLISTED not in (digests := chunks_named(service, project, row.manifest)):
            with service.database.locked(project.id) as sql:
                if sql.execute(sa.delete(tables.holds).filter_by(upload_id=row.id, digest=UNLISTED)).rowcount:
                    uploads.pin(sql, row, digests)
                    mark_absent(sql, project, digests)
                    objects.release(sql, project, [UNLISTED])
