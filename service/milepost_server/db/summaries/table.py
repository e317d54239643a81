"""A page of the table of runs, or of their best checkpoints.

The search's indexes apply the filters that /v1 has. A table also sorts by, and compares, what has no index,
so it reads that one column for all runs. Everything else is read for the page alone.
"""

import contextlib
import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Mode, Selector
from milepost_core.protocol.errors import InvalidRequest, NotFound
from milepost_core.protocol.references import Address
from milepost_core.protocol.search import RunFilter
from milepost_server.db import tables
from milepost_server.db.catalog import entries, runs
from milepost_server.db.search import queries
from milepost_server.db.summaries.columns import FIELDS, Source

PAGE_ROWS = 50

_COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}
_CONDITION = re.compile(r"(.+) ([<>]=?|=) (\S+)", re.DOTALL)
_DIGITS = re.compile(r"\d{1,30}")


@dataclass(frozen=True)
class Question:
    """Each word of `text` must be in a run's name, labels or notes. `where` is as `max:val_acc > 0.9`."""

    wanted: RunFilter
    text: str
    where: Sequence[str]
    page: int


def of_runs(source: Source, question: Question, sort: str, keys: Sequence[str]) -> dict[str, Any]:
    """`sort` is a column's key, after a minus to descend. A row has the fields, and the columns of `keys`."""
    values = source.values(sort.removeprefix("-"))
    names, place = _page(_sorted(_matching(source, question), values, sort.startswith("-")), question.page)
    shown = dataclasses.replace(source, names=names)
    shown.judge()
    columns = {key: shown.values(key) for key in (*FIELDS, *keys)}
    rows = {
        row["name"]: row | {key: wire.plain(column.get(row["name"])) for key, column in columns.items()}
        for row in shown.overview()
    }
    return place | {"items": [rows[name] for name in names if name in rows]}


def of_best(source: Source, question: Question, metric: str, mode: Mode) -> dict[str, Any]:
    """The best checkpoint of each run that has one, best first."""
    values = source.values(f"saved_{mode}:{metric}")
    scored = [name for name in _matching(source, question) if not math.isnan(values.get(name, math.nan))]
    names, place = _page(_sorted(scored, values, mode == "max"), question.page)
    items, selector = [], Selector(best=True, metric=metric, mode=mode)
    with source.database.read() as sql:
        for name in names:
            with contextlib.suppress(NotFound):  # deleted just now
                run = runs.find_in(sql, Address(source.project.name, name))
                items.append(wire.plain(entries.describe_one(sql, run, selector)[0]))
    return place | {"items": items}


def _matching(source: Source, question: Question) -> list[str]:
    names = queries.names(source.database, source.project, question.wanted, source.lease_secs)
    if words := question.text.casefold().split():
        rows = source.rows(*tables.runs.c["labels", "notes"])
        texts = ((row.name, " ".join([row.name, *row.labels, row.notes]).casefold()) for row in rows)
        found = {name for name, text in texts if all(word in text for word in words)}
        names = [name for name in names if name in found]
    for key, sign, bound in map(_condition, question.where):
        values, holds = source.values(key), _COMPARISONS[sign]
        names = [name for name in names if _is_number(values.get(name)) and holds(values[name], bound)]
    return names


def _condition(text: str) -> tuple[str, str, float]:
    if found := _CONDITION.fullmatch(text):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return found[1], found[2], kind(found[3])
    raise InvalidRequest(
        f"a condition compares a column with a number, as in 'max:val_acc > 0.9', not {text!r}"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _sorted(names: Iterable[str], values: dict[str, Any], descending: bool) -> list[str]:
    """Whichever way it goes, runs with no value come last, and NaN just before them. Ties go by name."""
    valued, broken, lacking = [], [], []
    for name in sorted(names, key=_natural):
        if (value := values.get(name)) in (None, "", []):
            lacking.append(name)
        elif isinstance(value, float) and math.isnan(value):
            broken.append(name)
        else:
            valued.append(name)
    return sorted(valued, key=lambda name: _rank(values[name]), reverse=descending) + broken + lacking


def _rank(value: Any) -> tuple[int, Any]:
    """A setting may have another type in each run. Numbers come before the rest."""
    return (0, value) if _is_number(value) else (1, _natural(str(value)))


def _natural(text: str) -> str:
    """run-9 comes before run-10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(30), text.casefold())


def _page(names: list[str], page: int) -> tuple[list[str], dict[str, Any]]:
    """Past the end is the last page, since runs may have gone."""
    page = min(page, max(len(names) - 1, 0) // PAGE_ROWS)
    return names[page * PAGE_ROWS : (page + 1) * PAGE_ROWS], {"total": len(names), "page": page}
