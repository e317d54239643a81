"""Reads a run's telemetry back."""

from collections.abc import Iterator
from typing import Any

from milepost._client.routes import Link
from milepost._telemetry.steps import StepRecord
from milepost_core.analysis import export
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.telemetry import MetricPoint

_PAGE_POINTS = 50_000


def steps(link: Link, attempt: int | None, points: int | None) -> list[StepRecord]:
    return list(
        link.api.pages(StepRecord, f"{link.path}/steps", _PAGE_POINTS, attempt=attempt, points=points)
    )


def metrics(link: Link, attempt: int | None, points: int | None) -> dict[str, dict[int, float]]:
    found = {}
    for name in link.api.pages(str, f"{link.path}/metrics"):
        path = f"{link.path}/metrics/values"
        values = link.api.pages(MetricPoint, path, _PAGE_POINTS, name=name, attempt=attempt, points=points)
        found[name] = {point.step: point.value for point in values}
    return {name: values for name, values in found.items() if values}


def exported(link: Link, kind: export.Kind, form: export.Format) -> Iterator[bytes]:
    """The service's export, made here page by page so that a page can be retried."""
    rows: Iterator[Any]
    if kind == "metrics":
        rows = (
            {"name": name, **row}
            for name in link.api.pages(str, f"{link.path}/metrics")
            for row in link.api.pages(dict, f"{link.path}/metrics/values", _PAGE_POINTS, name=name)
        )
    else:
        rows = link.api.pages(dict, f"{link.path}/{kind}", _PAGE_POINTS if kind == "steps" else MAX_BATCH)
    return export.write(rows, kind, form)
