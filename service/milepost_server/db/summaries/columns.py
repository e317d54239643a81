"""The columns that the table of runs can have, and their values.

A column's key is a field such as `state`, a setting as `config:opt.lr`, or a metric as `last:NAME`,
`min:NAME` or `max:NAME`. Nothing that a user names can be mistaken for a field.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.search import leaves
from milepost_server.db import tables
from milepost_server.db.catalog import alerts
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import state_of
from milepost_server.db.database import Database
from milepost_server.db.search import summaries
from milepost_server.db.summaries import overview

_runs, _summaries = tables.runs.c, tables.summaries.c
FIELDS = ("name", "labels", "notes", "diverged_step", "created_at", "created_by", "heartbeat_at")
_OF_OVERVIEW = ("step", "loss", "saved_at", "logical_bytes")
_OF_METRICS = ("last", "min", "max", "saved_min", "saved_max")


@dataclass(frozen=True)
class Source:
    """Gives values by the name of the run, for the runs with these `names` or else for all."""

    database: Database
    project: ProjectKey
    lease_secs: float
    names: Collection[str] | None = None

    def values(self, key: str) -> dict[str, Any]:
        """A run that has no value is left out, or has None."""
        kind, _, name = key.partition(":")
        if name and kind == "config":
            return {run: settings.get(name) for run, settings in self.settings()}
        if name and kind in _OF_METRICS:
            return self._of_metric(name, kind)
        if key in FIELDS:
            return {row[0]: row[1] for row in self.rows(_runs[key])}
        if key == "state":
            return {
                row.name: state_of(row, self.lease_secs) for row in self.rows(*_runs["state", "heartbeat_at"])
            }
        if key in _OF_OVERVIEW:
            # The overview has a loss that is not finite as text.
            found = ((row["name"], row[key]) for row in self.overview())
            return {run: float(value) if isinstance(value, str) else value for run, value in found}
        if key == "stored_bytes":
            return overview.stored_bytes(self.database, self.project, self.names)
        if key == "saving":
            logical = self.values("logical_bytes")
            stored = self.values("stored_bytes").items()
            return {run: 1 - size / logical[run] for run, size in stored if size < logical.get(run, 0)}
        raise InvalidRequest(f"the table of runs has no column {key!r}")

    def overview(self) -> list[dict[str, Any]]:
        return overview.of_runs(self.database, self.project, self.lease_secs, self.names)

    def judge(self) -> None:
        """Look for divergence in what these runs have just logged."""
        alerts.judge_runs(self.database, [row.id for row in self.rows(_runs.id)])

    def rows(self, *columns: sa.ColumnElement[Any]) -> Iterator[Any]:
        """The name and these columns. They are streamed, since configs and notes may be large."""
        query = sa.select(_runs.name, *columns).where(_runs.id.in_(overview.living(self.project, self.names)))
        with self.database.read() as sql:
            yield from sql.execute(query.execution_options(yield_per=200))

    def settings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((row.name, dict(leaves(row.config))) for row in self.rows(_runs.config))

    def _of_metric(self, metric: str, kind: str) -> dict[str, float]:
        summaries.catch_up(self.database, self.project.id, metric)
        query = (
            sa.select(_runs.name, _summaries[kind])
            .join_from(tables.summaries, tables.runs)
            .where(_summaries.run_id.in_(overview.living(self.project, self.names)))
            .where(_summaries.metric == metric, _summaries.has_values)
        )
        with self.database.read() as sql:
            return {run: math.nan if value is None else value for run, value in sql.execute(query)}


def choices(source: Source) -> dict[str, list[str]]:
    """The settings, labels and metrics that any run has. `saved` has the metrics of checkpoints."""
    settings: set[str] = set()
    labels: set[str] = set()
    for row in source.rows(*_runs["config", "labels"]):
        settings.update(key for key, _ in leaves(row.config))
        labels.update(row.labels)
    scores = tables.scores.c
    saved = sa.select(scores.metric).distinct().where(scores.run_id.in_(overview.living(source.project)))
    with source.database.read() as sql:
        metrics = list(summaries.names(sql, source.project))
        return {
            "settings": sorted(settings),
            "labels": sorted(labels),
            "metrics": metrics,
            "saved": sorted(sql.scalars(saved)),
        }
