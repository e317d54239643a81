"""Routes for runs, their attempts and their retention."""

import dataclasses
import functools

from fastapi import Response

from milepost_core.protocol.catalog import (
    Attempt,
    Heartbeat,
    HeartbeatReply,
    NewAttempt,
    Page,
    Prune,
    Run,
    RunChange,
    RunSettings,
    Stats,
    Verdict,
)
from milepost_core.protocol.fields import Name
from milepost_core.protocol.references import Address
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import RUN, Cursor, Limit, answer, done
from milepost_server.db.catalog import alerts, attempts, forks, holders, retention, runs
from milepost_server.db.catalog.holding import Holding
from milepost_server.db.summaries import stats
from milepost_server.journal import writer

router = routing.router("runs")


@router.put(RUN, response_model=Run, responses={201: {"model": Run, "description": "The run is new."}})
def open_run(caller: Caller, project: Name, run: Name, body: RunSettings | None = None) -> Response:
    """Create the run and its project, or open it again. A checkpoint or an alias as `parent` makes a fork."""
    if caller.run_id is not None:
        caller.run(project, run, "write")
    key, settings = caller.project(project, "write", create=True), body or RunSettings()
    if settings.parent is not None:
        require_reader = functools.partial(caller.bearer().require, role="read")
        parent = forks.parent(caller.database, Address(project, run), settings.parent, require_reader)
        settings = dataclasses.replace(settings, parent=parent)
    lease_secs = caller.service.settings.lease_secs
    opened, created = holders.open_run(caller.database, key, run, caller.job, settings, lease_secs)
    writer.try_flush(caller.service, opened.id)
    return answer(runs.describe(caller.database, opened, lease_secs), 201 if created else 200)


@router.get(RUN, response_model=Run)
def get_run(caller: Caller, project: Name, run: Name) -> Response:
    """The run's state and settings."""
    key = caller.run(project, run, "read")
    alerts.judge_runs(caller.database, [key.id])
    return answer(runs.describe(caller.database, key, caller.service.settings.lease_secs))


@router.patch(RUN, response_model=Run)
def change_run(caller: Caller, project: Name, run: Name, body: RunChange) -> Response:
    """Change the settings, labels or notes, or end the run. A job learns of `cancelled` within seconds."""
    key = caller.run(project, run, "write")
    holders.change(caller.database, key, body, caller.service.settings.lease_secs)
    writer.try_flush(caller.service, key.id)
    return answer(runs.describe(caller.database, key, caller.service.settings.lease_secs))


@router.delete(RUN, status_code=204)
def delete_run(caller: Caller, project: Name, run: Name, force: bool = False) -> Response:
    """Delete the run with all its checkpoints and telemetry. If any is tagged, that needs `force`."""
    with caller.changing(project, run, "admin") as key:
        runs.delete(caller.database, key, force)
    return done()


@router.post(RUN + "/heartbeat", response_model=routing.published_as("Pulse", HeartbeatReply))
def send_heartbeat(caller: Caller, project: Name, run: Name, body: Heartbeat) -> Response:
    """Say that the job is alive, and learn whether it has been cancelled or displaced."""
    key = caller.run(project, run, "write")
    return answer(holders.heartbeat(caller.database, key, body, caller.service.settings.lease_secs))


@router.delete(RUN + "/holder", status_code=204)
def release_run(caller: Caller, project: Name, run: Name) -> Response:
    """The job named in `Milepost-Job` gives the run up without ending it, for another to take."""
    caller.note(caller.run(project, run, "write"), None, Holding.release)
    return done()


@router.post(RUN + "/attempts", response_model=Attempt, status_code=201)
def start_attempt(caller: Caller, project: Name, run: Name, body: NewAttempt) -> Response:
    """Resume or rewind. Whatever earlier attempts wrote past the starting point is superseded."""
    key = caller.run(project, run, "write")
    alerts.judge_runs(caller.database, [key.id])  # a job may go back within moments of diverging
    attempt = holders.start_attempt(caller.database, key, body, caller.service.settings.lease_secs)
    # A start in a run without checkpoints has superseded none, and need not wait for the store.
    (writer.flush if runs.has_saved(caller.database, key) else writer.try_flush)(caller.service, key.id)
    return answer(attempt, 201)


@router.get(RUN + "/attempts", response_model=Page[Attempt])
def list_attempts(
    caller: Caller, project: Name, run: Name, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """Where each attempt began."""
    return answer(attempts.listing(caller.database, caller.run(project, run, "read"), cursor, limit))


@router.post(RUN + "/prune", response_model=Page[Verdict])
def prune(caller: Caller, project: Name, run: Name, body: Prune) -> Response:
    """Say why each entry stays or goes, and unless it is a dry run, delete those that go."""
    with caller.changing(project, run, "read" if body.dry_run else "write") as key:
        return answer(Page(retention.prune(caller.database, key, body, is_asked=True), None))


@router.get(RUN + "/stats", response_model=Stats)
def get_run_stats(caller: Caller, project: Name, run: Name) -> Response:
    """How many checkpoints the run has, superseded ones included, and how many bytes they take."""
    return answer(stats.of_run(caller.database, caller.run(project, run, "read")))
