"""Projects: the unit of access and of deduplication."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page, Project
from milepost_core.protocol.errors import NotFound, TooLarge
from milepost_server.db.database import PROJECT, Database, insert_new, take_turn
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.tables import charges, projects

_UNFOLDED = sa.select(sa.func.sum(charges.c.size)).where(charges.c.project_id == projects.c.id)
USED_BYTES = projects.c.used_bytes + sa.cast(sa.func.coalesce(_UNFOLDED.scalar_subquery(), 0), sa.BigInteger)

_CHARGE = sa.insert(charges)
_QUOTA = sa.select(projects.c.quota_bytes).filter_by(id=sa.bindparam("id"))
_USED = sa.select(USED_BYTES).where(projects.c.id == sa.bindparam("id"))


@dataclass(frozen=True)
class ProjectKey:
    id: int
    uid: str
    name: str
    # The name of the token on whose behalf it is addressed.
    actor: str | None = field(default=None, compare=False)


_KEY = sa.select(projects.c.id, projects.c.uid, projects.c.name)
_FIND = _KEY.filter_by(name=sa.bindparam("name"))


def find(database: Database, name: str) -> ProjectKey:
    with database.glance() as sql:
        row = sql.execute(_FIND, {"name": name}).first()
    if row is None:
        raise NotFound(f"there is no project {name}", "project_not_found")
    return ProjectKey(*row)


def ensure(database: Database, name: str) -> ProjectKey:
    try:
        return find(database, name)
    except NotFound:
        with database.write() as sql:
            fresh = {"uid": secrets.token_hex(8), "name": name, "created_at": time.time(), "used_bytes": 0}
            if made := sql.scalar(insert_new(sql, projects).values(fresh).returning(projects.c.id)):
                notes.note_project(sql, made)
        return find(database, name)


def require_living(sql: sa.Connection, project: ProjectKey) -> None:
    """It may have been deleted since it was found. The transaction must have the project's lock."""
    if sql.scalar(sa.select(projects.c.deleted_at).filter_by(id=project.id)) is not None:
        raise NotFound(f"there is no project {project.name}", "project_not_found")


def deleted_ids(database: Database, name: str) -> list[int]:
    """Those of the deleted projects that had this name."""
    with database.read() as sql:
        return list(
            sql.scalars(sa.select(projects.c.id).where(projects.c.name == f"{name}/" + projects.c.uid))
        )


def reached(only: Collection[str] | None) -> list[sa.ColumnElement[bool]]:
    """The conditions for the living projects among these, or among all."""
    return [projects.c.deleted_at.is_(None), *([] if only is None else [projects.c.name.in_(only)])]


def every(database: Database) -> list[ProjectKey]:
    """Deleted ones too, since collection and recovery have work to do for them."""
    with database.read() as sql:
        return [ProjectKey(*row) for row in sql.execute(_KEY)]


def listing(
    database: Database, only: Collection[str] | None, cursor: str | None, limit: int
) -> Page[Project]:
    query = sa.select(
        projects.c.name, projects.c.created_at, USED_BYTES.label("used"), projects.c.quota_bytes
    )
    with database.read() as sql:
        rows, following = page(sql, query.where(*reached(only)), projects.c.name, cursor, limit)
    return Page([Project(*row) for row in rows], following)


def charge(sql: sa.Connection, project: ProjectKey, size: int, refusing: bool = True) -> None:
    """Count objects from when they are signed for; with a negative size, until they are condemned.

    Writers take turns here only if there is a quota to keep, so call it late in the transaction.
    """
    if refusing and size > 0 and (quota := sql.scalar(_QUOTA, {"id": project.id})) is not None:
        take_turn(sql, project.id, PROJECT)
        if (used := sql.execute(_USED, {"id": project.id}).scalar_one()) + size > quota:
            raise TooLarge(
                f"project {project.name} holds {used:,} bytes, and this would pass its quota, "
                f"{quota:,}; delete checkpoints, or have the quota raised",
                "quota_exceeded",
            )
    if size:
        sql.execute(_CHARGE, {"project_id": project.id, "size": size})


def fold_charges(sql: sa.Connection, project: ProjectKey, used_bytes: int | None = None) -> None:
    """Move the charges to the project's row, or replace them by a total. The caller excludes all writers."""
    total = sql.execute(_USED, {"id": project.id}).scalar_one() if used_bytes is None else used_bytes
    sql.execute(sa.update(projects).filter_by(id=project.id).values(used_bytes=total))
    sql.execute(sa.delete(charges).filter_by(project_id=project.id))


def set_quota(database: Database, project: ProjectKey, quota_bytes: int | None) -> None:
    with database.shared(project.id, PROJECT) as sql:
        sql.execute(sa.update(projects).filter_by(id=project.id).values(quota_bytes=quota_bytes))
        notes.note_project(sql, project.id)
