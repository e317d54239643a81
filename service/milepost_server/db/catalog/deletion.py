"""Deleting a project. Its row stays under a name that no request can have, and so does its audit log."""

import time

import sqlalchemy as sa

from milepost_core.protocol.errors import Conflict
from milepost_core.protocol.guards import Guards
from milepost_server.db import audit, tables
from milepost_server.db.catalog import projects, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes

_runs = tables.runs.c


def delete_project(database: Database, project: ProjectKey, force: bool) -> None:
    with database.exclusive(project.id) as sql:
        projects.require_living(sql, project)
        living = sa.select(_runs.id).filter_by(project_id=project.id).where(_runs.name.is_not(None))
        if not force:
            _check_guards(sql, project, living)
        count = sql.scalar(sa.select(sa.func.count()).select_from(living.subquery()))
        gone = {"name": f"{project.name}/{project.uid}", "deleted_at": time.time()}
        sql.execute(sa.update(tables.projects).filter_by(id=project.id).values(gone))
        retire(sql, project.id)
        audit.record(sql, project, "project.deleted", project.name, runs=count, force=force)
        notes.note_project(sql, project.id)


def retire(sql: sa.Connection, project_id: int) -> None:
    """End all that a deleted project has. Collection then removes its runs as it does any deleted run."""
    sql.execute(sa.update(tables.runs).filter_by(project_id=project_id).values(runs.DELETED))
    alive = sa.update(tables.tokens).filter_by(project_id=project_id, revoked_at=None)
    sql.execute(alive.values(revoked_at=time.time()))
    for table in (tables.aliases, tables.grants, tables.webhooks):
        sql.execute(sa.delete(table).filter_by(project_id=project_id))


def _check_guards(sql: sa.Connection, project: ProjectKey, living: sa.Select[tuple[int]]) -> None:
    names = sql.scalars(sa.select(tables.aliases.c.name).filter_by(project_id=project.id).limit(5)).all()
    if names:
        message = (
            f"project {project.name} has the alias {', '.join(names)}; use force to delete it all the same"
        )
        raise Conflict(message, "entry_aliased")
    tags = sql.scalars(sa.select(tables.tags.c.tag).where(tables.tags.c.run_id.in_(living)).distinct()).all()
    forks = [
        runs.FOREIGN_FORK
        for fork in runs.unsaved_forks(sql, f"{project.name}/")
        if fork.project_id != project.id
    ]
    Guards(list(tags), forks[:1]).check(f"a checkpoint of project {project.name}")
