"""The rows of the lists of projects and runs, in a fixed number of queries however many there are."""

from collections import Counter
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import sqlalchemy as sa

from milepost_core.analysis import points
from milepost_core.protocol import wire
from milepost_server.db.catalog.projects import ProjectKey, reached
from milepost_server.db.catalog.runs import state_of
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.tables import attempts, blocks, entries, holds, objects, projects, runs, uploads
from milepost_server.db.telemetry.series import REACH, STEPS, extremes, row_type, training_losses

_Ids: TypeAlias = sa.Select[Any]
_TAIL_POINTS = 128


def of_projects(database: Database, only: Collection[str] | None, lease_secs: float) -> list[dict[str, Any]]:
    own = (runs.c.project_id == projects.c.id) & runs.c.name.is_not(None)
    totals = sa.select(projects.c.name, sa.func.count(runs.c.id), sa.func.max(runs.c.heartbeat_at))
    unended = sa.select(projects.c.name, runs.c.state, runs.c.heartbeat_at).join(runs, own)
    with database.read() as sql:
        rows = sql.execute(totals.outerjoin(runs, own).where(*reached(only)).group_by(projects.c.name)).all()
        states = Counter(
            (row.name, state_of(row, lease_secs))
            for row in sql.execute(unended.where(*reached(only), runs.c.state == "running"))
        )
    return [
        {"name": name, "runs": count, "running": states[name, "running"], "heartbeat_at": heartbeat_at}
        for name, count, heartbeat_at in rows
    ]


def of_runs(
    database: Database, project: ProjectKey, lease_secs: float, names: Collection[str] | None = None
) -> list[dict[str, Any]]:
    """Those with these names, or all."""
    ids = living(project, names)
    totals = (
        sa.select(
            entries.c.run_id,
            sa.func.sum(entries.c.full_bytes).label("logical_bytes"),
            sa.func.max(entries.c.version).filter(entries.c.superseded_at.is_(None)).label("version"),
        )
        .where(entries.c.run_id.in_(ids))
        .group_by(entries.c.run_id)
        .subquery()
    )
    query = (
        sa.select(runs.c.id, runs.c.name, runs.c.state, runs.c.heartbeat_at)
        .add_columns(totals.c.logical_bytes, totals.c.version, entries.c.step, entries.c.created_at)
        .outerjoin(totals, totals.c.run_id == runs.c.id)
        .outerjoin(entries, (entries.c.run_id == runs.c.id) & (entries.c.version == totals.c.version))
        .where(runs.c.id.in_(ids))
    )
    with database.read() as sql:
        rows, steps, losses = sql.execute(query).all(), _last_steps(sql, ids), _last_losses(sql, ids)
    return [
        {
            "name": row.name,
            "state": state_of(row, lease_secs),
            "heartbeat_at": row.heartbeat_at,
            "step": steps.get(row.id, row.step),
            "loss": losses.get(row.id),
            "version": row.version,
            "saved_at": row.created_at,
            "logical_bytes": int(row.logical_bytes or 0),
        }
        for row in rows
    ]


def stored_bytes(
    database: Database, project: ProjectKey, names: Collection[str] | None = None
) -> dict[str, int]:
    """What each run stores, by name. This reads every hold, so it is a request of its own."""
    named = (
        sa.select(entries.c.run_id, holds.c.digest)
        .join_from(entries, uploads, uploads.c.entry_id == entries.c.id)
        .join(holds)
        .where(entries.c.run_id.in_(living(project, names)))
        .distinct()
        .cte()
    )
    chosen = (objects.c.project_id == project.id) & objects.c.chosen.is_not(None)
    base = sa.select(objects.c.base).where(chosen, objects.c.digest == named.c.digest).scalar_subquery()
    needed = sa.select(named).union(sa.select(named.c.run_id, base)).subquery()
    size = sa.select(objects.c.size).where(chosen, objects.c.digest == needed.c.digest).scalar_subquery()
    query = (
        sa.select(runs.c.name, sa.func.sum(size))
        .join_from(needed, runs, runs.c.id == needed.c.run_id)
        .group_by(runs.c.name)
    )
    with database.read() as sql:
        return {name: int(total or 0) for name, total in sql.execute(query)}


