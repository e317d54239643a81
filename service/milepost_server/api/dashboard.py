"""What the page needs and /v1 does not give in one call. These routes may change in any release."""

from fastapi import Response

from milepost_core.protocol.fields import Name, Version
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import private
from milepost_server.db.summaries import overview, timeline
from milepost_server.usecases import contents

router = routing.router("dashboard")

_PROJECT = "/ui/projects/{project}"
_RUN = _PROJECT + "/runs/{run}"


@router.get("/ui/projects")
def summarize_projects(caller: Caller) -> Response:
    lease_secs = caller.service.settings.lease_secs
    return private(overview.of_projects(caller.database, caller.bearer().roles, lease_secs))


@router.get(_PROJECT + "/runs")
def summarize_runs(caller: Caller, project: Name) -> Response:
    key = caller.project(project, "read")
    return private(overview.of_runs(caller.database, key, caller.service.settings.lease_secs))


@router.get(_PROJECT + "/stored")
def measure_runs(caller: Caller, project: Name) -> Response:
    return private(overview.stored_bytes(caller.database, caller.project(project, "read")))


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
