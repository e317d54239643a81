"""Each run's last, lowest and highest value of each metric, and those of its best checkpoints.

A metric's values are those in the run's history: the logged ones, its checkpoints' own and, for `loss` and
the gradient norms, its step records'. Writers only mark a summary stale. A query brings up to date those
that it is about, so logging stays cheap and answers are exact.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.analysis import points
from milepost_core.protocol.catalog import MetricSummary
from milepost_server.db import tables
from milepost_server.db.catalog import scores
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database
from milepost_server.db.paging import batches
from milepost_server.db.tables import summaries
from milepost_server.db.telemetry import series

_RUNS_AT_A_TIME, _A_ROUND = 100, 1000
_entries, _scores = tables.entries.c, tables.scores.c
_STALE = sa.select(*summaries.c["run_id", "stale"]).where(summaries.c.stale > 0)
# Not one that another process has brought up to date meanwhile, perhaps from later data.
_STORE = (
    sa.update(summaries)
    .where(summaries.c.run_id == sa.bindparam("owner"), summaries.c.metric == sa.bindparam("own_metric"))
    .where(summaries.c.stale.is_not(None))
    .values(stale=sa.func.nullif(summaries.c.stale, sa.bindparam("seen", type_=sa.BigInteger)))
)


def catch_up(database: Database, project_id: int, metric: str) -> None:
    with database.glance() as sql:
        stale = sql.execute(_STALE.filter_by(project_id=project_id, metric=metric)).all()
    _refresh(database, metric, stale)


def catch_up_ended(database: Database) -> None:
    """Some of those of runs that have ended, so that the first query about a metric has little left to do."""
    state = sa.select(tables.runs.c.state).filter_by(id=summaries.c.run_id).scalar_subquery()
    of_metrics = defaultdict(list)
    with database.glance() as sql:
        for row in sql.execute(
            _STALE.add_columns(summaries.c.metric).where(state != "running").limit(_A_ROUND)
        ):
            of_metrics[row.metric].append(row)
    for metric, stale in of_metrics.items():
        _refresh(database, metric, stale)


def _refresh(database: Database, metric: str, stale: Sequence[Any]) -> None:
    """In order of run, so that two of these cannot wait for each other's rows."""
    for batch in batches(sorted((row.run_id, row.stale) for row in stale), _RUNS_AT_A_TIME):
        with database.read() as sql:
            rows = list(_measure(sql, metric, dict(batch)))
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


def _measure(sql: sa.Connection, metric: str, stamps: dict[int, int]) -> Iterator[dict[str, Any]]:
    ids = list(stamps)
    # Each value as its step, the rank of its source where steps are equal, and itself.
    values: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
    sources = [(series.STEPS, points.FIELDS.index(metric))] if metric in points.FIELDS else []
    sources.append((metric, 0))
    for rank, (name, index) in enumerate(sources):
        for run_id, found in series.extremes(sql, ids, name, index).items():
            steps, numbers = points.column(found, index)
            values[run_id] += zip(steps.tolist(), [rank] * len(steps), numbers.tolist(), strict=True)
    saved: dict[int, list[float]] = defaultdict(list)
    at_steps = scores.logged(sql, ids, metric)
    own = (_scores.entry_id == _entries.id) & (_scores.metric == metric)
    history = sa.select(*_entries["run_id", "id", "version", "position"], _scores.value).outerjoin(
        tables.scores, own
    )
    for row in sql.execute(history.where(_entries.run_id.in_(ids), _entries.superseded_at.is_(None))):
        if row.value is not None:
            values[row.run_id].append((row.position or 0, len(sources) + row.version, row.value))
        if (score := at_steps.get(row.id, row.value)) is not None:
            saved[row.run_id].append(score)
    for run_id, stamp in stamps.items():
        every = [value for _, _, value in sorted(values[run_id])]
        numbers_only = [value for value in every if not math.isnan(value)]
        yield {
            "owner": run_id,
            "own_metric": metric,
            "seen": stamp,
            "has_values": bool(every),
            "last": every[-1] if every and not math.isnan(every[-1]) else None,
            "min": min(numbers_only, default=None),
            "max": max(numbers_only, default=None),
            "saved_min": min(saved[run_id], default=None),
            "saved_max": max(saved[run_id], default=None),
        }
