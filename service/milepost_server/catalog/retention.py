"""Applies retention to a run."""

import time

import sqlalchemy as sa

from milepost.errors import InvalidRequest
from milepost.protocol.catalog import Prune, Retention, Verdict
from milepost.protocol.fields import MAX_BATCH
from milepost_server.catalog import entries, health, objects, runs, tables
from milepost_server.catalog.database import Database
from milepost_server.catalog.projects import ProjectKey
from milepost_server.catalog.retention_rules import Candidate, judge
from milepost_server.catalog.runs import RunKey


def prune(database: Database, run: RunKey, wanted: Prune) -> list[Verdict]:
    """Judge every entry and, unless it is a dry run, delete those that nothing keeps."""
    deleted: list[Verdict] = []
    while True:
        # Reading the whole history is too slow to do under the project's lock.
        with database.read() as sql:
            before = runs.row(sql, run)
            rules = wanted.retention or runs.retention_of(before)
            if wanted.retention and rules.keep_best:
                ranked = sa.select(tables.scores.c.value).filter_by(run_id=run.id, metric=rules.metric)
                if sql.scalar(ranked.limit(1)) is None:
                    raise InvalidRequest(f"no checkpoint of {run} has the metric {rules.metric}")
            # A rise takes some steps to prove itself, and by then the way back must still be there.
            diverged_step = None if rules.keeps_everything() else health.diverged_at(sql, run, suspected=True)
            if wanted.dry_run:
                return _judge(sql, run, rules, diverged_step)[0]
        with database.locked(run.project.id) as sql:
            found = runs.row(sql, run)
            if (found.attempt, found.retention) != (before.attempt, before.retention):
                continue
            verdicts, due_at, ids = _judge(sql, run, rules, diverged_step)
            if wanted.only is not None:
                agreed = set(wanted.only)
                verdicts = [
                    v
                    if v.keep or v.version in agreed
                    else Verdict(v.version, v.step, True, ["not agreed to"])
                    for v in verdicts
                ]
            doomed = [verdict for verdict in verdicts if not verdict.keep]
            entries.remove(sql, run.id, [ids[verdict.version] for verdict in doomed[:MAX_BATCH]])
            if len(doomed) <= MAX_BATCH:
                if wanted == Prune():
                    runs.update(sql, run, retention_due_at=due_at)
                return sorted(deleted + verdicts, key=lambda verdict: verdict.version)
        deleted += doomed[:MAX_BATCH]


def enforce(database: Database, run: RunKey) -> int:
    """Apply the run's own rules. Returns how many entries that deleted."""
    with database.write() as sql:
        if runs.retention_of(runs.row(sql, run, lock=True)).keeps_everything():
            runs.update(sql, run, retention_due_at=None)
            return 0
    return sum(not verdict.keep for verdict in prune(database, run, Prune()))


def is_quick(database: Database, run: RunKey, last_version: int) -> bool:
    """Judging reads every entry. With many, collection does it, so that a commit's cost stays flat."""
    if last_version <= MAX_BATCH:
        return True
    with database.read() as sql:
        later = sa.select(tables.entries.c.version).filter_by(run_id=run.id).offset(MAX_BATCH).limit(1)
        return sql.scalar(later) is None


def due(database: Database, project: ProjectKey) -> list[RunKey]:
    table = tables.runs
    waiting = (
        table.c.project_id == project.id,
        table.c.name.is_not(None),
        table.c.retention_due_at <= time.time(),
    )
    with database.read() as sql:
        return [
            RunKey(*row, project) for row in sql.execute(sa.select(table.c.id, table.c.name).where(*waiting))
        ]


def _judge(
    sql: sa.Connection, run: RunKey, rules: Retention, diverged_step: int | None
) -> tuple[list[Verdict], float | None, dict[int, int]]:
    """The verdicts, when to look again, and each version's row id."""
    table, scores, tags = tables.entries.c, tables.scores.c, tables.tags.c
    columns = (
        table.id,
        table.version,
        table.attempt,
        table.step,
        table.created_at,
        table.superseded_at,
        table.name,
    )
    rows = sql.execute(sa.select(*columns).filter_by(run_id=run.id).order_by(table.version)).all()
    tagged = set(sql.scalars(sa.select(tags.entry_id).filter_by(run_id=run.id)))
    ranked = sa.select(scores.entry_id, scores.value).filter_by(run_id=run.id, metric=rules.metric)
    score_of = {row.entry_id: row.value for row in sql.execute(ranked)}
    damaged = objects.damaged_entries(sql, run.project)
    forks = runs.waiting_forks(sql, run)
    candidates = [
        Candidate(
            *(row.version, row.attempt, row.step, row.created_at, row.superseded_at),
            tagged=row.id in tagged,
            damaged=row.id in damaged,
            score=score_of.get(row.id),
            name=row.name,
            fork=forks.get(row.version),
        )
        for row in rows
    ]
    last_healthy = health.last_healthy_version(sql, run, diverged_step)
    verdicts, due_at = judge(candidates, rules, last_healthy, time.time())
    return verdicts, due_at, {row.version: row.id for row in rows}
