"""Series in SQL: sorted blocks of packed points, each with its own extremes beside it.

A chart of a long run reads only the extremes, and a step logged twice is stored once.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from milepost_core.analysis import thinning
from milepost_core.analysis.points import METRIC_ROW, STEP_ROW, Points, in_order
from milepost_core.protocol.errors import TooLarge
from milepost_core.protocol.fields import MAX_INT
from milepost_server.db.catalog import runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.tables import attempts, blocks, entries

# The series of StepRecords. Every other series is a metric, and those have names.
STEPS = ""
MAX_METRICS = 50_000

# The last step of a block that is in the run's history.
REACH = sa.case((blocks.c.last_step > attempts.c.last_step, attempts.c.last_step), else_=blocks.c.last_step)

_BLOCK_POINTS = 1024
# About how many extremes a block offers a chart, at the least.
_EXTREMES_PER_BLOCK = 4


@dataclass(frozen=True)
class View:
    """Which points to read: the run's history, or else all that one attempt wrote; within these steps."""

    first_step: int = 0
    last_step: int = MAX_INT
    attempt: int | None = None


_EVERYTHING = View()
_BLOCKS = blocks.join(
    attempts, (attempts.c.run_id == blocks.c.run_id) & (attempts.c.number == blocks.c.attempt)
)


def write(database: Database, run: RunKey, attempt: int | None, batch: Mapping[str, Points]) -> None:
    """Add points to series. One for a step that the attempt already has replaces it."""
    with database.write() as sql:
        attempt = runs.note_write(sql, run, attempt)
        may_be_new = False
        for name, points in batch.items():
            if len(points):
                is_new = _merge(sql, {"run_id": run.id, "series": name, "attempt": attempt}, in_order(points))
                may_be_new |= is_new and name != STEPS
        if may_be_new and _count_metrics(sql, run) > MAX_METRICS:
            raise TooLarge(f"{run} would have over {MAX_METRICS:,} metrics; does a name hold the step?")
        _wake_retention(sql, run, batch)


def read(sql: sa.Connection, run: RunKey, name: str, view: View = _EVERYTHING) -> Points:
    return _join(name, view, sql.execute(_select(run, name, view, blocks.c.points)).all())


