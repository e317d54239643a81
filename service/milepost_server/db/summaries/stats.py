"""How much a run or a project holds."""

from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import ProjectStats, Stats
from milepost_server.db.catalog.projects import USED_BYTES, ProjectKey
from milepost_server.db.catalog.runs import RunKey, in_state
from milepost_server.db.database import Database
from milepost_server.db.tables import entries, holds, objects, projects, runs, uploads

_TOTAL_SIZE = sa.select(sa.func.coalesce(sa.func.sum(objects.c.size), 0))


def of_run(database: Database, run: RunKey) -> Stats:
    with database.read() as sql:
        return _measure(sql, run.project, entries.c.run_id == run.id)


def of_project(database: Database, project: ProjectKey) -> ProjectStats:
    living = sa.select(runs.c.id).where(runs.c.project_id == project.id, runs.c.name.is_not(None))
    with database.read() as sql:
        stats = _measure(sql, project, entries.c.run_id.in_(living))
        everything = sql.execute(_TOTAL_SIZE.where(objects.c.project_id == project.id)).scalar_one()
    return ProjectStats(**vars(stats), other_bytes=int(everything) - stats.stored_bytes)


def freed_bytes(database: Database, run: RunKey, version: int | None) -> dict[str, int]:
    """What deleting each checkpoint alone would free, by version: the objects that nothing else needs."""
    own = sa.select(entries.c.id).filter_by(run_id=run.id, **({"version": version} if version else {}))

    def is_chosen(table: sa.FromClause) -> sa.ColumnElement[bool]:
        return (table.c.project_id == run.project.id) & table.c.chosen.is_not(None)

    def is_held_by_others(digest: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        hold, upload = holds.alias(), uploads.alias()
        is_other = upload.c.entry_id.is_(None) | upload.c.entry_id.not_in(own)
        is_alive = sa.exists().where(
            upload.c.id == hold.c.upload_id, upload.c.released_at.is_(None), is_other
        )
        return sa.exists().where(hold.c.project_id == run.project.id, hold.c.digest == digest, is_alive)

    named = (
        sa.select(entries.c.version, holds.c.digest)
        .join_from(entries, uploads, uploads.c.entry_id == entries.c.id)
        .join(holds)
        .where(entries.c.id.in_(own))
        .cte()
    )
    base = sa.select(objects.c.base).where(is_chosen(objects), objects.c.digest == named.c.digest)
    needed = sa.select(named).union(sa.select(named.c.version, base.scalar_subquery())).subquery()
    sole = (
        sa.select(sa.func.min(needed.c.version).label("version"), needed.c.digest)
        .group_by(needed.c.digest)
        .having(sa.func.count() == 1)
        .subquery()
    )
    difference = objects.alias()
    is_a_base = sa.exists().where(
        is_chosen(difference), difference.c.base == sole.c.digest, is_held_by_others(difference.c.digest)
    )
    size = sa.select(objects.c.size).where(is_chosen(objects), objects.c.digest == sole.c.digest)
    query = (
        sa.select(sole.c.version, sa.func.sum(size.scalar_subquery()))
        .where(~is_held_by_others(sole.c.digest), ~is_a_base)
        .group_by(sole.c.version)
    )
    with database.read() as sql:
        nothing = dict.fromkeys(map(str, sql.scalars(own.with_only_columns(entries.c.version))), 0)
        return nothing | {str(at): int(total or 0) for at, total in sql.execute(query)}


def troubled_runs(database: Database, lease_secs: float) -> dict[str, int]:
    living = sa.select(sa.func.count()).where(runs.c.name.is_not(None))
    tests = {"diverged_runs": runs.c.diverged_step >= 0, "lost_runs": in_state("lost", lease_secs)}
    with database.read() as sql:
        return {name: sql.execute(living.where(test)).scalar_one() for name, test in tests.items()}


def of_service(database: Database) -> dict[str, int]:
    queries: dict[str, sa.Select[Any]] = {
        "used_bytes": sa.select(sa.func.sum(USED_BYTES)).select_from(projects),
        "damaged_chunks": sa.select(sa.func.count()).where(objects.c.damaged_at > 0),
        "objects_awaiting_deletion": sa.select(sa.func.count()).where(objects.c.delete_after > 0),
    }
    with database.read() as sql:
        return {name: int(sql.scalar(query) or 0) for name, query in queries.items()}


def _measure(sql: sa.Connection, project: ProjectKey, which: sa.ColumnElement[bool]) -> Stats:
    totals = (sa.func.count(), sa.func.count(entries.c.delta_from), sa.func.sum(entries.c.full_bytes))
    count, deltas, logical = sql.execute(sa.select(*totals).select_from(entries).where(which)).one()
    named = (
        sa.select(holds.c.digest).join(uploads).join(entries, entries.c.id == uploads.c.entry_id).where(which)
    )
    chosen = (objects.c.project_id == project.id, objects.c.chosen.is_not(None))
    bases = sa.select(objects.c.base).where(*chosen, objects.c.digest.in_(named))
    stored = sql.execute(_TOTAL_SIZE.where(*chosen, objects.c.digest.in_(named.union(bases)))).scalar_one()
    return Stats(count, count - deltas, deltas, int(logical or 0), int(stored))
