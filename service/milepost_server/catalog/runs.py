"""Runs: their settings and their state."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost.errors import Conflict, RunNotFound
from milepost.protocol import wire
from milepost.protocol.catalog import Heartbeat, Page, Pulse, Retention, Run, RunChange, RunSettings, RunState
from milepost.protocol.fields import MAX_INT
from milepost.protocol.references import Address
from milepost_server.catalog import records
from milepost_server.catalog.database import Database
from milepost_server.catalog.paging import page
from milepost_server.catalog.projects import ProjectKey
from milepost_server.catalog.tables import attempts, projects, runs, tags

_HEARTBEAT_SECS = 5


@dataclass(frozen=True)
class RunKey:
    id: int
    name: str
    project: ProjectKey

    def __str__(self) -> str:
        return f"{self.project.name}/{self.name}"


_FIND = (
    sa.select(runs.c.id, projects.c.id, projects.c.uid)
    .join_from(runs, projects)
    .where(projects.c.name == sa.bindparam("project"), runs.c.name == sa.bindparam("run"))
)
# Nearly every request runs these, and building a statement costs more than running it.
_ROW = sa.select(runs).where(runs.c.id == sa.bindparam("id"), runs.c.name == sa.bindparam("name"))
_LOCKED_ROW = _ROW.with_for_update(key_share=True)
_UPDATE = sa.update(runs).where(runs.c.id == sa.bindparam("run_id"))


def find(database: Database, address: Address) -> RunKey:
    with database.read() as sql:
        found = sql.execute(_FIND, {"project": address.project, "run": address.run}).first()
    if found is None:
        raise RunNotFound(f"there is no run {address}")
    return RunKey(found[0], address.run, ProjectKey(found[1], found[2], address.project))


def row(sql: sa.Connection, run: RunKey, lock: bool = False) -> Any:
    """The run as it is now; it may have been deleted since it was found."""
    found = sql.execute(_LOCKED_ROW if lock else _ROW, {"id": run.id, "name": run.name}).first()
    if found is None:
        raise RunNotFound(f"there is no run {run}")
    return found


def update(sql: sa.Connection, run: RunKey, **values: Any) -> None:
    sql.execute(_UPDATE, {"run_id": run.id, **values})


def retention_of(found: Any) -> Retention:
    return wire.parse(Retention, found.retention)


def state_of(found: Any, lease_secs: float) -> RunState:
    silent = found.state == "running" and time.time() - found.heartbeat_at > lease_secs
    state: RunState = "lost" if silent else found.state
    return state


def attempt_of_write(run: RunKey, found: Any, claimed: int | None) -> int:
    """The attempt that a write names, or else the current one."""
    current: int = found.attempt
    if claimed is not None and claimed > current:
        raise Conflict(f"{run} has no attempt {claimed}; it may have been deleted and made anew")
    return claimed or current


def note_write(sql: sa.Connection, run: RunKey, claimed: int | None) -> int:
    """Lock the run for a write, and return the write's attempt."""
    found = row(sql, run, lock=True)
    if (attempt := attempt_of_write(run, found, claimed)) == found.attempt:
        update(sql, run, heartbeat_at=time.time())  # for jobs that use the plain API and send no beats
    return attempt


def waiting_forks(sql: sa.Connection, run: RunKey) -> dict[int, str]:
    """The versions that forks would resume from, having saved nothing yet; and a fork of each."""
    prefix = f"{run}@"
    forks = sa.select(runs.c.parent, runs.c.name).where(runs.c.name.is_not(None), runs.c.last_version == 0)
    rows = sql.execute(forks.where(runs.c.parent.startswith(prefix, autoescape=True)))
    return {int(parent.removeprefix(prefix)): name for parent, name in rows if parent.startswith(prefix)}


def ensure(database: Database, project: ProjectKey, name: str) -> RunKey:
    """Create the run if need be; one that exists stays as it is."""
    try:
        return find(database, Address(project.name, name))
    except RunNotFound:
        return open_run(database, project, name, RunSettings())[0]


def open_run(
    database: Database, project: ProjectKey, name: str, settings: RunSettings
) -> tuple[RunKey, bool]:
    """Create the run or mark it running again. The flag says whether it is new."""
    now = time.time()
    with database.locked(project.id) as sql:
        run_id = sql.scalar(sa.select(runs.c.id).filter_by(project_id=project.id, name=name))
        created = run_id is None
        run = RunKey(run_id or create(sql, project, name, settings.parent, now), name, project)
        found = row(sql, run, lock=True)
        if settings.parent is not None and settings.parent != found.parent:
            was = f"a fork of {found.parent}" if found.parent else "not a fork"
            raise Conflict(f"{run} exists and is {was}; give the fork of {settings.parent} a new name")
        values = {"state": "running", "reason": None, "heartbeat_at": now} | _settings(found, settings)
        update(sql, run, **values)
        if created or _is_news(found, values):
            records.note_run(sql, run.id)
    return run, created


