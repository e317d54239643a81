"""Runs: finding, making, configuring, describing and deleting them."""

import secrets
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import (
    VISITOR,
    Provenance,
    Retention,
    Run,
    RunChange,
    RunLabels,
    RunSettings,
    RunState,
)
from milepost_core.protocol.errors import Conflict, RunNotFound
from milepost_core.protocol.fields import MAX_INT
from milepost_core.protocol.guards import Guards
from milepost_core.protocol.references import Address
from milepost_server.db import audit
from milepost_server.db.catalog.projects import ProjectKey, require_living
from milepost_server.db.database import Database, announce
from milepost_server.db.journal import notes
from milepost_server.db.tables import aliases, attempts, entries, projects, runs, tags

# The kind of topic that has a run's id as its key, and the columns that its followers wait on.
TOPIC = "run"
_FOLLOWED = {"last_version", "state", "name"}
_INDEXED = {"name", "config", "labels"}
# The values that delete a run.
DELETED = {"name": None, "retention_due_at": None, "contested": None, "unindexed": 1, "unjudged": None}
# Stands for the name of a fork in another project, which the token may not reach.
FOREIGN_FORK = "in another project"
# After an outage of the service, a job that is alive sends a heartbeat within this time.
RECONNECT_SECS = 10


@dataclass(frozen=True)
class RunKey:
    """A run, and the job on whose behalf it is addressed, if the request named one."""

    id: int
    name: str
    project: ProjectKey
    job: str | None = None

    def __str__(self) -> str:
        return f"{self.project.name}/{self.name}"


_FIND = (
    sa.select(runs.c.id, projects.c.id, projects.c.uid, runs.c.uid)
    .join_from(runs, projects)
    .where(projects.c.name == sa.bindparam("project"), runs.c.name == sa.bindparam("run"))
)
# Nearly every request runs these, and building a statement costs more than running it.
_ROW = sa.select(runs).where(runs.c.id == sa.bindparam("id"), runs.c.name == sa.bindparam("name"))
_LOCKED_ROW = _ROW.with_for_update(key_share=True)
_UPDATE = sa.update(runs).where(runs.c.id == sa.bindparam("run_id"))


def find(database: Database, address: Address, uid: str | None = None) -> RunKey:
    with database.glance() as sql:
        return find_in(sql, address, uid)


def find_in(sql: sa.Connection, address: Address, uid: str | None = None) -> RunKey:
    """With `uid`, only the run of that id will do."""
    found = sql.execute(_FIND, {"project": address.project, "run": address.run}).first()
    if uid is not None and (found is None or found[3] != uid):
        namesake = ", and another run has its name now" * (found is not None)
        raise RunNotFound(f"the run {address} that this job opened has been deleted{namesake}", "run_deleted")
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
    if not _INDEXED.isdisjoint(values):
        values["unindexed"] = 1
    sql.execute(_UPDATE, {"run_id": run.id, **values})
    if not _FOLLOWED.isdisjoint(values):
        announce(sql, (TOPIC, run.id))


def has_saved(database: Database, run: RunKey) -> bool:
    with database.read() as sql:
        return bool(row(sql, run).last_version)


def retention_of(found: Any) -> Retention:
    return wire.parse(Retention, found.retention)


def state_of(found: Any, lease_secs: float) -> RunState:
    silent = found.state == "running" and time.time() - found.heartbeat_at > lease_secs
    state: RunState = "lost" if silent else found.state
    return state


def in_state(state: RunState, lease_secs: float, table: sa.FromClause = runs) -> sa.ColumnElement[bool]:
    """`state_of` as a condition."""
    if state not in ("running", "lost"):
        return table.c.state == state
    is_silent = table.c.heartbeat_at < time.time() - lease_secs
    return (table.c.state == "running") & (is_silent if state == "lost" else ~is_silent)


def named_attempt(sql: sa.Connection, run: RunKey, found: Any, number: int | None) -> int | None:
    """The attempt that a request means by this number.

    Those who merely joined an attempt that has been given back go on in the one that got the run back.
    """
    while number is not None and number != found.attempt:
        named = sql.execute(sa.select(attempts).filter_by(run_id=run.id, number=number)).first()
        if named is None:
            raise Conflict(f"{run} has no attempt {number}; it may have been deleted and made anew")
        # A spool may be that of the job that started the attempt.
        if named.returned_to is None or run.job in (named.job, VISITOR):
            break
        number = named.returned_to
    return number


def note_write(sql: sa.Connection, run: RunKey, claimed: int | None) -> int:
    """Lock the run for a write, and return the write's attempt: the one that it names, or the current one."""
    found = row(sql, run, lock=True)
    attempt: int = named_attempt(sql, run, found, claimed) or found.attempt
    # The dashboard goes by the heartbeat to see what is new. A visitor must not keep a dead job alive.
    is_holder = run.job == found.holding.get("job") and run.job != VISITOR
    if attempt == found.attempt and (is_holder or (run.job in (None, VISITOR) and found.state != "running")):
        update(sql, run, heartbeat_at=time.time())
    return attempt


