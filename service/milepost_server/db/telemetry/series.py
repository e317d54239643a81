"""Series in SQL: sorted blocks of packed points, each with its own extremes beside it.

A chart of a long run reads only the extremes, and a step logged twice is stored once.
"""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from milepost_core.analysis import losses, thinning
from milepost_core.analysis.points import FIELDS, LOSS, METRIC_ROW, STEP_ROW, Points, column, given, in_order
from milepost_core.protocol.errors import TooLarge
from milepost_core.protocol.fields import MAX_INT
from milepost_server.db.catalog import runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.search import staleness
from milepost_server.db.tables import attempts, blocks, entries
from milepost_server.db.telemetry import repeats

# The series of StepRecords. Every other series is a metric, and those have names.
STEPS = ""
MAX_METRICS = 50_000

# The last step of a block that is in the run's history.
REACH = sa.case((blocks.c.last_step > attempts.c.last_step, attempts.c.last_step), else_=blocks.c.last_step)

_BLOCK_POINTS = 1024
# About how many extremes a block offers a chart, at the least.
_EXTREMES_PER_BLOCK = 4

# Every batch of telemetry runs these, and building a statement costs more than running it.
_OF_SERIES = [blocks.c[name] == sa.bindparam(name) for name in ("run_id", "series", "attempt")]
_STARTS = sa.select(blocks.c.first_step).where(*_OF_SERIES)
_FIRST_START = _STARTS.order_by(blocks.c.first_step).limit(1)
_FLOOR = (
    _STARTS.where(blocks.c.first_step <= sa.bindparam("first")).order_by(blocks.c.first_step.desc()).limit(1)
)
_NEAR_STARTS = _STARTS.where(
    blocks.c.first_step.between(sa.func.coalesce(_FLOOR.scalar_subquery(), 0), sa.bindparam("last"))
)
_TAKE_BLOCK = (
    sa.delete(blocks)
    .where(*_OF_SERIES, blocks.c.first_step == sa.bindparam("first"))
    .returning(blocks.c.points, blocks.c.uncopied_from)
)
_RESUMED_AT = sa.select(attempts.c.from_step).where(
    attempts.c.run_id == sa.bindparam("run_id"), attempts.c.number == sa.bindparam("attempt")
)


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
        resumed_at = sql.scalar(_RESUMED_AT, {"run_id": run.id, "attempt": attempt}) if attempt > 1 else None
        may_be_new = False
        for name, points in batch.items():
            if len(points):
                is_new = _add(sql, run, name, attempt, in_order(points), resumed_at or 0)
                may_be_new |= is_new and name != STEPS
        if may_be_new and len(metric_names(sql, run)) > MAX_METRICS:
            raise TooLarge(f"{run} would have over {MAX_METRICS:,} metrics; does a name hold the step?")
        note_change(sql, run.project.id, run.id, [name for name, points in batch.items() if len(points)])
        _wake_retention(sql, run, batch)


def _add(sql: sa.Connection, run: RunKey, name: str, attempt: int, points: Points, resumed_at: int) -> bool:
    """Store points, and note any values that they replace. True if the attempt had none of this series."""
    key = {"run_id": run.id, "series": name, "attempt": attempt}
    first, last = points["step"][[0, -1]].tolist()
    # Before the step that the attempt resumed from, its points hide those of earlier attempts.
    hidden = (
        repeats.changed_steps(read(sql, run, name, View(first, min(last, resumed_at - 1))), points)
        if first < resumed_at
        else []
    )
    is_new, replaced = _merge(sql, key, points)
    if changed := hidden + replaced:
        repeats.note(sql, key, changed, last, max(last_step(sql, run, name) or 0, last))
    return is_new


def note_change(sql: sa.Connection, project_id: int, run_id: int, names: Collection[str]) -> None:
    """These series have new points, so what has been worked out from them is out of date."""
    staleness.touch(
        sql, project_id, run_id, {each for name in names for each in ([name] if name else FIELDS)}
    )
    if any(name == STEPS or losses.is_training_loss(name) for name in names):
        staleness.touch_verdict(sql, run_id)


def restore(sql: sa.Connection, run_id: int, name: str, attempt: int, data: bytes) -> None:
    """Add points that come from the store's copy."""
    points = np.frombuffer(data, row_type(name))
    _merge(sql, {"run_id": run_id, "series": name, "attempt": attempt}, in_order(points), is_copied=True)


