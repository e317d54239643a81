"""Makes a project's table of objects say what the store holds."""

import contextlib
import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from milepost_core.engine.reader import ChunkReader
from milepost_core.engine.workers import Buffer
from milepost_core.format.chunk import Bytes
from milepost_core.protocol.errors import IntegrityError
from milepost_server.db import tables
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.paging import batches
from milepost_server.journal import gaps
from milepost_server.service import Service
from milepost_server.storage.store import Store, in_parallel

_objects, _holds = tables.objects.c, tables.holds.c


@dataclass(frozen=True, slots=True)
class _Found:
    digest: str
    suffix: str
    size: int
    base: str | None = None
    damaged_at: float | None = None


def take(service: Service, project: ProjectKey) -> None:
    with service.database.read() as sql:
        mine = sql.execute(sa.select(tables.objects).filter_by(project_id=project.id))
        known = {(r.digest, r.suffix): _Found(r.digest, r.suffix, r.size, r.base, r.damaged_at) for r in mine}

    def examine(item: _Found) -> _Found:
        if (before := known.get((item.digest, item.suffix))) and before.size == item.size:
            return before
        key = objects.key_of(project, item.digest, item.suffix)
        if header := gaps.header_of(service, key, item.digest, item.size):
            return dataclasses.replace(item, base=header.base)
        return dataclasses.replace(item, damaged_at=time.time())

    listed = [
        _Found(match[1], match[2], size)
        for key, size in service.store.listing(f"{project.uid}/")
        if size and (match := re.fullmatch(r"[0-9a-f]+/([0-9a-f]{64})/([0-9a-f]{16})", key))
    ]
    found = in_parallel(examine, listed)
    winners = _Choice(service.store, project).choose(found)
    quiet_at = time.time() + service.settings.url_ttl_secs
    rows = [
        dataclasses.asdict(item)
        | {"project_id": project.id, "writable_until": quiet_at, "chosen": True, "delete_after": None}
        | ({} if winners[item.digest] is item else _condemned(quiet_at + service.settings.gc_grace_secs))
        for item in found
    ]
    with service.database.locked(project.id) as sql:
        sql.execute(sa.delete(tables.objects).filter_by(project_id=project.id))
    for batch in batches(rows):
        with service.database.locked(project.id) as sql:
            sql.execute(sa.insert(tables.objects), batch)


def settle(service: Service, project: ProjectKey, all_read: bool) -> None:
    """Once the holds are back: mark what they need and the store lacks, and have collection see the rest."""
    chosen = (_objects.project_id == project.id, _objects.chosen.is_not(None))
    committed = sa.select(tables.uploads.c.id).where(tables.uploads.c.entry_id.is_not(None))
    held = sa.select(_holds.digest).where(_holds.project_id == project.id, _holds.upload_id.in_(committed))
    with service.database.read() as sql:
        stored: dict[str, str | None] = {
            row.digest: row.base
            for row in sql.execute(sa.select(_objects.digest, _objects.base).where(*chosen))
        }
        needed = set(sql.scalars(held.distinct()))
    needed |= {stored.get(digest) for digest in needed} - {None}
    with service.database.locked(project.id) as sql:
        gaps.mark_absent(sql, project, needed - stored.keys())
    # Chunks that only a damaged record or manifest names are better leaked than lost.
    unneeded = list(stored.keys() - needed) if all_read and gaps.UNLISTED not in needed else []
    for digests in batches(unneeded):
        with service.database.locked(project.id) as sql:
            objects.release(sql, project, digests)
    with service.database.locked(project.id) as sql:
        used = sql.scalar(sa.select(sa.func.sum(_objects.size)).where(*chosen)) or 0
        sql.execute(sa.update(tables.projects).filter_by(id=project.id).values(used_bytes=int(used)))


def _condemned(delete_after: float) -> dict[str, Any]:
    return {"chosen": None, "damaged_at": None, "delete_after": delete_after}


class _Choice:
    """A digest may have several objects: the losers of a race, or a damaged one and its replacement."""

    def __init__(self, store: Store, project: ProjectKey) -> None:
        self._store, self._project = store, project
        self._winners: dict[str, _Found] = {}

    def choose(self, found: Sequence[_Found]) -> dict[str, _Found]:
        # One stored alone comes first, as only that can be a base; and so bases are settled first.
        rivals = defaultdict(list)
        for item in sorted(found, key=lambda item: item.base is not None):
            rivals[item.digest].append(item)
            self._winners.setdefault(item.digest, item)
        for digest, candidates in rivals.items():
            if len(candidates) > 1:
                for candidate in candidates:
                    self._winners[digest] = candidate
                    with contextlib.suppress(IntegrityError):
                        ChunkReader(self).read(digest)
                        break
        return self._winners

    def fetch(self, digest: str, buffer: Buffer) -> Bytes:
        item = self._winners.get(digest)
        data = item and self._store.get(objects.key_of(self._project, digest, item.suffix))
        return np.frombuffer(data or b"", np.uint8)

    def expect(self, digests: Sequence[str]) -> None:
        pass

    def distrust(self, digest: str) -> None:
        pass