def waiting_forks(sql: sa.Connection, run: RunKey) -> dict[int, list[str]]:
    """The names of the forks that have saved nothing yet, by the version that they would resume from."""
    waiting = defaultdict(list)
    for fork in unsaved_forks(sql, f"{run}@"):
        name = fork.name if fork.project_id == run.project.id else FOREIGN_FORK
        waiting[int(fork.parent.partition("@")[2])].append(name)
    return dict(waiting)


def unsaved_forks(sql: sa.Connection, prefix: str) -> list[Any]:
    """The runs that have saved nothing, and whose parent's name begins so."""
    forks = sa.select(*runs.c["parent", "name", "project_id"]).filter_by(last_version=0)
    found = sql.execute(
        forks.where(runs.c.name.is_not(None), runs.c.parent.startswith(prefix, autoescape=True))
    )
    return [fork for fork in found if fork.parent.startswith(prefix)]  # SQLite's LIKE ignores case


def alias_names(sql: sa.Connection, *which: sa.ColumnElement[bool]) -> list[str]:
    """Those that name an entry which meets the conditions."""
    return list(sql.scalars(sa.select(aliases.c.name).join(entries).where(*which).order_by(aliases.c.name)))


def configure(sql: sa.Connection, run: RunKey, wanted: RunSettings | RunChange) -> bool:
    """Set the config, the retention, the labels and the notes, and say whether that changed anything."""
    found = row(sql, run, lock=True)
    values: dict[str, Any] = {}
    if wanted.config is not None:
        values["config"] = wire.parse(wire.Document, found.config | wanted.config, "the run's config")
    if wanted.retention is not None:
        values["retention"] = wanted.retention
        update(sql, run, retention_due_at=time.time())
    if isinstance(wanted, RunSettings):
        labels = {*found.labels, *(wanted.labels or ())}
        values["notes"] = found.notes or wanted.notes or ""
        # A later job is not the one that the run came from.
        values["provenance"] = found.provenance or (None if found.last_version else wanted.provenance)
    else:
        labels = {*found.labels, *(wanted.add_labels or ())}.difference(wanted.remove_labels or ())
        values["notes"] = found.notes if wanted.notes is None else wanted.notes
    values["labels"] = wire.parse(RunLabels, sorted(labels), "the run's labels")
    # Every rank of a job opens its run with the same settings, and one journal entry is enough.
    is_news = any(wire.dumps(value) != wire.dumps(getattr(found, name)) for name, value in values.items())
    if is_news:
        update(sql, run, **values)
    return is_news


def delete(database: Database, run: RunKey, force: bool) -> None:
    with database.shared(run.project.id, run.name) as sql:
        found = row(sql, run, lock=True)
        tagged = sql.scalars(sa.select(tags.c.tag).filter_by(run_id=run.id).distinct()).all()
        forks = [name for names in waiting_forks(sql, run).values() for name in names]
        Guards(list(tagged), forks, alias_names(sql, entries.c.run_id == run.id)).check(str(run), force)
        count = sql.scalar(sa.select(sa.func.count()).select_from(entries).filter_by(run_id=run.id))
        update(sql, run, **DELETED)
        audit.record(sql, run.project, "run.deleted", str(run), id=found.uid, checkpoints=count, force=force)
        notes.note_run(sql, run.id)


def describe(database: Database, run: RunKey, lease_secs: float) -> Run:
    with database.read() as sql:
        return as_run(row(sql, run), run.project.name, lease_secs)


def create(sql: sa.Connection, project: ProjectKey, name: str, parent: str | None, job: str | None) -> int:
    """The job holds the new run. A visitor would never end it, so its run is finished from the start."""
    require_living(sql, project)
    now = time.time()
    fresh = sa.insert(runs).values(
        uid=secrets.token_hex(8),
        project_id=project.id,
        name=name,
        state="finished" if job == VISITOR else "running",
        holding={"job": job},
        attempt=1,
        last_version=0,
        config={},
        retention=Retention(),
        parent=parent,
        created_at=now,
        heartbeat_at=now,
        created_by=project.actor,
        unjudged=None,
    )
    run_id: int = sql.execute(fresh.returning(runs.c.id)).scalar_one()
    sql.execute(
        sa.insert(attempts).values(
            run_id=run_id, number=1, last_version=MAX_INT, last_step=MAX_INT, created_at=now
        )
    )
    return run_id


def as_run(found: Any, project: str, lease_secs: float) -> Run:
    return Run(
        id=found.uid,
        project=project,
        name=found.name,
        state=state_of(found, lease_secs),
        reason=found.reason,
        attempt=found.attempt,
        config=found.config,
        retention=retention_of(found),
        parent=found.parent,
        created_at=found.created_at,
        heartbeat_at=found.heartbeat_at,
        labels=found.labels,
        notes=found.notes,
        created_by=found.created_by,
        provenance=found.provenance and Provenance(**found.provenance),
        diverged_step=found.diverged_step,
    )