def row_type(name: str) -> np.dtype[np.void]:
    return STEP_ROW if name == STEPS else METRIC_ROW


def read(sql: sa.Connection, run: RunKey, name: str, view: View = _EVERYTHING) -> Points:
    return _join(name, view, sql.execute(_select(run, name, view, blocks.c.points)).all())


def judged(sql: sa.Connection, run: RunKey) -> str:
    """The series that the rule for divergence reads: the step records, or without any the training loss."""
    if last_step(sql, run, STEPS) is not None:
        return STEPS
    return training_losses(sql, [run.id], metric_names(sql, run)).get(run.id, STEPS)


def training_losses(sql: sa.Connection, run_ids: Any, names: Iterable[str]) -> dict[int, str]:
    """For each of these runs, which of these metrics is its training loss, if any is."""
    sizes: dict[int, dict[str, int]] = defaultdict(dict)
    query = (
        sa.select(blocks.c.run_id, blocks.c.series, sa.func.sum(sa.func.length(blocks.c.points)))
        .select_from(_BLOCKS)
        .where(blocks.c.run_id.in_(run_ids), blocks.c.first_step <= attempts.c.last_step)
        .group_by(blocks.c.run_id, blocks.c.series)
    )
    for batch in batches(list(filter(losses.is_training_loss, names))):
        for run_id, name, size in sql.execute(query.where(blocks.c.series.in_(batch))):
            sizes[run_id][name] = size
    return {run_id: name for run_id, own in sizes.items() if (name := losses.pick(own))}


def block_starts(sql: sa.Connection, run: RunKey, name: str, last_step: int) -> list[int]:
    """Where each block of a series in the history begins, up to that step. It reads only the index."""
    query = _select(run, name, View(0, last_step)).with_only_columns(blocks.c.first_step).order_by(None)
    return sorted(set(sql.scalars(query)))


def read_blocks(sql: sa.Connection, run: RunKey, name: str, starts: Sequence[int]) -> Points:
    """As step records, even if the series is a loss among the metrics."""
    query = _select(run, name, _EVERYTHING, blocks.c.points).where(blocks.c.first_step.in_(starts))
    return _as_records(_join(name, _EVERYTHING, sql.execute(query).all()))


def first_broken_step(sql: sa.Connection, run: RunKey, name: str) -> int:
    """The first step in the history whose loss is not finite, or else the highest that there can be."""
    for view in _marked_records(sql, run) if name == STEPS else _marked_values(sql, run, name):
        # A later attempt may have logged those steps again.
        if (step := _broken_step(_as_records(read(sql, run, name, view)))) is not None:
            return step
    return MAX_INT


