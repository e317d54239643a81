"""Which checkpoints are safe to go back to, and which are damaged."""

import bisect
import functools
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from milepost_core.analysis import divergence
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.tables import entries, runs
from milepost_server.db.telemetry import series

_TAIL_BLOCKS, _SAMPLE_BLOCKS, _ROUNDS = 16, 32, 8


def diverged_at(sql: sa.Connection, run: RunKey, suspected: bool = False) -> int | None:
    """The step at which the run's history diverged, if it did. It reads a bounded number of blocks.

    Of a long history it takes the end, and an even sample of the rest. If the divergence falls into a gap
    of the sample, it samples that gap more closely, until it has the steps around the onset.
    """
    name = series.judged(sql, run)
    firsts = series.block_starts(sql, run, name, series.first_broken_step(sql, run, name))
    tail = max(len(firsts) - _TAIL_BLOCKS, 0)
    picked = _spread(0, tail, _SAMPLE_BLOCKS) | set(range(tail, len(firsts)))
    for _ in range(_ROUNDS):
        order = sorted(picked)
        starts = [firsts[at] for at in order]
        weigh = functools.partial(_weigh, starts, order) if len(order) < len(firsts) else None
        found = divergence.find(series.read_blocks(sql, run, name, starts), suspected=suspected, weigh=weigh)
        if found is None:
            return None
        # The blocks on either side of the onset, and all that lie between them.
        place = bisect.bisect_right(order, found.step, key=firsts.__getitem__)
        near = order[max(place - 2, 0) : place + 1]
        if not (closer := _spread(near[0], near[-1], _SAMPLE_BLOCKS // 2) - picked):
            break
        picked |= closer
    return found.step if found else None


def _weigh(starts: list[int], order: list[int], steps: NDArray[np.int64]) -> NDArray[Any]:
    """A block of the sample stands for itself, and for half of the gap on either side."""
    weights: NDArray[Any] = np.gradient(order)[np.searchsorted(starts, steps, "right") - 1]
    return weights


def _spread(start: int, stop: int, count: int) -> set[int]:
    return {start + (stop - start) * each // count for each in range(count)} if stop > start else set()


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
