"""Reads step records and metrics from a file or a request body, as people have them."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from milepost_core.analysis import csv_rows, json_rows, metric_rows, rows
from milepost_core.analysis.history import History
from milepost_core.analysis.points import ABSENT, FIELDS, STEP_ROW, Points, build, in_order
from milepost_core.analysis.rows import NoNorm, Row, field_named, wrong
from milepost_core.protocol.errors import InvalidRequest, TooLarge
from milepost_core.protocol.fields import MAX_BATCH

# The lines around text that was copied out of Markdown.
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_SEPARATORS = b",;| \t\r\n[{"
_SEPARATORS_PER_RECORD = 15
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_history(data: bytes, limit: int | None = None) -> History:
    """Rows that all have a `grad_norm` are step records and no more. Any others are read as metrics."""
    with contextlib.suppress(NoNorm):
        steps, warnings = read_steps(data, limit)
        return History(steps, {}, warnings)
    return History.of(*read_metrics(data, limit))


def read_metrics(data: bytes, limit: int | None = None) -> tuple[dict[str, Points], list[str]]:
    """Every column of numbers by its name, and warnings about what was left out."""
    warnings: list[str] = []
    found = _rows(_text(data), warnings, limit, as_metrics=True)
    return metric_rows.collect(found, warnings, limit and MAX_BATCH), warnings


def read_steps(data: bytes, limit: int | None = None) -> tuple[Points, list[str]]:
    """The records in order of step, and warnings about what was left out. Raises if any record is wrong.

    `limit` bounds the number of records, and with it the memory that parsing may take.
    """
    if limit and len(data) - len(data.translate(None, _SEPARATORS)) > limit * _SEPARATORS_PER_RECORD:
        raise TooLarge(f"the body holds over {limit * _SEPARATORS_PER_RECORD:,} separators; send it in parts")
    if (points := _read_exact(data)) is not None:
        _check_count(len(points), limit)
        return points, []
    if json_rows.is_trainer_state(text := _text(data)):
        raise NoNorm("line 1: this is the Trainer's state, which holds metrics")
    warnings: list[str] = []
    return _collect(_rows(text, warnings, limit)), warnings


def _text(data: bytes) -> str:
    # Bytes of another encoding can spoil only a metric's name, where they show.
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace").replace("\ufeff", "").rstrip("\x00\x1a"))
    if "\x00" in text:
        raise InvalidRequest("this is not text; send JSON, JSON Lines or CSV, uncompressed")
    return _FENCE.sub("", text)


def _rows(text: str, warnings: list[str], limit: int | None, as_metrics: bool = False) -> Iterator[Row]:
    if json_rows.recognises(text):
        found = json_rows.read(text, warnings)
    else:
        _check_count(text.count("\n") - 1, limit)  # a table is read whole before its first row is given
        found = csv_rows.read(text, warnings, as_metrics)
    yield from itertools.islice(found, limit)
    if limit and next(found, None):
        _check_count(limit + 1, limit)


def _check_count(count: int, limit: int | None) -> None:
    if limit and count > limit:
        raise TooLarge(f"the body holds over {limit:,} records; send it in parts")


def _read_exact(data: bytes) -> Points | None:
    """The quick way, for a JSON array just as the client writes it. Anything else is left to the slow one."""
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
        records = orjson.loads(data)
        steps = [record["step"] for record in records]
        values = [record[field] for record in records for field in FIELDS]
        if (
            type(records) is list
            and set(map(len, records)) <= {1 + len(FIELDS)}
            and set(map(type, steps)) <= {int}
            and set(map(type, values)) <= {float, type(None)}
            and None not in values[:: len(FIELDS)]
        ):
            points = build(STEP_ROW, steps, [ABSENT if value is None else value for value in values])
            if (np.diff(points["step"], prepend=-1) > 0).all():
                return points
    return None


def _collect(found: Iterable[Row]) -> Points:
    seen: dict[int, tuple[int, list[float]]] = {}
    for line, pairs in found:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if name := field_named(key):
                rows.put_once(fields, name, value, line)
        if rows.is_blank(fields.get(FIELDS[0])):
            raise NoNorm.at(line)
        step = rows.step(fields.get("step"), line)
        values = [rows.number(fields.get(name), name, line) for name in FIELDS]
        first_line, first = seen.setdefault(step, (line, values))
        if first is not values and np.array(first).tobytes() != np.array(values).tobytes():
            raise wrong(
                line, f"step {step} is also on line {first_line}, with other values; keep one of them"
            )
    return in_order(build(STEP_ROW, list(seen), [values for _, values in seen.values()]))
