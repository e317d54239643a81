"""Projects: the unit of access and of deduplication."""

import secrets
import time
from dataclasses import dataclass

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page, Project
from milepost_core.protocol.errors import NotFound, TooLarge
from milepost_server.db.database import Database, insert_new
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.tables import projects

_CHARGE = (
    sa.update(projects)
    .filter_by(id=sa.bindparam("project_id"))
    .values(used_bytes=projects.c.used_bytes + sa.bindparam("size"))
    .returning(projects.c.used_bytes, projects.c.quota_bytes)
)


@dataclass(frozen=True)
class ProjectKey:
    id: int
    uid: str
    name: str


_KEY = sa.select(projects.c.id, projects.c.uid, projects.c.name)


def find(database: Database, name: str) -> ProjectKey:
    with database.read() as sql:
        row = sql.execute(_KEY.filter_by(name=name)).first()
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


def every(database: Database) -> list[ProjectKey]:
    with database.read() as sql:
        return [ProjectKey(*row) for row in sql.execute(_KEY)]


def listing(database: Database, only: str | None, cursor: str | None, limit: int) -> Page[Project]:
    query = sa.select(projects) if only is None else sa.select(projects).filter_by(name=only)
    with database.read() as sql:
        rows, following = page(sql, query, projects.c.name, cursor, limit)
    return Page(
        [Project(row.name, row.created_at, row.used_bytes, row.quota_bytes) for row in rows], following
    )


def charge(sql: sa.Connection, project: ProjectKey, size: int, refusing: bool = True) -> None:
    """Count objects from when they are signed for; with a negative size, until they are condemned."""
    used, quota = sql.execute(_CHARGE, {"project_id": project.id, "size": size}).one()
    if refusing and size > 0 and quota is not None and used > quota:
        raise TooLarge(
            f"project {project.name} holds {used - size:,} bytes, and this would pass its quota, "
            f"{quota:,}; delete checkpoints, or have the quota raised",
            "quota_exceeded",
        )


def set_quota(database: Database, project: ProjectKey, quota_bytes: int | None) -> None:
    with database.locked(project.id) as sql:
        sql.execute(sa.update(projects).filter_by(id=project.id).values(quota_bytes=quota_bytes))
        notes.note_project(sql, project.id)