def change(database: Database, run: RunKey, wanted: RunChange) -> None:
    with database.locked(run.project.id) as sql:
        found = row(sql, run, lock=True)
        values = _settings(found, wanted)
        # A job that stops because it was cancelled has not finished.
        obeyed = found.state == "cancelled" and wanted.state == "finished" and wanted.attempt is not None
        if wanted.state and wanted.attempt in (None, found.attempt) and not obeyed:
            values |= {"state": wanted.state, "reason": wanted.reason, "heartbeat_at": time.time()}
        if values:
            update(sql, run, **values)
        if _is_news(found, values):
            records.note_run(sql, run.id)


def heartbeat(database: Database, run: RunKey, beat: Heartbeat, lease_secs: float) -> Pulse:
    with database.read() as sql:
        found = row(sql, run)
    now = time.time()
    # Beats come often so that a job soon hears of its cancellation; most of them need not be written.
    if beat.attempt == found.attempt and now - found.heartbeat_at > lease_secs / 10:
        with database.write() as sql:
            # Another process, such as one that opened the run only to load, has called it finished.
            revived = beat.leads and row(sql, run, lock=True).state == "finished"
            update(sql, run, heartbeat_at=now, **({"state": "running"} if revived else {}))
    return Pulse(found.state, found.attempt, min(_HEARTBEAT_SECS, lease_secs / 4))


def delete(database: Database, run: RunKey, force: bool) -> None:
    with database.locked(run.project.id) as sql:
        if not force and (tag := sql.scalar(sa.select(tags.c.tag).filter_by(run_id=run.id).limit(1))):
            raise Conflict(
                f"{run} has a checkpoint tagged {tag}; untag it first, or use force", "entry_tagged"
            )
        if not force and (forks := waiting_forks(sql, run)):
            raise Conflict(
                f"{run} has a fork that has saved nothing yet: {min(forks.values())}; use force",
                "entry_forked",
            )
        update(sql, run, name=None, retention_due_at=None)
        records.note_run(sql, run.id)


def describe(database: Database, run: RunKey, lease_secs: float) -> Run:
    with database.read() as sql:
        return _describe(row(sql, run), run.project, lease_secs)


def listing(
    database: Database, project: ProjectKey, cursor: str | None, limit: int, lease_secs: float
) -> Page[Run]:
    query = sa.select(runs).where(runs.c.project_id == project.id, runs.c.name.is_not(None))
    with database.read() as sql:
        rows, following = page(sql, query, runs.c.name, cursor, limit, bulky=(runs.c.config, runs.c.reason))
    return Page([_describe(found, project, lease_secs) for found in rows], following)


def create(sql: sa.Connection, project: ProjectKey, name: str, parent: str | None, now: float) -> int:
    fresh = sa.insert(runs).values(
        uid=secrets.token_hex(8),
        project_id=project.id,
        name=name,
        state="running",
        attempt=1,
        last_version=0,
        config={},
        retention=Retention(),
        parent=parent,
        created_at=now,
        heartbeat_at=now,
    )
    run_id: int = sql.execute(fresh.returning(runs.c.id)).scalar_one()
    sql.execute(
        sa.insert(attempts).values(
            run_id=run_id, number=1, last_version=MAX_INT, last_step=MAX_INT, created_at=now
        )
    )
    return run_id


def _settings(found: Any, wanted: RunSettings | RunChange) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if wanted.config is not None:
        values["config"] = wire.parse(wire.Document, found.config | wanted.config, "the run's config")
    if wanted.retention is not None:
        values |= {"retention": wanted.retention, "retention_due_at": time.time()}
    return values


def _is_news(found: Any, values: dict[str, Any]) -> bool:
    """Every rank of a job opens its run with the same settings, and one record of them is enough."""
    lasting = values.keys() & {"state", "reason", "config", "retention"}
    return any(wire.dumps(values[name]) != wire.dumps(getattr(found, name)) for name in lasting)


def _describe(found: Any, project: ProjectKey, lease_secs: float) -> Run:
    return Run(
        id=found.uid,
        project=project.name,
        name=found.name,
        state=state_of(found, lease_secs),
        reason=found.reason,
        attempt=found.attempt,
        config=found.config,
        retention=retention_of(found),
        parent=found.parent,
        created_at=found.created_at,
        heartbeat_at=found.heartbeat_at,
    )
