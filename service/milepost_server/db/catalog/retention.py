"""Applies retention to a run."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Notice, Prune, Retention, Verdict
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import MAX_BATCH
from milepost_core.protocol.retention import UNRANKED, Candidate, judge
from milepost_server.db import audit, tables
from milepost_server.db.catalog import entries, followers, health, runs, scores
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import Database
from milepost_server.db.telemetry import series


def prune(database: Database, run: RunKey, wanted: Prune, is_asked: bool = False) -> list[Verdict]:
    """Judge every entry and, unless it is a dry run, delete those that nothing keeps.

    The audit log notes a pruning that `is_asked` for, and not the routine work of the run's own rules.
    """
    deleted: list[Verdict] = []
    while True:
        # The telemetry is analysed before the run's turn is taken.
        with database.read() as sql:
            before = runs.row(sql, run)
            rules = wanted.retention or runs.retention_of(before)
            metric = rules.metric if wanted.retention and rules.keep_best else None
            if metric and not (scores.saved(sql, run, metric) or scores.logged(sql, [run.id], metric)):
                raise InvalidRequest(scores.explain_absence(sql, run, metric))
            # A divergence takes some steps to confirm, and the last healthy checkpoint must outlast them.
            diverged_step = None if rules.keeps_everything() else health.diverged_at(sql, run, suspected=True)
            if wanted.dry_run:
                return _judge(sql, run, rules, diverged_step, database.back_at, is_locked=False)[0]
        with database.shared(run.project.id, run.name) as sql:
            found = runs.row(sql, run, lock=True)
            if (found.attempt, found.retention) != (before.attempt, before.retention):
                continue
            verdicts, due_at, ids = _judge(sql, run, rules, diverged_step, database.back_at, is_locked=True)
            if wanted.only is not None:
                agreed = set(wanted.only)
                verdicts = [
                    v
                    if v.keep or v.version in agreed
                    else Verdict(v.version, v.step, True, ["not agreed to"])
                    for v in verdicts
                ]
            doomed = [verdict for verdict in verdicts if not verdict.keep]
            if (versions := [verdict.version for verdict in doomed[:MAX_BATCH]]) and is_asked:
                audit.record(sql, run.project, "run.pruned", str(run), versions=versions)
            entries.remove(sql, run.id, [ids[version] for version in versions])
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


def after_commit(database: Database, run: RunKey, version: int) -> list[Notice]:
    """Apply the run's own rules, and return what the job should be told about them."""
    if not _is_quick(database, run, version):
        return []
    verdicts = prune(database, run, Prune())
    # With one save point, the value may be about to be logged.
    save_points = {-verdict.version if verdict.step is None else verdict.step for verdict in verdicts}
    if len(save_points) < 2 or UNRANKED not in verdicts[-1].reasons:
        return []
    with database.read() as sql:
        cause = scores.explain_absence(sql, run, str(runs.retention_of(runs.row(sql, run)).metric))
    return [Notice("no_metric_value", f"retention deletes nothing while {cause}")]


def catch_up(database: Database, run: RunKey) -> None:
    """Apply the run's own rules after a score has come or a hold has ended."""
    if _is_quick(database, run):
        enforce(database, run)


def _is_quick(database: Database, run: RunKey, last_version: int | None = None) -> bool:
    """Judging reads every entry. With many, collection does it, so that a commit's cost stays flat."""
    if last_version is not None and last_version <= MAX_BATCH:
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


def outlook(sql: sa.Connection, run: RunKey, back_at: float) -> tuple[set[int], set[int]]:
    """The versions that the run's rules do not keep now, and those that they will not keep once aged."""
    rules, now = runs.retention_of(runs.row(sql, run)), time.time()
    if rules.keeps_everything():
        return set(), set()
    candidates, _ = _candidates(sql, run, rules, now, back_at, is_locked=False)
    last_healthy = health.last_healthy_version(sql, run, health.diverged_at(sql, run, suspected=True))
    unkept, aging = (
        {verdict.version for verdict in judge(candidates, rules, last_healthy, at)[0] if not verdict.keep}
        for at in (now, sys.float_info.max)
    )
    return unkept, aging


def _judge(
    sql: sa.Connection,
    run: RunKey,
    rules: Retention,
    diverged_step: int | None,
    back_at: float,
    is_locked: bool,
) -> tuple[list[Verdict], float | None, dict[int, int]]:
    """The verdicts, when to look again, and each version's row id."""
    now = time.time()
    candidates, ids = _candidates(sql, run, rules, now, back_at, is_locked)
    verdicts, due_at = judge(candidates, rules, health.last_healthy_version(sql, run, diverged_step), now)
    return verdicts, due_at, ids


def _candidates(
    sql: sa.Connection, run: RunKey, rules: Retention, now: float, back_at: float, is_locked: bool
) -> tuple[list[Candidate], dict[int, int]]:
    table, tags = tables.entries.c, tables.tags.c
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
    score_of, awaiting = _scores(sql, run, rules, rows, is_locked)
    held = followers.held_until(sql, run, rows, now, back_at, is_locked)
    displaced = runs.row(sql, run).holding.get("displaced", [])
    contested = {hold["attempt"] for hold in displaced if hold["heard"]}
    damaged = objects.damaged_entries(sql, run.project)
    forks = runs.waiting_forks(sql, run)
    named, formerly = defaultdict(list), defaultdict(list)
    for alias in sql.execute(sa.select(tables.aliases).filter_by(project_id=run.project.id)):
        named[alias.entry_id].append(alias.name)
        formerly[alias.previous_id].append((alias.name, alias.moved_at))
    candidates = [
        Candidate(
            *(row.version, row.attempt, row.step, row.created_at, row.superseded_at),
            tagged=row.id in tagged,
            damaged=row.id in damaged,
            score=score_of.get(row.id),
            name=row.name,
            forks=forks.get(row.version, ()),
            awaits_score=row.id in awaiting,
            contested=row.superseded_at is not None and row.attempt in contested,
            held_until=held[row.id],
            aliases=named.get(row.id, ()),
            former_aliases=formerly.get(row.id, ()),
        )
        for row in rows
    ]
    return candidates, {row.version: row.id for row in rows}


def _scores(
    sql: sa.Connection, run: RunKey, rules: Retention, rows: Sequence[Any], is_locked: bool
) -> tuple[dict[int, float], set[int]]:
    """Each entry's value, and the ids of the entries that have none and may still get one.

    A value can come late only where the values come by the log or by updates, as they do from an evaluator.
    """
    if not (rules.keep_best and rules.metric):
        return {}, set()
    logged = scores.logged(sql, [run.id], rules.metric, keep=is_locked)
    values = scores.saved(sql, run, rules.metric) | logged
    newest = next((row.id for row in reversed(rows) if row.id in values and not row.superseded_at), None)
    last_logged = series.last_step(sql, run, rules.metric) if newest in logged else None
    awaiting = set()
    if last_logged is not None:
        awaiting = {row.id for row in rows if row.step is not None and row.step > last_logged}
    if rules.metric in runs.row(sql, run).late_metrics:
        awaiting |= _unanswered(rows, values.keys() | scores.declined(sql, run, rules.metric))
    return values, awaiting - values.keys()


def _unanswered(rows: Sequence[Any], answered: set[int]) -> set[int]:
    """Updates come in any order, so every entry waits for its own.

    The exception is one such as an optimizer's state: its step has a value, and no entry of its name has.
    """
    scored = [row for row in rows if row.id in answered and not row.superseded_at]
    steps, names = {row.step for row in scored} - {None}, {row.name for row in scored}
    return {row.id for row in rows if row.step not in steps or row.name in names} - answered