def read_page(
    database: Database, run: RunKey, name: str, view: View, limit: int
) -> tuple[Points, int | None]:
    """The first points of a view, and the step from which more may follow."""
    with database.read() as sql:
        later = _select(run, name, view, blocks.c.first_step).where(blocks.c.first_step > view.first_step)
        beyond = sql.execute(
            later.order_by(None).order_by(blocks.c.first_step).offset(2 * limit // _BLOCK_POINTS + 1).limit(1)
        ).first()
        following: int | None = beyond.first_step if beyond else None
        last_step = view.last_step if following is None else following - 1
        points = read(sql, run, name, View(view.first_step, last_step, view.attempt))
    return points[:limit], int(points["step"][limit]) if len(points) > limit else following


def read_thinned(database: Database, run: RunKey, name: str, view: View, limit: int) -> Points:
    with database.read() as sql:
        query = _select(
            run, name, view, blocks.c.extremes, blocks.c.attempt, blocks.c.first_step, blocks.c.last_step
        )
        rows: list[Any] = list(sql.execute(query))
        if len(rows) * _EXTREMES_PER_BLOCK <= limit:
            return thinning.thin(read(sql, run, name, view), limit)
        # Extremes will not do for a block that is only partly in view, or that a later attempt overwrites.
        keys = {(rows[index].attempt, rows[index].first_step): index for index in _partial(rows, view)}
        whole = _select(run, name, view, blocks.c.points, blocks.c.attempt, blocks.c.first_step)
        for row in sql.execute(whole.where(blocks.c.first_step.in_({first_step for _, first_step in keys}))):
            if (row.attempt, row.first_step) in keys:
                rows[keys[row.attempt, row.first_step]] = row
    return thinning.thin(_join(name, view, rows), limit)


def values_at(sql: sa.Connection, run: RunKey, name: str, steps: Sequence[int]) -> dict[int, float]:
    """A metric's values in the history at these steps, which are entries' steps. It reads no other block."""
    if not steps:
        return {}
    covers = sa.exists().where(
        entries.c.run_id == run.id, entries.c.step.between(blocks.c.first_step, blocks.c.last_step)
    )
    view = View(min(steps), max(steps))
    points = _join(name, view, sql.execute(_select(run, name, view, blocks.c.points).where(covers)).all())
    points = points[np.isin(points["step"], steps)]
    return dict(zip(points["step"].tolist(), points["values"][:, 0].tolist(), strict=True))


def move_later_attempts(sql: sa.Connection, run: RunKey, attempt: int) -> None:
    """Move what later attempts have in the history into this one."""
    later = (blocks.c.run_id == run.id, blocks.c.attempt > attempt)
    for name in sql.scalars(sa.select(blocks.c.series).where(*later).distinct()).all():
        rows = sql.execute(_select(run, name, _EVERYTHING, blocks.c.points).where(*later)).all()
        if len(points := _join(name, _EVERYTHING, rows)):
            _merge(sql, {"run_id": run.id, "series": name, "attempt": attempt}, points)
    whole = sa.select(attempts.c.number).filter_by(run_id=run.id, last_step=MAX_INT)
    sql.execute(sa.delete(blocks).where(*later, blocks.c.attempt.in_(whole)))


def last_step(sql: sa.Connection, run: RunKey, name: str | None = None) -> int | None:
    """How far the history reaches, in one series or in any."""
    query = sa.select(sa.func.max(REACH)).select_from(_BLOCKS)
    query = query if name is None else query.where(blocks.c.series == name)
    step: int | None = sql.scalar(
        query.where(blocks.c.run_id == run.id, blocks.c.first_step <= attempts.c.last_step)
    )
    return step


def metric_names(sql: sa.Connection, run: RunKey) -> list[str]:
    return sorted(set(sql.scalars(sa.select(blocks.c.series).filter_by(run_id=run.id).distinct())) - {STEPS})


def list_metrics(database: Database, run: RunKey) -> list[str]:
    with database.read() as sql:
        return metric_names(sql, run)


def _wake_retention(sql: sa.Connection, run: RunKey, batch: Mapping[str, Points]) -> None:
    """A value that comes after its checkpoint was saved may be the one that retention is waiting for."""
    rules = runs.row(sql, run).retention if batch.keys() - {STEPS} else {}
    if rules.get("keep_best") and rules["metric"] in batch and len(steps := batch[rules["metric"]]["step"]):
        waiting = sa.select(entries.c.id).filter_by(run_id=run.id, logged_metrics={})
        if sql.scalar(waiting.where(entries.c.step.between(int(steps.min()), int(steps.max()))).limit(1)):
            runs.update(sql, run, retention_due_at=time.time())


def _count_metrics(sql: sa.Connection, run: RunKey) -> int:
    count = sa.select(sa.func.count(blocks.c.series.distinct()))
    return sql.execute(count.where(blocks.c.run_id == run.id, blocks.c.series != STEPS)).scalar_one()


def _select(run: RunKey, name: str, view: View, *columns: Any) -> sa.Select[Any]:
    """For each block in view, oldest attempt first: the last step that counts of it, then the columns."""
    until = attempts.c.last_step if view.attempt is None else sa.literal(MAX_INT, sa.BigInteger)
    query = (
        sa.select(until.label("until"), *columns)
        .select_from(_BLOCKS)
        .where(blocks.c.run_id == run.id, blocks.c.series == name, blocks.c.first_step <= until)
        .where(blocks.c.first_step <= view.last_step, blocks.c.last_step >= view.first_step)
        .order_by(blocks.c.attempt, blocks.c.first_step)
    )
    return query if view.attempt is None else query.where(blocks.c.attempt == view.attempt)


def _join(name: str, view: View, rows: Sequence[Any]) -> Points:
    """Rows that begin with `until` and packed points, as one series. Later attempts win a step."""
    row_type = STEP_ROW if name == STEPS else METRIC_ROW
    points = np.frombuffer(b"".join(row[1] for row in rows), row_type)
    until = np.repeat(
        np.array([row[0] for row in rows], np.int64), [len(row[1]) // row_type.itemsize for row in rows]
    )
    steps = points["step"]
    wanted = (steps >= view.first_step) & (steps <= np.minimum(until, view.last_step))
    return in_order(points if wanted.all() else points[wanted])


def _partial(rows: Sequence[Any], view: View) -> list[int]:
    until, first, last = np.array([(row[0], row[3], row[4]) for row in rows], np.int64).T
    cut = (first < view.first_step) | (last > np.minimum(until, view.last_step))
    order = np.argsort(first, kind="stable")
    first, last = first[order], np.minimum(last, until)[order]
    cut[order[1:]] |= first[1:] <= np.maximum.accumulate(last)[:-1]
    cut[order[:-1]] |= last[:-1] >= first[1:]
    indexes: list[int] = np.flatnonzero(cut).tolist()
    return indexes


def _merge(sql: sa.Connection, series: dict[str, Any], points: Points) -> bool:
    """Each new point joins the last block that starts at or before it, or else the first.

    Only those blocks are rewritten. True if the series had none.
    """
    steps = points["step"]
    starts = sa.select(blocks.c.first_step).filter_by(**series)
    floor = starts.where(blocks.c.first_step <= int(steps[0])).order_by(blocks.c.first_step.desc()).limit(1)
    near = starts.where(
        blocks.c.first_step.between(sa.func.coalesce(floor.scalar_subquery(), 0), int(steps[-1]))
    )
    firsts = sorted(sql.scalars(near)) or list(sql.scalars(starts.order_by(blocks.c.first_step).limit(1)))
    groups = np.split(points, np.searchsorted(steps, firsts[1:]))
    rows = []
    for first, group in zip(firsts or [None], groups, strict=True):
        if not len(group):
            continue
        if first is not None:
            taken = sa.delete(blocks).filter_by(first_step=first, **series).returning(blocks.c.points)
            old = np.frombuffer(sql.execute(taken).scalar_one(), points.dtype)
            appending = group["step"][0] > old["step"][-1]
            group = in_order(np.concatenate([old, group]))
        # Appending fills each block. An insertion splits one evenly, so that the next finds room.
        if first is None or appending:
            parts = np.split(group, range(_BLOCK_POINTS, len(group), _BLOCK_POINTS))
        else:
            parts = np.array_split(group, -(-len(group) // _BLOCK_POINTS))
        rows += [_block(part) | series for part in parts]
    sql.execute(sa.insert(blocks), rows)
    return not firsts


def _block(points: Points) -> dict[str, Any]:
    return {
        "first_step": int(points["step"][0]),
        "last_step": int(points["step"][-1]),
        "extremes": thinning.extremes(points).tobytes(),
        "points": points.tobytes(),
    }
