"""Routes for steps, metrics and messages."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import orjson
from fastapi import Body, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from milepost_core.analysis import export, points, reading
from milepost_core.protocol.catalog import Page
from milepost_core.protocol.fields import MAX_BATCH, MAX_INT, Count, MetricName, Name, Version
from milepost_core.protocol.telemetry import (
    Analysis,
    Message,
    MetricPoint,
    NewMessage,
    Received,
    Series,
    StepRecord,
    Thresholds,
)
from milepost_server import memory
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.routing import RUN, Cursor, Limit, answer, private
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.telemetry import messages, repeats, series
from milepost_server.db.telemetry.series import View
from milepost_server.usecases import reports

router = routing.router("telemetry")

_MAX_POINTS = 100_000
_MAX_RECORDS = 200_000
_TEXT = {"schema": {"type": "string"}}
_MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}
_STEPS_BODY = {
    "required": True,
    "content": {
        "application/json": {
            "schema": {"type": "array", "items": {"$ref": "#/components/schemas/StepRecord"}}
        },
        **dict.fromkeys(_MEDIA_TYPES.values(), _TEXT),
    },
}

WritingTo = Annotated[
    Version | None, Query(description="The attempt that logged this; by default the current one.")
]


@dataclass(frozen=True)
class _Range:
    first_step: Count = 0
    last_step: Count = MAX_INT
    attempt: Annotated[
        Version | None, Query(description="All that this attempt wrote, superseded or not.")
    ] = None
    points: Annotated[
        int | None,
        Query(ge=2, le=_MAX_POINTS, description="Thin the whole range to this many, keeping extremes."),
    ] = None
    cursor: Cursor = None
    limit: Annotated[int, Query(ge=1, le=_MAX_POINTS)] = 10_000


async def _body(request: Request) -> bytes:
    return await request.body()


@router.post(RUN + "/steps", response_model=Received, openapi_extra={"requestBody": _STEPS_BODY})
def log_steps(
    caller: Caller,
    project: Name,
    run: Name,
    body: Annotated[bytes, Depends(_body)],
    attempt: WritingTo = None,
) -> Response:
    """Store step records, all or none. A step that is sent again replaces the one stored.

    Rows without a `grad_norm` are stored as metrics: `step,loss`, `metrics.csv` or `trainer_state.json`.
    """
    key = _writing(caller, project, run)
    found = reading.read_history(body, _MAX_RECORDS)
    if len(found.steps):
        caller.note(key, attempt, lambda holding, writer: holding.train(writer, saves=False))
    elif found.metrics:
        last_step = max(int(each["step"][-1]) for each in found.metrics.values())
        caller.note(key, attempt, lambda holding, writer: holding.log(writer, last_step))
    series.write(caller.database, key, attempt, {series.STEPS: found.steps, **found.metrics})
    return answer(Received(found.count(), found.warnings))


@router.get(RUN + "/steps", response_model=Page[StepRecord])
def list_steps(caller: Caller, project: Name, run: Name, wanted: Annotated[_Range, Depends()]) -> Response:
    """The run's history of step records, in order of step."""
    return _read(caller, caller.run(project, run, "read"), series.STEPS, points.FIELDS, wanted)


@router.get(RUN + "/steps/analysis", response_model=Analysis)
def analyze_steps(
    caller: Caller, project: Name, run: Name, thresholds: Annotated[Thresholds, Depends()]
) -> Response:
    """Spikes, checks on clipping, divergence, and the last healthy checkpoint."""
    return answer(reports.analyze(caller.database, caller.run(project, run, "read"), thresholds))


@router.post(RUN + "/metrics", response_model=Received)
def log_metrics(
    caller: Caller,
    project: Name,
    run: Name,
    body: Annotated[list[Series], Body(max_length=MAX_BATCH)],
    attempt: WritingTo = None,
) -> Response:
    """Store values of named metrics. A step that is sent again replaces the one stored."""
    key = _writing(caller, project, run)
    parts = defaultdict(list)
    for metric in body:
        values = [math.nan if math.isnan(value) else value for value in metric.values]
        parts[metric.name].append(points.build(points.METRIC_ROW, metric.steps, values))
    last_step = max((max(metric.steps) for metric in body if metric.steps), default=None)
    caller.note(key, attempt, lambda holding, writer: holding.log(writer, last_step))
    series.write(caller.database, key, attempt, {name: np.concatenate(part) for name, part in parts.items()})
    return answer(Received(sum(len(metric.steps) for metric in body), []))


@router.get(RUN + "/metrics", response_model=Page[str])
def list_metrics(caller: Caller, project: Name, run: Name) -> Response:
    """The names of the run's metrics."""
    return answer(Page(series.list_metrics(caller.database, caller.run(project, run, "read")), None))


@router.get(RUN + "/metrics/values", response_model=Page[MetricPoint])
def list_metric_values(
    caller: Caller, project: Name, run: Name, name: MetricName, wanted: Annotated[_Range, Depends()]
) -> Response:
    """The history of one metric, in order of step."""
    return _read(caller, caller.run(project, run, "read"), name, ("value",), wanted)


@router.get("/ui/projects/{project}/runs/{run}/repeats", include_in_schema=False)
def list_repeats(caller: Caller, project: Name, run: Name) -> Response:
    """For the dashboard, which marks steps that were logged again."""
    return private(repeats.in_history(caller.database, caller.run(project, run, "read")))


@router.post(RUN + "/messages", response_model=Received)
def log_messages(
    caller: Caller,
    project: Name,
    run: Name,
    body: Annotated[list[NewMessage], Body(max_length=MAX_BATCH)],
    attempt: WritingTo = None,
) -> Response:
    """Store lines of text."""
    key = _writing(caller, project, run)
    caller.note(key, attempt, lambda holding, writer: holding.log(writer, None))
    messages.write(caller.database, key, attempt, body)
    return answer(Received(len(body), []))


@router.get(RUN + "/messages", response_model=Page[Message])
def list_messages(
    caller: Caller, project: Name, run: Name, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """The messages of all attempts, oldest first."""
    return answer(messages.listing(caller.database, caller.run(project, run, "read"), cursor, limit))


@router.get(
    RUN + "/export",
    response_class=StreamingResponse,
    responses={200: {"content": dict.fromkeys(_MEDIA_TYPES.values(), _TEXT)}},
)
def export_history(
    caller: Caller, project: Name, run: Name, kind: export.Kind = "steps", format: export.Format = "jsonl"
) -> Response:
    """The whole history as JSON Lines or CSV."""
    parts = reports.export_history(caller.database, caller.run(project, run, "read"), kind, format)
    return StreamingResponse(parts, media_type=_MEDIA_TYPES[format])


def _writing(caller: Access, project: str, run: str) -> RunKey:
    key = caller.run(project, run, "write")
    caller.database.require_room()
    return key


def _read(caller: Access, run: RunKey, name: str, fields: Sequence[str], wanted: _Range) -> Response:
    view = View(max(wanted.first_step, wanted.cursor or 0), wanted.last_step, wanted.attempt)
    if wanted.points:
        found, following = series.read_thinned(caller.database, run, name, view, wanted.points), None
    else:
        found, following = series.read_page(caller.database, run, name, view, wanted.limit)
    memory.claim(reports.ROW_BYTES * len(found))
    page: dict[str, Any] = {
        "items": list(points.to_dicts(found, fields)),
        "next": following and str(following),
    }
    return Response(orjson.dumps(page), media_type="application/json")
