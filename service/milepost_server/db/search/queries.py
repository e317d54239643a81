"""Lists of runs, and the best checkpoint among them.

A query walks one index and tests each row against the others, so its cost follows the page and not the
project. The databases' planners have no statistics that could tell which index to walk, so this chooses.
"""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Entry, Mode, Page, Run, Selector
from milepost_core.protocol.errors import CheckpointNotFound, InvalidRequest
from milepost_core.protocol.fields import MAX_INT
from milepost_core.protocol.search import RunFilter, RunOrder
from milepost_server.db import tables
from milepost_server.db.catalog import alerts, entries, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.paging import fitting, lengths, page
from milepost_server.db.search import summaries, terms

_runs, _terms, _summaries = tables.runs.c, tables.terms.c, tables.summaries.c
# Fewer matches than this are quicker to sort than to come across in another index.
_FEW = 500
_NAMES_COMPARED = 2000
_VALUE_CURSOR = re.compile(r"_after:(\d{1,18}):(-?(?:inf|\d+(?:\.\d+)?(?:e[-+]\d+)?))", re.ASCII)
_BULKY = list(_runs["config", "reason", "notes", "provenance"])
_BY_INDEX = "; ".join(
    f"SET LOCAL {name} = off" for name in ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
)


@dataclass(frozen=True)
class _Condition:
    """`members` selects the id and name of each run that meets it, from an index."""

    members: sa.Select[Any]
    # Whether that index gives them in order of name.
    is_ordered: bool

    def holds(self, run_id: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        """As a scalar subquery, which no planner turns into a join over all the members."""
        own_id = self.members.selected_columns[0]
        return (
            self.members.with_only_columns(own_id)
            .where(own_id == run_id)
            .limit(1)
            .correlate(run_id.table)
            .scalar_subquery()
            .is_not(None)
        )


def listing(
    database: Database,
    project: ProjectKey,
    wanted: RunFilter,
    order: RunOrder,
    metrics: Sequence[str],
    cursor: str | None,
    limit: int,
    lease_secs: float,
) -> Page[Run]:
    """Runs that lack the metric of `order` come last, by name. Each run has the summaries of `metrics`."""
    metrics = list(dict.fromkeys([*metrics, *filter(None, [order.sort])]))
    _catch_up(database, project, wanted, metrics)
    with database.read() as sql:
        search = _Search(sql, project, wanted, lease_secs)
        if order.sort is None:
            found = [(row[0], row[1]) for row in search.by_name(cursor, order.is_descending, limit + 1)]
        else:
            found = search.by_metric(order, cursor, limit + 1)
        bulky = lengths(sql, _BULKY)
        sized = sa.select(_runs.id, bulky, _runs.unjudged).where(
            _runs.id.in_([each for each, _ in found[:limit]])
        )
        about = {row[0]: row for row in sql.execute(sized)}
    count = fitting(about[run_id][1] for run_id, _ in found[:limit])
    ids = [run_id for run_id, _ in found[:count]]
    if unjudged := [run_id for run_id in ids if about[run_id][2]]:
        alerts.judge_runs(database, unjudged)
    with database.read() as sql:
        rows = {row.id: row for row in sql.execute(sa.select(tables.runs).where(_runs.id.in_(ids)))}
        values = summaries.of_runs(sql, ids, metrics)
    items = [
        dataclasses.replace(runs.as_run(rows[each], project.name, lease_secs), metrics=values.get(each, {}))
        for each in ids
        if each in rows and rows[each].name is not None
    ]
    return Page(items, found[count - 1][1] if len(found) > count else None)


def names(database: Database, project: ProjectKey, wanted: RunFilter, lease_secs: float) -> list[str]:
    """Those of all the runs that match."""
    _catch_up(database, project, wanted, [])
    with database.read() as sql:
        return [row[1] for row in _Search(sql, project, wanted, lease_secs).by_name(None, False, MAX_INT)]


def best(
    database: Database, project: ProjectKey, wanted: RunFilter, metric: str, mode: Mode, lease_secs: float
) -> Entry:
    """By the same values as a run's own `best`."""
    _catch_up(database, project, wanted, [metric], must_exist=False)
    with database.read() as sql:
        search = _Search(sql, project, wanted, lease_secs)
        if found := search.by_value(metric, _summaries[f"saved_{mode}"], mode == "max", None, 1):
            name = sql.execute(sa.select(_runs.name).filter_by(id=found[0][0])).scalar_one()
            return entries.describe_one(
                sql, RunKey(found[0][0], name, project), Selector(best=True, metric=metric, mode=mode)
            )[0]
        those = "the runs that match" if wanted != RunFilter() else f"project {project.name}"
        raise CheckpointNotFound(
            f"no checkpoint of {those} has the metric {metric}{_hint(sql, project, metric)}"
        )


def forks(
    database: Database,
    run: RunKey,
    reached: Collection[str] | None,
    cursor: int | None,
    limit: int,
    lease_secs: float,
) -> Page[Run]:
    """Oldest first, in those projects. A run that is older than this one is a fork of an earlier namesake."""
    terms.catch_up(database)
    named = tables.projects.c.name
    with database.read() as sql:
        query = (
            sa.select(tables.runs, named.label("project"))
            .join_from(tables.terms, tables.runs)
            .join(tables.projects)
            .where(
                _terms.term == terms.of_parent(str(run)), _runs.created_at >= runs.row(sql, run).created_at
            )
            .where(_runs.name.is_not(None), sa.true() if reached is None else named.in_(reached))
        )
        rows, following = page(sql, query, _runs.id, cursor, limit, bulky=_BULKY)
    return Page([runs.as_run(row, row.project, lease_secs) for row in rows], following)


def _catch_up(
    database: Database,
    project: ProjectKey,
    wanted: RunFilter,
    metrics: Sequence[str],
    must_exist: bool = True,
) -> None:
    if wanted.labels or wanted.config:
        terms.catch_up(database, project.id)
    if wanted.diverged is not None:
        alerts.judge(database, _runs.project_id + 0 == project.id, limit=None)
    for metric in metrics:
        with database.glance() as sql:
            known = sa.select(_summaries.run_id).filter_by(project_id=project.id, metric=metric).limit(1)
            if must_exist and sql.scalar(known) is None:
                hint = _hint(sql, project, metric)
                raise InvalidRequest(
                    f"no run of {project.name} has the metric {metric}{hint}", "unknown_metric"
                )
        summaries.catch_up(database, project.id, metric)


def _hint(sql: sa.Connection, project: ProjectKey, metric: str) -> str:
    known = [
        name for name in itertools.islice(summaries.names(sql, project), _NAMES_COMPARED) if name != metric
    ]
    near = difflib.get_close_matches(metric, known, 5) or known[:5]
    return f"; among its metrics are {', '.join(near)}" if near else ""


class _Search:
    def __init__(self, sql: sa.Connection, project: ProjectKey, wanted: RunFilter, lease_secs: float) -> None:
        self._sql, self._project = sql, project
        if sql.dialect.name != "sqlite":
            sql.exec_driver_sql(_BY_INDEX)
        self._living = self._on_runs(tables.runs.alias())
        self._conditions = [self._on_terms([terms.of_label(label)]) for label in wanted.labels]
        for key, values in wanted.config.items():
            self._conditions.append(self._on_terms([terms.of_setting(key, value) for value in values]))
        if states := set(wanted.states):
            own = tables.runs.alias()
            in_any = sa.or_(*(runs.in_state(each, lease_secs, own) for each in states))
            self._conditions.append(self._on_runs(own, in_any, is_ordered=len(states) == 1))
        if wanted.diverged is not None:
            own = tables.runs.alias()
            test = own.c.diverged_step >= 0 if wanted.diverged else own.c.diverged_step.is_(None)
            self._conditions.append(self._on_runs(own, test, is_ordered=not wanted.diverged))
        counted = [(self._count(each), not each.is_ordered, at) for at, each in enumerate(self._conditions)]
        count, is_unordered, at = min(counted, default=(_FEW, True, 0))
        self._has_few = count < _FEW
        # The condition whose members are walked.
        self._first = self._living if is_unordered and not self._has_few else self._conditions[at]

    def by_name(self, after: str | None, descending: bool, limit: int, lacking: Any = None) -> Sequence[Any]:
        """Ids and names. `lacking` selects a summary's value that they must not have."""
        run_id, name = self._first.members.selected_columns
        query = self._matching()
        if not self._first.is_ordered:
            name = name + ""  # or the planner would walk all runs by name to save itself a sort
        if after:
            query = query.where(name < after if descending else name > after)
        if lacking is not None:
            query = query.where(lacking.where(_summaries.run_id == run_id).scalar_subquery().is_(None))
        return self._sql.execute(query.order_by(name.desc() if descending else name).limit(limit)).all()

    def by_metric(self, order: RunOrder, cursor: str | None, limit: int) -> list[tuple[int, str]]:
        """Ids, each with the cursor that follows it. For a run without a value, that is its name."""
        column, metric, found = _summaries[order.by or "last"], str(order.sort), []
        if (among_values := _VALUE_CURSOR.fullmatch(cursor or "")) or not cursor:
            after = (float(among_values[2]), int(among_values[1])) if among_values else None
            rows = self.by_value(metric, column, order.is_descending, after, limit)
            found, cursor = [(run_id, f"_after:{run_id}:{value!r}") for run_id, value in rows], None
        if len(found) < limit:
            lacking = sa.select(column).where(_summaries.metric == metric)
            found += [(row[0], row[1]) for row in self.by_name(cursor, False, limit - len(found), lacking)]
        return found

    def by_value(
        self,
        metric: str,
        column: sa.ColumnElement[Any],
        descending: bool,
        after: tuple[float, int] | None,
        limit: int,
    ) -> Sequence[Any]:
        """Ids and values, of the runs that have one."""
        run_id: sa.ColumnElement[Any] = _summaries.run_id
        if self._has_few:
            run_id = self._first.members.selected_columns[0]
            column = (
                sa.select(column)
                .where(_summaries.metric == metric, _summaries.run_id == run_id)
                .scalar_subquery()
            )
            query = self._matching().with_only_columns(run_id, column)
        else:
            tests = [each.holds(run_id) for each in (*self._conditions, self._living)]
            query = (
                sa.select(run_id, column).filter_by(project_id=self._project.id, metric=metric).where(*tests)
            )
        key = sa.tuple_(column, run_id)
        if after:
            query = query.where(key < after if descending else key > after)
        ordered = query.order_by(*(each.desc() if descending else each for each in (column, run_id)))
        return self._sql.execute(ordered.where(column.is_not(None)).limit(limit)).all()

    def _matching(self) -> sa.Select[Any]:
        run_id = self._first.members.selected_columns[0]
        others = (each for each in self._conditions if each is not self._first)
        return self._first.members.where(*(each.holds(run_id) for each in others))

    def _on_runs(
        self, table: sa.FromClause, *tests: sa.ColumnElement[bool], is_ordered: bool = True
    ) -> _Condition:
        """Each condition needs an alias of the table to itself, since one is tested within another."""
        own = table.c.project_id == self._project.id, table.c.name.is_not(None)
        return _Condition(sa.select(table.c.id, table.c.name).where(*own, *tests), is_ordered)

    def _on_terms(self, choices: list[str]) -> _Condition:
        """Of the ways to read a typed value, runs seldom have more than one, and one comes in order."""
        table = tables.terms.alias()
        own = sa.select(table.c.run_id, table.c.name).filter_by(project_id=self._project.id)
        if len(choices) > 1:
            choices = [each for each in set(choices) if self._sql.scalar(own.filter_by(term=each).limit(1))]
        return _Condition(own.where(table.c.term.in_(choices)), len(choices) <= 1)

    def _count(self, condition: _Condition) -> int:
        some = condition.members.limit(_FEW).subquery()
        return self._sql.execute(sa.select(sa.func.count()).select_from(some)).scalar_one()
