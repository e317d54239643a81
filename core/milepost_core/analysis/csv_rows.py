"""Finds the records in CSV, whichever delimiter and decimal mark its maker's locale has."""

import csv
import itertools
import re
from collections.abc import Iterator

from milepost_core.analysis.rows import Row, cut_short, field_named, wrong

_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN_LINES = 50
# A thousand and a bit, or one and a bit: only the file's other numbers can tell.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPING = "[ '\u00a0\u202f{}]"


def read(text: str, warnings: list[str]) -> Iterator[Row]:
    lines = text.split("\n")
    start, delimiter, header = _find_header(lines)
    rows: list[Row] = []
    # A comment becomes a blank line, so that the line numbers hold.
    body = ("" if line.lstrip().startswith("#") else line + "\n" for line in lines[start + 1 :])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            line = start + 1 + reader.line_num
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells[: len(header)] == header:
                continue
            if line == len(lines) and len(cells) < len(header):
                warnings.append(cut_short(line))
            elif any(cells[len(header) :]):
                raise wrong(line, f"there are {len(cells)} values under {len(header)} headings")
            else:
                rows.append(
                    (line, [pair for pair in zip(header, cells, strict=False) if field_named(pair[0])])
                )
    except csv.Error as error:
        if line + 1 != len(lines):
            raise wrong(line + 1, f"the row is not valid CSV ({error})") from None
        warnings.append(cut_short(line + 1))

    mark = _decimal_mark(rows, delimiter)
    for line, pairs in rows:
        yield line, [(key, _with_decimal_point(cell, mark, line)) for key, cell in pairs]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Titles and notes may stand above it."""
    for (number, line), delimiter in itertools.product(enumerate(lines[:_HEADER_WITHIN_LINES]), _DELIMITERS):
        if len(line) < csv.field_size_limit():
            cells = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if {"step", "grad_norm"} <= set(map(field_named, cells)):
                while not cells[-1]:
                    cells.pop()
                return number, delimiter, cells
    raise wrong(1, "this is neither JSON nor a table with the headings step and grad_norm")


def _decimal_mark(rows: list[Row], delimiter: str) -> str | None:
    """The mark that the file's unambiguous numbers use, if they show one."""
    shown: dict[str, int] = {}
    for line, pairs in rows:
        for _, cell in pairs:
            marks = [char for char in cell if char in ".,"]
            if marks and marks.count(marks[-1]) == 1 and cell[-1].isdigit() and not _EITHER.fullmatch(cell):
                shown.setdefault(marks[-1], line)
    if len(shown) == 2:
        cause = (
            f"line {shown['.']} has a decimal point and line {shown[',']} a decimal comma; use one of them"
        )
        raise wrong(max(shown.values()), cause)
    has_commas = any("," in cell for _, pairs in rows for _, cell in pairs)
    return next(iter(shown), "." if delimiter != ";" and not has_commas else None)


def _with_decimal_point(cell: str, mark: str | None, line: int) -> str:
    if mark is None and _EITHER.fullmatch(cell):
        cause = f"in {cell!r}, the mark could stand before decimals or after thousands; write it another way"
        raise wrong(line, cause)
    mark = mark or "."
    other = "," if mark == "." else "."
    whole, _, fraction = cell.partition(mark)
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({_GROUPING.format(other)}\d{{3}})+", whole):
        whole = re.sub(_GROUPING.format(other), "", whole)
    return f"{whole}.{fraction}" if mark in cell else whole
