"""Turns rows into metrics: every column of numbers is one, and a row may leave any of them out."""

import array
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milepost_core.analysis import losses, rows
from milepost_core.analysis.points import FIELDS, METRIC_ROW, Points, build, in_order
from milepost_core.analysis.rows import Row, field_named, wrong
from milepost_core.protocol import wire
from milepost_core.protocol.errors import InvalidRequest, TooLarge
from milepost_core.protocol.fields import MetricName, brief

# In a table with a row for each value, as `milepost export` writes it, one of these names the metric.
_NAMING = ("name", "metric", "key", "tag")
_GUARDED_FORMULA = re.compile(r"^'(?=\s*[=+@'-])")


@dataclass
class _Column:
    steps: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    values: "array.array[float]" = field(default_factory=lambda: array.array("d"))
    texts: int = 0
    first_text: InvalidRequest | None = None


def collect(found: Iterable[Row], warnings: list[str], max_names: int | None) -> dict[str, Points]:
    columns: dict[str, _Column] = {}
    empty = []
    for line, pairs in found:
        step, given = _cells(pairs, line)
        if not given:
            empty.append(line)
        for name, value in given.items():
            if name not in columns:
                if len(columns) == max_names:
                    raise TooLarge(f"the body names over {max_names:,} metrics; send it in parts")
                columns[wire.parse(MetricName, name, f"line {line}: a metric's name")] = _Column()
            column = columns[name]
            try:
                column.values.append(rows.number(value, name, line))
                column.steps.append(step)
            except InvalidRequest as error:
                column.texts, column.first_text = column.texts + 1, column.first_text or error
    series = {name: _points(name, each, warnings) for name, each in columns.items() if _is_metric(name, each)}
    if empty and FIELDS[0] in series:
        raise rows.NoNorm.at(empty[0])
    if (empty or columns) and not series:
        raise wrong(min(empty, default=1), "there is no grad_norm, and no other number beside the step")
    if empty:
        warnings.append(f"{len(empty):,} row(s), from line {empty[0]} on, have no value, and were left out")
    if texts := [brief(name) for name in columns if name not in series]:
        warnings.append(f"text is not a metric, so these were left out: {', '.join(texts)}")
    return series


def _cells(pairs: Sequence[tuple[str, Any]], line: int) -> tuple[int, dict[str, Any]]:
    """The row's step, and its other values by name, without the blanks."""
    given: dict[str, Any] = {}
    for key, value in _flattened(pairs):
        if (name := field_named(key) or key.strip()) and not rows.is_blank(value):
            rows.put_once(given, name, value, line)
    step = rows.step(given.pop(rows.step_key(given) or "step", None), line)
    lowered = {name.lower(): value for name, value in given.items()}
    naming = next((key for key in _NAMING if key in lowered), None)
    if naming and "value" in lowered:
        name = _GUARDED_FORMULA.sub("", str(lowered[naming]))
        return step, {field_named(name) or name: lowered["value"]}
    return step, given


def _flattened(pairs: Sequence[tuple[str, Any]], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """An object within a record gives names such as `dice/liver`."""
    for key, value in pairs:
        if isinstance(value, tuple) and depth < wire.MAX_DEPTH:
            yield from ((f"{key}/{name}", inner) for name, inner in _flattened(value, depth + 1))
        else:
            yield key, value


def _is_metric(name: str, column: _Column) -> bool:
    """A column of notes may hold a number, but a column of numbers may hold no note."""
    if column.first_text and (
        len(column.steps) > column.texts or name in FIELDS or losses.is_training_loss(name)
    ):
        raise column.first_text
    return not column.texts


def _points(name: str, column: _Column, warnings: list[str]) -> Points:
    logged = build(METRIC_ROW, column.steps, column.values)
    points = in_order(logged)
    kept = points["values"][np.searchsorted(points["step"], logged["step"])]
    replaced = logged["step"][(kept.view(np.uint64) != logged["values"].view(np.uint64))[:, 0]]
    # Lightning logs the end of one epoch and the start of the next at the same step.
    if len(replaced) and name != "epoch":
        warnings.append(
            f"{name} has several values at {len(set(replaced)):,} step(s), from {replaced[0]} on; "
            "the last of each counts"
        )
    return points
