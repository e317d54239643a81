"""How many bytes a project's objects take, and may take."""

import sqlalchemy as sa

from milepost.errors import TooLarge
from milepost_server.catalog import records
from milepost_server.catalog.database import Database
from milepost_server.catalog.projects import ProjectKey
from milepost_server.catalog.tables import projects

_CHARGE = (
    sa.update(projects)
    .filter_by(id=sa.bindparam("project_id"))
    .values(used_bytes=projects.c.used_bytes + sa.bindparam("size"))
    .returning(projects.c.used_bytes, projects.c.quota_bytes)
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
        records.note_project(sql, project.id)