def _marked_values(sql: sa.Connection, run: RunKey, name: str) -> list[View]:
    """A metric's blocks have no mark, but their extremes include any value that is not finite."""
    rows = sql.execute(
        _select(run, name, _EVERYTHING, blocks.c.first_step, blocks.c.last_step, blocks.c.extremes)
    ).all()
    extremes = np.frombuffer(b"".join(row.extremes for row in rows), METRIC_ROW)
    owners = np.repeat(np.arange(len(rows)), [len(row.extremes) // METRIC_ROW.itemsize for row in rows])
    marked = np.unique(owners[~np.isfinite(extremes["values"][:, 0])])
    return [View(*span) for span in sorted((rows[at].first_step, rows[at].last_step) for at in marked)]


def _marked_records(sql: sa.Connection, run: RunKey) -> Iterator[View]:
    marked = (
        sa.select(blocks.c.broken_step, blocks.c.last_step)
        .select_from(_BLOCKS)
        .where(
            blocks.c.run_id == run.id,
            blocks.c.broken_step >= 0,
            blocks.c.broken_step + 0 <= attempts.c.last_step,
        )
    )
    after = -1
    while row := sql.execute(
        marked.where(blocks.c.broken_step > after).order_by(blocks.c.broken_step).limit(1)
    ).first():
        yield View(*row)
        after = row.broken_step


def most_points(database: Database, run: RunKey, name: str) -> int:
    """An upper bound on the length of a series."""
    with database.read() as sql:
        count = sa.select(sa.func.count()).select_from(blocks).filter_by(run_id=run.id, series=name)
        return _BLOCK_POINTS * sql.execute(count).scalar_one()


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


def extremes(sql: sa.Connection, run_ids: Sequence[int], name: str, field: int = 0) -> dict[int, Points]:
    """For each of these runs that has the series: points with the field's last, lowest and highest values."""
    query = (
        sa.select(attempts.c.last_step, *blocks.c["extremes", "attempt", "first_step", "last_step", "run_id"])
        .select_from(_BLOCKS)
        .where(
            blocks.c.run_id.in_(run_ids), blocks.c.series == name, blocks.c.first_step <= attempts.c.last_step
        )
    )
    of_runs: dict[int, list[Any]] = defaultdict(list)
    for row in sql.execute(query.order_by(*blocks.c["run_id", "attempt", "first_step"])):
        of_runs[row.run_id].append(row)
    for rows in of_runs.values():
        partial = set(_partial(rows, _EVERYTHING))
        # A step record may lack the field, and the last that has it may lie anywhere in its block.
        for index in reversed(range(len(rows))):
            has_field = given(np.frombuffer(rows[index].extremes, row_type(name))["values"][:, field])
            if has_field.any() and index not in partial:
                partial.update([] if has_field[-1] else [index])
                break
        for index in partial:
            key = {part: getattr(rows[index], part) for part in ("run_id", "attempt", "first_step")}
            data = sql.scalar(sa.select(blocks.c.points).filter_by(series=name, **key))
            rows[index] = rows[index][0], data
    return {run_id: _join(name, _EVERYTHING, rows) for run_id, rows in of_runs.items()}


def values_at(
    sql: sa.Connection, name: str, steps: Mapping[int, Sequence[int]]
) -> dict[int, dict[int, float]]:
    """A metric's values in each run's history at these steps, which are entries'. It reads no other block."""
    start = _start_of_block(name, entries.c.step).label("first_step")
    covering = (
        sa.select(*attempts.c["run_id", "number", "last_step"], start)
        .join_from(attempts, entries, entries.c.run_id == attempts.c.run_id)
        .where(attempts.c.run_id.in_(steps), attempts.c.last_step >= 0)
        .distinct()
        .subquery()
    )
    own = blocks.c.run_id == covering.c.run_id, blocks.c.attempt == covering.c.number, blocks.c.series == name
    data = (
        sa.select(blocks.c.points).where(*own, blocks.c.first_step == covering.c.first_step).scalar_subquery()
    )
    query = sa.select(covering.c.last_step, data, covering.c.run_id).where(covering.c.first_step.is_not(None))
    rows = sql.execute(query.order_by(*covering.c["run_id", "number", "first_step"])) if steps else ()
    found = {}
    for run_id, own_rows in itertools.groupby(rows, lambda row: row.run_id):
        points = _join(name, _EVERYTHING, list(own_rows))
        points = points[np.isin(points["step"], steps[run_id])]
        found[run_id] = dict(zip(points["step"].tolist(), points["values"][:, 0].tolist(), strict=True))
    return found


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
    own = (blocks.c.run_id == attempts.c.run_id, blocks.c.attempt == attempts.c.number)
    ends = sa.select(blocks.c.last_step).where(*own, blocks.c.first_step <= attempts.c.last_step).limit(1)
    # Each order is that of an index, so that one block of each attempt is looked at.
    if name is None:
        ends = ends.order_by(blocks.c.last_step.desc())
    else:
        ends = ends.where(blocks.c.series == name).order_by(blocks.c.first_step.desc())
    query = sa.select(attempts.c.last_step, ends.scalar_subquery()).where(
        attempts.c.run_id == run.id, attempts.c.last_step >= 0
    )
    return max((min(until, end) for until, end in sql.execute(query) if end is not None), default=None)


def metric_names(sql: sa.Connection, run: RunKey) -> list[str]:
    """It skips through the index from name to name, however many blocks each has."""

    def after(name: Any) -> sa.ScalarSelect[Any]:
        return (
            sa.select(sa.func.min(blocks.c.series))
            .where(blocks.c.run_id == run.id, blocks.c.series > name)
            .scalar_subquery()
        )

    names = sa.select(after(STEPS).label("name")).cte(recursive=True)
    names = names.union_all(sa.select(after(names.c.name)).where(names.c.name.is_not(None)))
    return sorted(filter(None, sql.scalars(sa.select(names.c.name))))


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


def _select(run: RunKey, name: str, view: View, *columns: Any) -> sa.Select[Any]:
    """For each block in view, oldest attempt first: the last step that counts of it, then the columns."""
    until = attempts.c.last_step if view.attempt is None else sa.literal(MAX_INT, sa.BigInteger)
    query = (
        sa.select(until.label("until"), *columns)
        .select_from(_BLOCKS)
        .where(blocks.c.run_id == run.id, blocks.c.series == name, blocks.c.first_step <= until)
        .where(blocks.c.first_step <= view.last_step)
        .order_by(blocks.c.attempt, blocks.c.first_step)
    )
    if view.first_step:
        floor = sa.func.coalesce(_start_of_block(name, view.first_step), 0)
        query = query.where(blocks.c.first_step >= floor, blocks.c.last_step >= view.first_step)
    return query if view.attempt is None else query.where(blocks.c.attempt == view.attempt)


def _start_of_block(name: str, step: Any) -> sa.ScalarSelect[Any]:
    """For the attempt of the enclosing query: where the last block begins that starts at or before a step."""
    own = blocks.alias()
    mine = own.c.run_id == attempts.c.run_id, own.c.attempt == attempts.c.number, own.c.series == name
    return (
        sa.select(sa.func.max(own.c.first_step))
        .where(*mine, own.c.first_step <= step)
        .correlate_except(own)
        .scalar_subquery()
    )


def _join(name: str, view: View, rows: Sequence[Any]) -> Points:
    """Rows that begin with `until` and packed points, as one series. Later attempts win a step."""
    points = np.frombuffer(b"".join(row[1] for row in rows), row_type(name))
    until = np.repeat(
        np.array([row[0] for row in rows], np.int64), [len(row[1]) // points.itemsize for row in rows]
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


def _merge(
    sql: sa.Connection, series: dict[str, Any], points: Points, is_copied: bool = False
) -> tuple[bool, list[int]]:
    """Each new point joins the last block that starts at or before it, or else the first.

    Only those blocks are rewritten. Returns whether the series had none, and the steps whose values changed.
    """
    steps = points["step"]
    near = sql.scalars(_NEAR_STARTS, series | {"first": int(steps[0]), "last": int(steps[-1])})
    firsts = sorted(near) or list(sql.scalars(_FIRST_START, series))
    groups = np.split(points, np.searchsorted(steps, firsts[1:]))
    rows, changed = [], []
    for first, group in zip(firsts or [None], groups, strict=True):
        if not len(group):
            continue
        uncopied = [] if is_copied else [int(group["step"][0])]
        if first is not None:
            data, since = sql.execute(_TAKE_BLOCK, series | {"first": first}).one()
            old = np.frombuffer(data, points.dtype)
            uncopied += [] if since is None else [since]
            appending = group["step"][0] > old["step"][-1]
            changed += [] if appending else repeats.changed_steps(old, group)
            group = in_order(np.concatenate([old, group]))
        # Appending fills each block. An insertion splits one evenly, so that the next finds room.
        if first is None or appending:
            parts = np.split(group, range(_BLOCK_POINTS, len(group), _BLOCK_POINTS))
        else:
            parts = np.array_split(group, -(-len(group) // _BLOCK_POINTS))
        rows += [_block(part, min(uncopied, default=None)) | series for part in parts]
    sql.execute(sa.insert(blocks), rows)
    return not firsts, changed


def _as_records(points: Points) -> Points:
    return points if points.dtype == STEP_ROW else losses.as_records(points)


def _broken_step(points: Points) -> int | None:
    steps, values = column(points, LOSS)
    return next(iter(steps[~np.isfinite(values)].tolist()), None)


def _block(points: Points, uncopied_from: int | None) -> dict[str, Any]:
    return {
        "first_step": int(points["step"][0]),
        "last_step": int(points["step"][-1]),
        "extremes": thinning.extremes(points).tobytes(),
        "points": points.tobytes(),
        "broken_step": _broken_step(points) if points.dtype == STEP_ROW else None,
        "uncopied_from": uncopied_from
        if uncopied_from is not None and uncopied_from <= points["step"][-1]
        else None,
        "stamp": secrets.randbits(62),
    }
