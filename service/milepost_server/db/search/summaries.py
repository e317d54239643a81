"""Each run's last, lowest and highest value of each metric, and those of its best checkpoints.

A metric's values are those in the run's history: the logged ones, its checkpoints' own and, for `loss` and
the gradient norms, its step records'. Writers only mark a summary stale. A query brings up to date those
that it is about, so logging stays cheap and answers are exact.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from milepost_core.analysis import points
from milepost_core.protocol.catalog import MetricSummary
from milepost_server.db import tables
from milepost_server.db.catalog import scores
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.tables import summaries
from milepost_server.db.telemetry import series

_RUNS_AT_A_TIME = 100
_entries, _scores = tables.entries.c, tables.scores.c
_STALE = (
    sa.select(summaries.c.run_id, summaries.c.stale, tables.runs.c.name)
    .join(tables.runs)
    .where(summaries.c.stale > 0)
)
# Not one that another process has brought up to date meanwhile, perhaps from later data.
_STORE = (
    sa.update(summaries)
    .where(summaries.c.run_id == sa.bindparam("owner"), summaries.c.metric == sa.bindparam("own_metric"))
    .where(summaries.c.stale.is_not(None))
    .values(stale=sa.func.nullif(summaries.c.stale, sa.bindparam("seen", type_=sa.BigInteger)))
)


def catch_up(
    database: Database, project: ProjectKey, metric: str, run_ids: Sequence[int] | None = None
) -> None:
    query = _STALE.where(summaries.c.project_id == project.id, summaries.c.metric == metric)
    with database.glance() as sql:
        stale = sorted(row for row in sql.execute(query).all() if run_ids is None or row.run_id in run_ids)
    for batch in batches(stale, _RUNS_AT_A_TIME):
        with database.read() as sql:
            rows = list(_measure(sql, project, metric, batch))
        with database.write() as sql:
            sql.execute(_STORE, rows)


def of_runs(
    sql: sa.Connection, run_ids: Sequence[int], metrics: Sequence[str]
) -> dict[int, dict[str, MetricSummary]]:
    found: dict[int, dict[str, MetricSummary]] = defaultdict(dict)
    query = sa.select(summaries).where(summaries.c.run_id.in_(run_ids), summaries.c.metric.in_(metrics))
    for row in sql.execute(query.where(summaries.c.has_values)) if metrics else ():
        values = (math.nan if each is None else each for each in (row.last, row.min, row.max))
        found[row.run_id][row.metric] = MetricSummary(*values)
    return found


def names(sql: sa.Connection, project: ProjectKey) -> Iterator[str]:
    """The metrics that the project's runs have had. It skips through the index from name to name."""
    name: str | None = ""
    following = sa.select(sa.func.min(summaries.c.metric)).filter_by(project_id=project.id)
    while name := sql.scalar(following.where(summaries.c.metric > name)):
        yield name


def _measure(
    sql: sa.Connection, project: ProjectKey, metric: str, stale: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    ids = [row.run_id for row in stale]
    # Each value as its step, the rank of its source where steps are equal, and itself.
    values: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
    logged = series.extremes(sql, ids, metric)
    sources = [(logged, 0)]
    if metric in points.FIELDS:
        sources.insert(0, (series.extremes(sql, ids, series.STEPS), points.FIELDS.index(metric)))
    for rank, (of_runs, index) in enumerate(sources):
        for run_id, found in of_runs.items():
            steps, numbers = points.column(found, index)
            values[run_id] += zip(steps.tolist(), [rank] * len(steps), numbers.tolist(), strict=True)
    saved: dict[int, list[float]] = defaultdict(list)
    unscored: dict[int, list[int]] = defaultdict(list)
    own = (_scores.entry_id == _entries.id) & (_scores.metric == metric)
    history = sa.select(*_entries["run_id", "id", "version", "position"], _scores.value).outerjoin(
        tables.scores, own
    )
    for row in sql.execute(history.where(_entries.run_id.in_(ids), _entries.superseded_at.is_(None))):
        if row.value is None:
            unscored[row.run_id].append(row.id)
        else:
            saved[row.run_id].append(row.value)
            values[row.run_id].append((row.position or 0, len(sources) + row.version, row.value))
    for run_id, stamp, name in stale:
        if run_id in unscored and run_id in logged and name is not None:
            at_steps = scores.logged(sql, RunKey(run_id, name, project), metric)
            saved[run_id] += [at_steps[each] for each in unscored[run_id] if each in at_steps]
        every = [value for _, _, value in sorted(values[run_id])]
        numbers_only = [value for value in every if not np.isnan(value)]
        yield {
            "owner": run_id,
            "own_metric": metric,
            "seen": stamp,
            "has_values": bool(every),
            "last": every[-1] if every and not np.isnan(every[-1]) else None,
            "min": min(numbers_only, default=None),
            "max": max(numbers_only, default=None),
            "saved_min": min(saved[run_id], default=None),
            "saved_max": max(saved[run_id], default=None),
        }
