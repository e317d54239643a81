"""Routes that look across a project's runs."""

from collections import defaultdict
from collections.abc import Collection
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Mode, Page, Run, RunState
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import Label, MetricName, Name
from milepost_core.protocol.search import CONFIG, MAX_FILTERS, By, Order, RunFilter, RunOrder, readings
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import PROJECT, RUN, Cursor, Limit, answer
from milepost_server.db.search import queries

router = routing.router("runs")


async def _filter(
    request: Request,
    state: Annotated[list[RunState] | None, Query(description="Any of these.")] = None,
    label: Annotated[list[Label] | None, Query(description="All of these.")] = None,
    diverged: bool | None = None,
) -> RunFilter:
    config: dict[str, list[Any]] = defaultdict(list)
    for name, typed in request.query_params.multi_items():
        if name.startswith(CONFIG):
            key = name.removeprefix(CONFIG)
            config[key] += readings(key, typed)
    return wire.parse(
        RunFilter, {"states": state or [], "labels": label or [], "config": config, "diverged": diverged}
    )


Filter = Annotated[RunFilter, Depends(_filter)]


def _refuse_others(
    request: Request, wanted: RunFilter, *known: str, repeatable: Collection[str] = ()
) -> None:
    settings = (CONFIG + key for key in (*wanted.config, "KEY"))
    routing.refuse_other_parameters(request, {"state", "label", "diverged", *settings, *known})
    for name in {"diverged", *known} - set(repeatable):
        if len(request.query_params.getlist(name)) > 1:
            raise InvalidRequest(f"{name} may be given only once")


@router.get(PROJECT + "/runs", response_model=Page[Run])
def list_runs(
    request: Request,
    caller: Caller,
    project: Name,
    wanted: Filter,
    sort: Annotated[MetricName | None, Query(description="A metric. By default, runs go by name.")] = None,
    by: By | None = None,
    order: Order | None = None,
    metric: Annotated[
        list[MetricName] | None, Query(max_length=MAX_FILTERS, description="Metrics to give for each run.")
    ] = None,
    cursor: Name | None = None,
    limit: Limit = 100,
) -> Response:
    """The runs that match. `config.KEY=VALUE` filters by a setting, whose key may be dotted."""
    key, lease_secs = caller.project(project, "read"), caller.service.settings.lease_secs
    _refuse_others(request, wanted, "sort", "by", "order", "metric", "cursor", "limit", repeatable=["metric"])
    ordered = RunOrder(sort, by, order)
    return answer(
        queries.listing(caller.database, key, wanted, ordered, metric or [], cursor, limit, lease_secs)
    )


@router.get(PROJECT + "/best", response_model=Entry)
def get_best_checkpoint(
    request: Request, caller: Caller, project: Name, wanted: Filter, metric: MetricName, mode: Mode
) -> Response:
    """The best checkpoint of the runs that match. The filters are those of the list of runs."""
    key, lease_secs = caller.project(project, "read"), caller.service.settings.lease_secs
    _refuse_others(request, wanted, "metric", "mode")
    return answer(queries.best(caller.database, key, wanted, metric, mode, lease_secs))


@router.get(RUN + "/forks", response_model=Page[Run])
def list_forks(
    caller: Caller, project: Name, run: Name, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """The runs that were forked from this one, in the projects that the token reaches."""
    key, lease_secs = caller.run(project, run, "read"), caller.service.settings.lease_secs
    return answer(queries.forks(caller.database, key, caller.bearer().roles, cursor, limit, lease_secs))
