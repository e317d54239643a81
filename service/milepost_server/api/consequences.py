"""Routes that tell the dashboard what a change would bring about. They change nothing.

Those that try the change out take the run's turn, so they need the role that the change needs.
"""

from fastapi import Response

from milepost_core.protocol.aliases import AliasName
from milepost_core.protocol.fields import Label, Name, Version
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import private
from milepost_server.db.catalog import consequences
from milepost_server.db.summaries import stats

router = routing.router("dashboard")

_PROJECT = "/ui/projects/{project}"
_RUN = _PROJECT + "/runs/{run}"
_CHECKPOINT = _RUN + "/checkpoints/{version}"


@router.get(_RUN + "/freed")
def measure_deletes(caller: Caller, project: Name, run: Name, version: Version | None = None) -> Response:
    return private(stats.freed_bytes(caller.database, caller.run(project, run, "read"), version))


@router.get(_CHECKPOINT + "/if-deleted")
def foresee_delete(caller: Caller, project: Name, run: Name, version: Version) -> Response:
    return private(consequences.of_delete(caller.database, caller.run(project, run, "write"), version))


@router.get(_CHECKPOINT + "/if-tag-moved")
def foresee_moving_tag(caller: Caller, project: Name, run: Name, version: Version, tag: Name) -> Response:
    key = caller.run(project, run, "write")
    return private(consequences.of_moving_tag(caller.database, key, version, tag))


@router.get(_CHECKPOINT + "/if-untagged")
def foresee_untagging(caller: Caller, project: Name, run: Name, version: Version, tag: Name) -> Response:
    key = caller.run(project, run, "write")
    return private(consequences.of_untagging(caller.database, key, version, tag))


@router.get(_CHECKPOINT + "/if-rewound")
def foresee_rewind(caller: Caller, project: Name, run: Name, version: Version) -> Response:
    key, lease_secs = caller.run(project, run, "write"), caller.service.settings.lease_secs
    return private(consequences.of_rewind(caller.database, key, version, lease_secs))


@router.get(_RUN + "/if-cancelled")
def foresee_cancelling(caller: Caller, project: Name, run: Name) -> Response:
    key, lease_secs = caller.run(project, run, "write"), caller.service.settings.lease_secs
    return private(consequences.of_cancelling(caller.database, key, lease_secs))


@router.get(_PROJECT + "/aliases/{alias}/if-changed")
def foresee_changing_alias(
    caller: Caller, project: Name, alias: AliasName, to: Label | None = None
) -> Response:
    key = caller.project(project, "write")
    return private(consequences.of_changing_alias(caller.database, key, alias, to))
