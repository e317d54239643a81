"""What the page needs and /v1 does not give in one call. These routes may change in any release."""

import dataclasses
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Query, Response

from milepost_core.protocol.catalog import Mode, Page
from milepost_core.protocol.fields import MAX_BATCH, Count, Label, MetricName, Name, Version
from milepost_core.protocol.search import MAX_FILTERS
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.routing import Cursor, Limit, private
from milepost_server.api.search import Filter
from milepost_server.db import audit, tokens, webhooks
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.summaries import columns, overview, table, timeline
from milepost_server.usecases import contents

router = routing.router("dashboard")

_PROJECT = "/ui/projects/{project}"
_RUN = _PROJECT + "/runs/{run}"
_Names = Annotated[list[Name] | None, Query(max_length=MAX_BATCH)]


@router.get("/ui/projects")
def summarize_projects(caller: Caller) -> Response:
    lease_secs = caller.service.settings.lease_secs
    return private(overview.of_projects(caller.database, caller.bearer().roles, lease_secs))


@router.get(_PROJECT + "/runs")
def summarize_runs(caller: Caller, project: Name, name: _Names = None) -> Response:
    key = caller.project(project, "read")
    return private(overview.of_runs(caller.database, key, caller.service.settings.lease_secs, name))


@router.get(_PROJECT + "/stored")
def measure_runs(caller: Caller, project: Name, name: _Names = None) -> Response:
    return private(overview.stored_bytes(caller.database, caller.project(project, "read"), name))


@router.get(_PROJECT + "/choices")
def list_choices(caller: Caller, project: Name) -> Response:
    return private(columns.choices(_source(caller, project)))


async def _question(
    wanted: Filter,
    text: Annotated[str, Query(alias="filter")] = "",
    where: Annotated[list[Label] | None, Query(max_length=MAX_FILTERS)] = None,
    page: Count = 0,
) -> table.Question:
    return table.Question(wanted, text, where or [], page)


_Question = Annotated[table.Question, Depends(_question)]


@router.get(_PROJECT + "/table")
def get_table(
    caller: Caller,
    project: Name,
    question: _Question,
    sort: Label = "name",
    column: Annotated[list[Label] | None, Query(max_length=MAX_BATCH)] = None,
) -> Response:
    return private(table.of_runs(_source(caller, project), question, sort, column or []))


@router.get(_PROJECT + "/best")
def list_best(caller: Caller, project: Name, question: _Question, metric: MetricName, mode: Mode) -> Response:
    return private(table.of_best(_source(caller, project), question, metric, mode))


@router.get(_PROJECT + "/webhooks")
def list_webhook_hosts(caller: Caller, project: Name) -> Response:
    """The rest of a URL may be a secret, as Slack's are."""
    found = webhooks.listing(caller.database, _overseen(caller, project))
    return private(Page([dataclasses.replace(each, url=_origin(each.url)) for each in found.items], None))


@router.get(_PROJECT + "/failures")
def list_failures(caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100) -> Response:
    return private(webhooks.failures(caller.database, _overseen(caller, project), cursor, limit))


@router.get(_PROJECT + "/tokens")
def list_token_names(caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100) -> Response:
    return private(tokens.listing(caller.database, _overseen(caller, project), cursor, limit))


@router.get(_PROJECT + "/audit")
def list_newest_events(caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100) -> Response:
    return private(audit.listing(caller.database, [_overseen(caller, project).id], cursor, limit, True))


def _source(caller: Access, project: str) -> columns.Source:
    return columns.Source(
        caller.database, caller.project(project, "read"), caller.service.settings.lease_secs
    )


def _overseen(caller: Access, project: str) -> ProjectKey:
    """A session never has the admin role, but an admin's session may read the lists that hold no secret."""
    return caller.project(project, "read" if caller.bearer().oversees(project) else "admin")


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


@router.get(_RUN + "/timeline")
def get_timeline(caller: Caller, project: Name, run: Name) -> Response:
    return private(timeline.of_run(caller.database, caller.run(project, run, "read")))


@router.get(_RUN + "/checkpoints/{version}/contents")
def get_contents(caller: Caller, project: Name, run: Name, version: Version) -> Response:
    return private(contents.describe(caller.service, caller.run(project, run, "read"), version))


@router.get(_RUN + "/checkpoints/{before}/diff/{after}")
def get_diff(
    caller: Caller, project: Name, run: Name, before: Version, after: Version, distances: bool = False
) -> Response:
    key = caller.run(project, run, "read")
    return private(contents.compare(caller.service, key, before, after, distances))
