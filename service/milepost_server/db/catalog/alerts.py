"""Notices runs that have diverged or been lost, and tells webhooks of those and of a run's end.

Each is noted in the run's row, in the transaction that queues its messages. So any number of replicas may
look at once, and it is announced once.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import OFFLINE_PREFIX
from milepost_core.protocol.errors import RunNotFound, ServiceUnavailable
from milepost_core.protocol.fields import shortened
from milepost_core.protocol.webhooks import EventType
from milepost_server.db import tables, webhooks
from milepost_server.db.catalog import health, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes

_runs, _projects = tables.runs.c, tables.projects.c
_RUNS_A_ROUND, _REASON_CHARACTERS = 1000, 1000
_JUDGED_AT_ONCE = 10


def judge(database: Database, *which: sa.ColumnElement[bool], limit: int | None = _RUNS_A_ROUND) -> None:
    """Look for divergence in runs whose history has changed."""
    for run in find(database, _runs.unjudged > 0, *which, limit=limit):
        with contextlib.suppress(RunNotFound):
            _judge(database, run)


def judge_runs(database: Database, run_ids: Sequence[int]) -> None:
    """The background judges every run within seconds. A reader does a few, to see what was just logged."""
    with contextlib.suppress(ServiceUnavailable):  # a database that takes no writes can still be read
        judge(database, _runs.id.in_(run_ids), limit=_JUDGED_AT_ONCE)


def find_lost(database: Database, lease_secs: float) -> None:
    unannounced = _runs.lost_at.is_distinct_from(_runs.heartbeat_at), _runs.contested.is_(None)
    for run in find(database, runs.in_state("lost", lease_secs), *unannounced, limit=_RUNS_A_ROUND):
        with contextlib.suppress(RunNotFound), database.shared(run.project.id, run.name) as sql:
            found = runs.row(sql, run, lock=True)
            if runs.state_of(found, lease_secs) == "lost" and found.lost_at != found.heartbeat_at:
                runs.update(sql, run, lost_at=found.heartbeat_at)
                # Nothing is heard of an offline job between one sync and the next.
                if not (found.holding.get("job") or "").startswith(OFFLINE_PREFIX):
                    _tell(
                        sql,
                        run,
                        "run.lost",
                        "is lost: its job has fallen silent",
                        last_heard_at=found.heartbeat_at,
                    )


def note_end(sql: sa.Connection, run: RunKey, state: str, reason: str | None) -> None:
    if state == "finished":
        _tell(sql, run, "run.finished", "has finished")
    elif state == "failed":
        cause = f": {shortened(reason, _REASON_CHARACTERS)}" if reason else ""
        _tell(sql, run, "run.failed", f"has failed{cause}", reason=reason)


def _judge(database: Database, run: RunKey) -> None:
    with database.read() as sql:
        before, step = runs.row(sql, run), health.diverged_at(sql, run)
    with database.shared(run.project.id, run.name) as sql:
        found = runs.row(sql, run, lock=True)
        if found.unjudged is None or found.attempt != before.attempt:
            return  # another process has seen as much, or more
        left = None if found.unjudged == before.unjudged else found.unjudged
        runs.update(sql, run, diverged_step=step, unjudged=left)
        if step is not None and _is_news(sql, found, step):
            runs.update(sql, run, diverged_attempt=found.attempt)
            notes.note_run(sql, run.id)
            _tell(sql, run, "run.diverged", f"has diverged at step {step}", step=step)


def _is_news(sql: sa.Connection, run: Any, step: int) -> bool:
    """An attempt diverges once. One that resumes from after a divergence only inherits it."""
    if run.diverged_attempt in (None, run.attempt):
        return run.diverged_attempt is None
    own = sa.select(tables.attempts.c.from_step).filter_by(run_id=run.id, number=run.attempt)
    from_step = sql.scalar(own)
    return run.diverged_step is None or from_step is None or step > from_step


def _tell(sql: sa.Connection, run: RunKey, kind: EventType, what: str, **data: Any) -> None:
    def make() -> webhooks.Message:
        version = health.last_healthy_version(sql, run, health.diverged_at(sql, run))
        healthy = version and f"{run}@{version}"
        advice = f"The last healthy checkpoint is {healthy}." if healthy else "It has no healthy checkpoint."
        return webhooks.Message(
            f"{run} {what.rstrip('.')}. {advice}", run.name, data | {"last_healthy": healthy}
        )

    webhooks.emit(sql, run.project, kind, make)


def find(database: Database, *which: sa.ColumnElement[bool], limit: int | None = None) -> Iterator[RunKey]:
    """Those heard from last come first, so that old runs which wait after an upgrade delay no live one."""
    query = (
        sa.select(_runs.id, _runs.name, _projects.id, _projects.uid, _projects.name)
        .join_from(tables.runs, tables.projects)
        .where(_runs.name.is_not(None), *which)
        .order_by(_runs.heartbeat_at.desc())
    )
    with database.read() as sql:
        rows = sql.execute(query.limit(limit)).all()
    return (RunKey(row[0], row[1], ProjectKey(*row[2:])) for row in rows)
