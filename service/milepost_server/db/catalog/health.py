"""Which checkpoints are safe to go back to, and which are damaged."""

import sqlalchemy as sa

from milepost_core.analysis import divergence
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.tables import entries, runs
from milepost_server.db.telemetry import series


def diverged_at(sql: sa.Connection, run: RunKey, suspected: bool = False) -> int | None:
    """The step at which the run's history diverged, if it did."""
    found = divergence.find(series.read(sql, run, series.STEPS), suspected=suspected)
    return found.step if found else None


def conditions(sql: sa.Connection, run: RunKey, diverged_step: int | None) -> list[sa.ColumnElement[bool]]:
    """What an entry must meet to be healthy."""
    sound = [~entries.c.has_nan, entries.c.id.not_in(objects.damaged_entries(sql, run.project))]
    if diverged_step is None:
        return sound
    # An entry with no position was saved before any step was logged.
    return [*sound, sa.func.coalesce(entries.c.position, -1) < diverged_step]


def last_healthy_version(sql: sa.Connection, run: RunKey, diverged_step: int | None) -> int | None:
    history = sa.select(entries.c.version).filter_by(run_id=run.id, superseded_at=None)
    healthy = history.where(*conditions(sql, run, diverged_step))
    version: int | None = sql.scalar(healthy.order_by(entries.c.version.desc()).limit(1))
    return version


def damaged_checkpoints(database: Database, project: ProjectKey) -> list[str]:
    """Each as `project/run@version`."""
    named = sa.select(runs.c.name, entries.c.version).join_from(entries, runs).where(runs.c.name.is_not(None))
    with database.read() as sql:
        found = [
            row
            for ids in batches(list(objects.damaged_entries(sql, project)))
            for row in sql.execute(named.where(entries.c.id.in_(ids)))
        ]
    return [f"{project.name}/{name}@{version}" for name, version in sorted(found)]
