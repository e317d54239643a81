"""Applies the rules of `holding` to a run: opening it, heartbeats, writes, resuming, rewinding and ending."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import sqlalchemy as sa

from milepost_core.protocol.catalog import (
    MOVED_ON,
    Attempt,
    Heartbeat,
    HeartbeatReply,
    NewAttempt,
    Position,
    RunChange,
    RunSettings,
)
from milepost_core.protocol.errors import Conflict, InvalidRequest, RunNotFound
from milepost_core.protocol.references import Address
from milepost_server.db import tables
from milepost_server.db.catalog import alerts, attempts, joint_saves, runs
from milepost_server.db.catalog.holding import Holding, Writer
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes

Rule = Callable[[Holding, Writer], None]


@contextlib.contextmanager
def editing(
    sql: sa.Connection, run: RunKey, attempt: int | None, lease_secs: float
) -> Iterator[tuple[Holding, Writer]]:
    """Store what the caller makes of the run's holding. The transaction must have the run's turn."""
    found = runs.row(sql, run, lock=True)
    holding = Holding(found, lease_secs)
    columns, essence = holding.columns(), holding.essence()
    yield holding, Writer(run.job, runs.named_attempt(sql, run, found, attempt))
    if holding.attempt < found.attempt:
        attempts.give_back(sql, run, holding.attempt)
    if holding.columns() != columns:
        runs.update(sql, run, **holding.columns())
    if holding.holder.state != found.state:
        alerts.note_end(sql, run, holding.holder.state, holding.holder.reason)
    if holding.essence() != essence:
        notes.note_run(sql, run.id)


def apply(
    database: Database, run: RunKey, attempt: int | None, lease_secs: float, rule: Rule
) -> tuple[Holding, Writer]:
    """As `editing`, for requests that seldom change more than a heartbeat, and then need no lock."""
    with database.glance() as sql:
        found = runs.row(sql, run)
        writer = Writer(run.job, runs.named_attempt(sql, run, found, attempt))
    holding = Holding(found, lease_secs)
    columns = holding.columns()
    rule(holding, writer)
    if holding.columns() | {"heartbeat_at": found.heartbeat_at} != columns:
        with database.shared(run.project.id, run.name) as sql:
            with editing(sql, run, attempt, lease_secs) as (holding, writer):
                rule(holding, writer)
            # The attempt that the writer named may just have been given back.
            writer = Writer(run.job, runs.named_attempt(sql, run, runs.row(sql, run), attempt))
    elif holding.holder.heartbeat_at != found.heartbeat_at:
        with database.write() as sql:
            runs.update(sql, run, heartbeat_at=holding.now)
    return holding, writer


def require_position(sql: sa.Connection, run: RunKey, expected: Position | None, lease_secs: float) -> None:
    """The transaction must have the run's turn."""
    if expected is None:
        return
    with editing(sql, run, None, lease_secs) as (holding, writer):
        if holding.last_version != expected.version:
            cause = f"another job has saved to it, up to version {holding.last_version}"
        elif holding.attempt != expected.attempt:
            cause = "another job has resumed it, or it has been rewound"
        # The history of a run that has no checkpoint is nothing to go on from, and would be overwritten.
        elif holding.claim(
            writer, expected.may_take and bool(expected.version or not attempts.has_logged(sql, run))
        ):
            return
        else:
            cause = "another job holds it, or has logged to it"
        raise Conflict(f"{run} has moved on: {cause}", MOVED_ON)


def open_run(
    database: Database,
    project: ProjectKey,
    name: str,
    job: str | None,
    settings: RunSettings,
    lease_secs: float,
) -> tuple[RunKey, bool]:
    """Create the run, which the job then holds, or open it again. The flag says whether it is new."""
    with database.shared(project.id, name) as sql:
        run_id = sql.scalar(sa.select(tables.runs.c.id).filter_by(project_id=project.id, name=name))
        created = run_id is None
        run = RunKey(run_id or runs.create(sql, project, name, settings.parent, job), name, project, job)
        parent = runs.row(sql, run).parent
        if settings.parent not in (None, parent):
            was = f"a fork of {parent}" if parent else "not a fork"
            raise Conflict(f"{run} exists and is {was}; give the fork of {settings.parent} a new name")
        if runs.configure(sql, run, settings) or created:
            notes.note_run(sql, run.id)
        with editing(sql, run, None, lease_secs) as (holding, writer):
            holding.open(writer)
    return run, created


def ensure_run(
    database: Database, project: ProjectKey, name: str, job: str | None, lease_secs: float
) -> RunKey:
    """Create the run if need be; one that exists stays as it is."""
    try:
        return dataclasses.replace(runs.find(database, Address(project.name, name)), job=job)
    except RunNotFound:
        return open_run(database, project, name, job, RunSettings(), lease_secs)[0]


def change(database: Database, run: RunKey, wanted: RunChange, lease_secs: float) -> None:
    with database.shared(run.project.id, run.name) as sql:
        if runs.configure(sql, run, wanted):
            notes.note_run(sql, run.id)
        if wanted.state:
            with editing(sql, run, wanted.attempt, lease_secs) as (holding, writer):
                holding.end(writer, wanted.state, wanted.reason)


def heartbeat(database: Database, run: RunKey, beat: Heartbeat, lease_secs: float) -> HeartbeatReply:
    def rule(holding: Holding, writer: Writer) -> None:
        holding.beat(writer, beat.leads)
        if beat.about_to_resume:
            holding.prepare_resume(writer)

    if beat.only_at:
        with database.shared(run.project.id, run.name) as sql:
            require_position(sql, run, beat.only_at, lease_secs)
    holding, writer = apply(database, run, beat.attempt, lease_secs, rule)
    return HeartbeatReply(
        holding.holder.state,
        holding.attempt,
        holding.heartbeat_secs,
        holding.standing(writer),
        holding.undecided_secs(),
        holding.now,
        holding.last_version,
    )


def start_attempt(database: Database, run: RunKey, wanted: NewAttempt, lease_secs: float) -> Attempt:
    if wanted.resumes and not Writer(run.job, None).is_named:
        raise InvalidRequest("to resume as the run's holder, name the job in the header Milepost-Job")
    with database.shared(run.project.id, run.name) as sql:
        if repeated := attempts.started_by(sql, run, wanted.id):
            return repeated
        require_position(sql, run, wanted.only_at, lease_secs)
        with editing(sql, run, None, lease_secs) as (holding, _):
            holding.settle()
        with editing(sql, run, None, lease_secs) as (holding, writer):
            is_first_start = holding.standing(writer) == "holder" and holding.attempt == 1
            incomplete = joint_saves.unfinished(sql, run) if wanted.resumes else []
            may_stay = wanted.resumes and is_first_start and not (incomplete or wanted.only_at)
            if may_stay and (blank := attempts.first_if_blank(sql, run, wanted)):
                return blank
            attempt = attempts.start(sql, run, wanted)
            attempt.warnings.extend(incomplete)
            if wanted.resumes:
                holding.resume(writer, attempt.number, attempt.from_step)
            else:
                holding.rewind(writer, attempt.number, may_be_holder=wanted.id is not None)
        return attempt


def settle_contested(database: Database, lease_secs: float) -> None:
    """A displaced job that has ended sends no request at which its successor's silence would be noticed."""
    for run in alerts.find(database, tables.runs.c.contested == sa.true()):
        with contextlib.suppress(RunNotFound):
            apply(database, run, None, lease_secs, lambda holding, _: holding.settle())