def living(project: ProjectKey, names: Collection[str] | None = None) -> sa.Select[Any]:
    own = runs.alias()
    named = own.c.name.is_not(None) if names is None else own.c.name.in_(names)
    return sa.select(own.c.id).where(own.c.project_id == project.id, named)


def _in_history(table: sa.FromClause) -> sa.ColumnElement[bool]:
    own = (table.c.run_id == attempts.c.run_id) & (table.c.attempt == attempts.c.number)
    return own & (table.c.first_step <= attempts.c.last_step)


def _last_steps(sql: sa.Connection, ids: _Ids) -> dict[int, int]:
    query = (
        sa.select(attempts.c.run_id, sa.func.max(REACH))
        .join(blocks, _in_history(blocks))
        .where(attempts.c.run_id.in_(ids))
        .group_by(attempts.c.run_id)
    )
    return {row[0]: row[1] for row in sql.execute(query)}


def _last_losses(sql: sa.Connection, ids: _Ids) -> dict[int, float | str]:
    """That of a run's step records, or else the training loss among its metrics."""
    losses = _last_values(sql, ids, STEPS, points.LOSS)
    named = sa.select(blocks.c.series).distinct().where(blocks.c.run_id.in_(ids))
    chosen = training_losses(sql, ids, sql.scalars(named.where(blocks.c.series.icontains("loss"))).all())
    for name in set(chosen.values()):
        found = _last_values(sql, ids, name, 0)
        losses = {run_id: value for run_id, value in found.items() if chosen.get(run_id) == name} | losses
    return losses


def _last_values(sql: sa.Connection, ids: _Ids, name: str, index: int) -> dict[int, float | str]:
    last: dict[int, float | str | None] = {}
    row = row_type(name)
    for run_id, until, data in sql.execute(_tails(ids, name, _TAIL_POINTS * row.itemsize)):
        last[run_id] = _last_of(data, name, index, until)
    found = {run_id: value for run_id, value in last.items() if value is not None}
    for batch in batches(sorted(last.keys() - found.keys())):
        # The value is seldom logged, if at all.
        for run_id, some in extremes(sql, batch, name, index).items():
            if len(values := points.column(some, index)[1]):
                found[run_id] = wire.number(values[-1])
    return found


def _last_of(data: bytes, name: str, index: int, until: int) -> float | str | None:
    steps, values = points.column(np.frombuffer(data, row_type(name)), index)
    return wire.number(values[-1]) if len(values := values[steps <= until]) else None


def _tails(ids: _Ids, name: str, size: int) -> sa.Executable:
    """The end of what each attempt has in the history of a series, oldest attempt first."""
    other = blocks.alias()
    last = sa.select(sa.func.max(other.c.first_step)).where(_in_history(other), other.c.series == name)
    length = sa.func.length(blocks.c.points)
    # A block that a later attempt has cut comes whole, since the cut may lie anywhere in it.
    start = sa.case(((blocks.c.last_step <= attempts.c.last_step) & (length > size), length - size), else_=0)
    tail = sa.func.substr(blocks.c.points, start + 1, type_=sa.LargeBinary)
    own = (blocks.c.run_id == attempts.c.run_id) & (blocks.c.attempt == attempts.c.number)
    return (
        sa.select(attempts.c.run_id, attempts.c.last_step, tail)
        .join_from(attempts, blocks, own & (blocks.c.series == name))
        .where(attempts.c.run_id.in_(ids), blocks.c.first_step == last.scalar_subquery())
        .order_by(attempts.c.number)
    )
