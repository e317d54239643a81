"""What is made of a run's whole history: its analysis, and exports."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from milepost_core.analysis import export, gradients, points
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.telemetry import Analysis, Thresholds
from milepost_server import memory
from milepost_server.db.catalog import health
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.telemetry import messages, series
from milepost_server.db.telemetry.series import View

# What a point takes as a dict and as JSON, and what it takes while it is analysed.
ROW_BYTES, _ANALYSIS_BYTES = 600, 130
_PAGE_POINTS = 20_000


def analyze(database: Database, run: RunKey, thresholds: Thresholds) -> Analysis:
    with database.read() as sql:
        name = series.judged(sql, run)
    memory.claim(_ANALYSIS_BYTES * series.most_points(database, run, name))
    with database.read() as sql:
        metrics = {} if name == series.STEPS else {name: series.read(sql, run, name)}
        report = gradients.analyze(series.read(sql, run, series.STEPS), thresholds, metrics)
        diverged_step = report.divergence.step if report.divergence else None
        return dataclasses.replace(
            report, last_healthy_version=health.last_healthy_version(sql, run, diverged_step)
        )


def export_history(
    database: Database, run: RunKey, kind: export.Kind, form: export.Format
) -> Iterator[bytes]:
    memory.claim(ROW_BYTES * _PAGE_POINTS)
    if kind == "steps":
        return export.write(_rows(database, run, series.STEPS, points.FIELDS), kind, form)
    if kind == "metrics":
        names = series.list_metrics(database, run)
        rows = ({"name": name, **row} for name in names for row in _rows(database, run, name, ("value",)))
        return export.write(rows, kind, form)
    return export.write(_messages(database, run), kind, form)


def _rows(database: Database, run: RunKey, name: str, fields: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    following: int | None = 0
    while following is not None:
        page, following = series.read_page(database, run, name, View(following), _PAGE_POINTS)
        yield from points.to_dicts(page, fields)


def _messages(database: Database, run: RunKey) -> Iterator[dict[str, Any]]:
    cursor: str | None = "0"
    while cursor is not None:
        page = messages.listing(database, run, int(cursor), MAX_BATCH)
        yield from map(vars, page.items)
        cursor = page.next
