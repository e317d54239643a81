"""The value of a metric for each entry: its own, saved or added later, or else the one logged at its step."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Mode
from milepost_core.protocol.fields import MAX_METRICS
from milepost_server.db.catalog import runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches
from milepost_server.db.tables import entries, scores
from milepost_server.db.telemetry import series

_NAMES_LISTED = 20


def insert(sql: sa.Connection, entry: Any) -> None:
    """Index an entry's own metrics."""
    owners = {"entry_id": entry.id, "run_id": entry.run_id}
    rows = [owners | {"metric": metric, "value": float(value)} for metric, value in entry.metrics.items()]
    if ranked := [row for row in rows if not math.isnan(row["value"])]:
        sql.execute(sa.insert(scores), ranked)


def reindex(sql: sa.Connection, entry: Any) -> None:
    sql.execute(sa.delete(scores).filter_by(entry_id=entry.id))
    insert(sql, entry)


def note_late(sql: sa.Connection, run: RunKey, names: Collection[str]) -> None:
    """Note that values of these metrics come after the save. The run remembers it, since entries go."""
    found = runs.row(sql, run)
    if new := set(names).difference(found.late_metrics):
        # Of too many names, it forgets the oldest, but never the one that retention goes by.
        ranked_by = runs.retention_of(found).metric
        late = sorted([*found.late_metrics, *sorted(new)], key=lambda name: name == ranked_by)
        runs.update(sql, run, late_metrics=late[-MAX_METRICS:])
        notes.note_run(sql, run.id)


def declined(sql: sa.Connection, run: RunKey, metric: str) -> set[int]:
    """The ids of the entries whose own value is NaN."""
    query = sa.select(entries.c.id, entries.c.metrics).filter_by(run_id=run.id).where(_unranked(metric))
    return {row.id for row in sql.execute(query) if metric in row.metrics}


def saved(sql: sa.Connection, run: RunKey, metric: str) -> dict[int, float]:
    """By entry id. NaN is left out."""
    query = sa.select(scores.c.entry_id, scores.c.value).filter_by(run_id=run.id, metric=metric)
    return {row.entry_id: row.value for row in sql.execute(query)}


def logged(sql: sa.Connection, run_ids: Sequence[int], metric: str, keep: bool = False) -> dict[int, float]:
    """By entry id, for the entries of these runs that were saved without the metric. NaN is left out.

    `keep` stores the values with the entries of one run. The bucket's copy of the telemetry lags, and without
    them the best checkpoint could look unscored after a recovery. That needs the project's lock.
    """
    columns = entries.c["id", "run_id", "step", "name", "superseded_at", "metrics", "logged_metrics"]
    query = sa.select(*columns).where(entries.c.run_id.in_(run_ids), _unranked(metric), entries.c.step >= 0)
    rows = [row for row in sql.execute(query.order_by(entries.c.version)) if metric not in row.metrics]
    history, steps = [row for row in rows if row.superseded_at is None], defaultdict(list)
    for row in history:
        steps[row.run_id].append(row.step)
    at_steps = series.values_at(sql, metric, steps)
    newest = {(row.run_id, row.step, row.name): row.id for row in history}
    values = {row.id: float(row.logged_metrics[metric]) for row in rows if metric in row.logged_metrics}
    changed = []
    for row in history:
        at_step = at_steps.get(row.run_id, {})
        # A job launched again without resuming overwrites the log, with values that are not this entry's.
        if row.step in at_step and (row.id not in values or newest[row.run_id, row.step, row.name] == row.id):
            values[row.id] = at_step[row.step]
            if row.logged_metrics.get(metric) != wire.number(values[row.id]):
                changed.append(
                    {"entry": row.id, "logged_metrics": row.logged_metrics | {metric: values[row.id]}}
                )
    for batch in batches(changed if keep else []):
        sql.execute(sa.update(entries).where(entries.c.id == sa.bindparam("entry")), batch)
        notes.note_entries(sql, run_ids[0], [each["entry"] for each in batch])
    return {entry_id: value for entry_id, value in values.items() if not math.isnan(value)}


def best(
    sql: sa.Connection,
    run: RunKey,
    metric: str,
    mode: Mode,
    at_steps: Mapping[int, float],
    query: sa.Select[Any],
) -> tuple[Any, dict[str, float]] | None:
    """The row of the best entry that a query finds, and its value. Of equals, the newest is the best.

    The index ranks the saved values, and the best of them competes with `at_steps`, which is from `logged`.
    """
    among = query.with_only_columns(entries.c.id, entries.c.version)
    own = scores.c.entry_id == entries.c.id, scores.c.run_id == run.id, scores.c.metric == metric
    order = scores.c.value.asc() if mode == "min" else scores.c.value.desc(), entries.c.version.desc()
    leader = among.add_columns(scores.c.value).where(*own).order_by(*order).limit(1)
    rivals = [(row.version, row.id, row.value) for row in sql.execute(leader)]
    if at_steps:
        others = sql.execute(among.where(_unranked(metric)))
        rivals += [(row.version, row.id, at_steps[row.id]) for row in others if row.id in at_steps]
    if not rivals:
        return None
    pick = min if mode == "min" else max
    _, entry_id, value = pick(sorted(rivals, reverse=True), key=lambda rival: rival[2])
    return sql.execute(sa.select(entries).filter_by(id=entry_id)).one(), {metric: value}


def of_entry(row: Any) -> dict[str, float]:
    """An entry's metrics. JSON holds those that are not finite as text."""
    both: Mapping[str, Any] = row.logged_metrics | row.metrics
    return {metric: float(value) for metric, value in both.items()}


def explain_absence(sql: sa.Connection, run: RunKey, metric: str) -> str:
    """Why no checkpoint can be ranked by this metric, with the names that the user may have meant."""
    in_saves = sorted(sql.scalars(sa.select(scores.c.metric).filter_by(run_id=run.id).distinct()))
    in_log = series.metric_names(sql, run)
    absent = f"no checkpoint of {run} has the metric {metric}"
    if metric in in_log:
        return f"{absent}: it is logged, but as a number at none of their steps"
    if not (names := [name for name in dict.fromkeys(in_saves + in_log) if name != metric]):
        return f"{absent}, and the run has no other metric"
    more = f" and {len(names) - _NAMES_LISTED:,} more" * (len(names) > _NAMES_LISTED)
    return f"{absent}; the run has {', '.join(names[:_NAMES_LISTED])}{more}"


def _unranked(metric: str) -> sa.ColumnElement[bool]:
    return ~sa.exists().where(scores.c.entry_id == entries.c.id, scores.c.metric == metric)
