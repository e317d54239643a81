"""Writes history as JSON Lines or CSV, and reads that CSV back exactly."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import orjson

from milepost_core.analysis.points import FIELDS

Kind: TypeAlias = Literal["steps", "metrics", "messages"]
Format: TypeAlias = Literal["jsonl", "csv"]

KINDS: tuple[Kind, ...] = ("steps", "metrics", "messages")

_COLUMNS = {
    "steps": ("step", *FIELDS),
    "metrics": ("name", "step", "value"),
    "messages": ("timestamp_secs", "attempt", "level", "text"),
}
_ROWS_AT_A_TIME = 4096


def write(rows: Iterable[Mapping[str, Any]], kind: Kind, form: Format) -> Iterator[bytes]:
    remaining, columns = iter(rows), _COLUMNS[kind]
    if form == "csv":
        yield _csv([columns])
    while batch := list(itertools.islice(remaining, _ROWS_AT_A_TIME)):
        if form == "csv":
            yield _csv([_cell(row[name]) for name in columns] for row in batch)
        else:
            yield b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in batch)


def read_csv(data: bytes) -> Iterator[dict[str, str]]:
    """The rows that `write` was given, as text. Raises `ValueError` if it cannot have written this."""
    if not data.endswith(b"\n"):
        raise ValueError("its last line is not whole")
    rows = csv.reader(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline=""), strict=True)
    try:
        columns = next(rows)
        for row in filter(None, rows):
            yield dict(zip(columns, (cell.removeprefix("'") for cell in row), strict=True))
    except csv.Error as error:
        raise ValueError(error) from None


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe tells it not to."""
    if isinstance(value, str) and (
        value.lstrip()[:1] in ("=", "+", "-", "@") or value[:1] in ("\t", "\r", "'")
    ):
        return f"'{value}"
    return value
