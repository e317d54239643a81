"""Stored objects: which one stands for a digest, and whether it can be read."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.format.chunk import FORMATS
from milepost_server.db.catalog import projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database
from milepost_server.db.paging import pages
from milepost_server.db.tables import holds, objects, uploads


@dataclass(frozen=True)
class StoredObject:
    id: int
    key: str
    size: int
    base: str | None
    damaged: bool
    format: int

    @property
    def is_usable(self) -> bool:
        """An object in a later release's format is not damaged, but no new checkpoint may depend on it."""
        return not self.damaged and self.format in FORMATS


def key_of(project: ProjectKey, digest: str, suffix: str) -> str:
    return f"{project.uid}/{digest}/{suffix}"


def chosen(sql: sa.Connection, project: ProjectKey, digests: Iterable[str]) -> dict[str, StoredObject]:
    """The objects for those of the digests that have one, and for their bases."""
    found = _chosen(sql, project, set(digests))
    return found | _chosen(sql, project, {item.base for item in found.values() if item.base} - found.keys())


def locate(database: Database, project: ProjectKey, digests: Iterable[str]) -> dict[str, StoredObject]:
    with database.glance() as sql:
        return chosen(sql, project, digests)


def every_chosen(database: Database, project: ProjectKey) -> Iterator[Sequence[Any]]:
    """Their rows, a page at a time."""
    mine = sa.select(objects).where(objects.c.project_id == project.id, objects.c.chosen.is_not(None))
    return pages(database, mine, objects.c.digest)


def can_be_base(found: dict[str, StoredObject], digest: str) -> bool:
    return digest in found and found[digest].is_usable and found[digest].base is None


def is_readable(found: dict[str, StoredObject], digest: str) -> bool:
    """A damaged object counts as missing, and so does each difference from it."""
    item = found.get(digest)
    return item is not None and item.is_usable and (item.base is None or can_be_base(found, item.base))


def serving_as_bases(sql: sa.Connection, project: ProjectKey, digests: Collection[str]) -> set[str]:
    """Those of the digests that a difference, stored or on its way, is subtracted from."""
    if not digests:
        return set()
    return set(sql.scalars(_BASES, {"project_id": project.id, "digests": list(digests)}))


def release(sql: sa.Connection, project: ProjectKey, digests: Collection[str]) -> None:
    """Have collection look at these chunks."""
    if digests:
        mine = (
            objects.c.project_id == project.id,
            objects.c.digest.in_(digests),
            objects.c.chosen.is_not(None),
        )
        sql.execute(sa.update(objects).where(*mine).values(released_at=time.time()))


def condemn(sql: sa.Connection, project: ProjectKey, ids: Collection[int], grace_secs: float) -> None:
    """Mark objects for deletion, once nothing signed can write them again. Marking is final."""
    if not ids:
        return
    now = time.time()
    quiet_at = sa.case((objects.c.writable_until > now, objects.c.writable_until), else_=now)
    cleared = dict.fromkeys(("upload_id", "chosen", "released_at", "damaged_at"))
    change = (
        sa.update(objects).where(objects.c.id.in_(ids)).values(delete_after=quiet_at + grace_secs, **cleared)
    )
    condemned = sql.execute(change.returning(objects.c.base, objects.c.size)).all()
    projects.charge(sql, project, -sum(row.size for row in condemned))
    release(sql, project, {row.base for row in condemned if row.base})


def note_state(
    database: Database, project: ProjectKey, item: StoredObject, damaged: bool, format: int
) -> None:
    with database.write() as sql:
        still_chosen = sa.update(objects).where(objects.c.id == item.id, objects.c.chosen.is_not(None))
        sql.execute(still_chosen.values(damaged_at=time.time() if damaged else None, format=format))


def damaged_entries(sql: sa.Connection, project: ProjectKey) -> set[int]:
    """The ids of entries that name a chunk which cannot be read."""
    # `+ 0` has the planner take the index that is nearly always empty.
    marked = sa.select(objects.c.id).where(objects.c.damaged_at > 0, objects.c.project_id + 0 == project.id)
    if sql.scalar(marked.limit(1)) is None:
        return set()
    mine = objects.c.project_id == project.id
    damaged = sa.select(objects.c.digest).where(mine, objects.c.damaged_at > 0)
    dependent = sa.select(objects.c.digest).where(
        mine, objects.c.chosen.is_not(None), objects.c.base.in_(damaged)
    )
    hit = (holds.c.project_id == project.id, holds.c.digest.in_(damaged.union(dependent)))
    committed = sa.select(uploads.c.entry_id).join_from(holds, uploads).where(uploads.c.entry_id.is_not(None))
    return set(sql.scalars(committed.where(*hit).distinct()))


def _chosen(sql: sa.Connection, project: ProjectKey, digests: set[str]) -> dict[str, StoredObject]:
    if not digests:
        return {}
    rows: Iterable[Any] = sql.execute(_CHOSEN, {"project_id": project.id, "digests": list(digests)})
    return {
        row.digest: StoredObject(
            row.id,
            key_of(project, row.digest, row.suffix),
            row.size,
            row.base,
            row.damaged_at is not None,
            row.format,
        )
        for row in rows
    }


_CHOSEN = sa.select(objects).where(
    objects.c.project_id == sa.bindparam("project_id"),
    objects.c.digest.in_(sa.bindparam("digests", expanding=True)),
    objects.c.chosen.is_not(None),
)
_BASES = (
    sa.select(objects.c.base)
    .distinct()
    .where(
        objects.c.project_id == sa.bindparam("project_id"),
        objects.c.base.in_(sa.bindparam("digests", expanding=True)),
        objects.c.delete_after.is_(None),
    )
)
