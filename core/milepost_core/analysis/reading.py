"""Reads step records from a file or a request body, as people have them."""

import codecs
import contextlib
import decimal
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson

from milepost_core.analysis import csv_rows, json_rows
from milepost_core.analysis.points import ABSENT, FIELDS, STEP_ROW, Points, build, in_order
from milepost_core.analysis.rows import Row, field_named, wrong
from milepost_core.protocol.errors import InvalidRequest, TooLarge
from milepost_core.protocol.fields import MAX_INT, brief

_BLANKS = {"", "null", "none", "nil", "na", "n/a", "#n/a", "<na>", "-"}
_NUMBER = re.compile(r"[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d{1,4})?|nan|inf|infinity)", re.ASCII)
_SEPARATORS = b",;| \t\r\n[{"
_SEPARATORS_PER_RECORD = 15
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_steps(data: bytes, limit: int | None = None) -> tuple[Points, list[str]]:
    """The records in order of step, and warnings about what was left out. Raises if any record is wrong.

    `limit` bounds the number of records, and with it the memory that parsing may take.
    """
    if limit and len(data) - len(data.translate(None, _SEPARATORS)) > limit * _SEPARATORS_PER_RECORD:
        raise TooLarge(f"the body holds over {limit * _SEPARATORS_PER_RECORD:,} separators; send it in parts")
    if (points := _read_exact(data)) is not None:
        _check_count(len(points), limit)
        return points, []
    # Only ASCII matters here, so bytes of another encoding can do no harm.
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace").replace("\ufeff", "").rstrip("\x00\x1a"))
    if "\x00" in text:
        raise InvalidRequest("this is not text; send JSON, JSON Lines or CSV, uncompressed")
    warnings: list[str] = []
    if json_rows.recognises(text):
        rows = json_rows.read(text, warnings)
    else:
        _check_count(text.count("\n") - 1, limit)  # a table is read whole before its first row is given
        rows = csv_rows.read(text, warnings)
    points = _collect(itertools.islice(rows, limit))
    if limit and next(rows, None):
        _check_count(limit + 1, limit)
    return points, warnings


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


def _collect(rows: Iterable[Row]) -> Points:
    seen: dict[int, tuple[int, list[float]]] = {}
    for line, pairs in rows:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if (name := field_named(key)) and repr(fields.setdefault(name, value)) != repr(value):
                raise wrong(line, f"{name} is given twice, as {brief(fields[name])} and {brief(value)}")
        step = _step(fields.get("step"), line)
        values = [_value(fields.get(name), name, line) for name in FIELDS]
        if values[0] is ABSENT:
            raise wrong(line, "grad_norm is missing or empty; write NaN if that is what it was")
        first_line, first = seen.setdefault(step, (line, values))
        if first is not values and np.array(first).tobytes() != np.array(values).tobytes():
            raise wrong(
                line, f"step {step} is also on line {first_line}, with other values; keep one of them"
            )
    return in_order(build(STEP_ROW, list(seen), [values for _, values in seen.values()]))


def _step(value: Any, line: int) -> int:
    text = _spelling(value)
    if text in _BLANKS:
        raise wrong(line, "step is missing or empty")
    if _NUMBER.fullmatch(text):
        number = decimal.Decimal(text)
        if number.is_finite() and 0 <= number <= MAX_INT and number == int(number):
            return int(number)
    raise wrong(line, f"step must be a whole number from 0 up, not {brief(value)}")


def _value(value: Any, name: str, line: int) -> float:
    text = _spelling(value)
    if text in _BLANKS:
        return ABSENT
    if not _NUMBER.fullmatch(text):
        raise wrong(line, f"{name} must be a number, not {brief(value)}")
    return math.nan if text.endswith("nan") else float(text)


def _spelling(value: Any) -> str:
    """Spreadsheets add an apostrophe, and word processors a real minus sign."""
    return str(value).strip().removeprefix("'").replace("\u2212", "-").lower()
