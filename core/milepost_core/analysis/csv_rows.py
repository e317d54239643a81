"""Finds the records in CSV, whichever delimiter and decimal mark its maker's locale has."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from milepost_core.analysis.rows import NoNorm, Row, cut_short, field_named, step_key, wrong

_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN_LINES = 50
# A thousand and a bit, or one and a bit: only the file's other numbers can tell.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPING = "[ '\u00a0\u202f{}]"
_NUMERIC = re.compile(r"'?[+\u2212-]?[\d.,][\d.,' \u00a0\u202f]*+(e[+-]?\d+)?", re.IGNORECASE)


def read(text: str, warnings: list[str], as_metrics: bool = False) -> Iterator[Row]:
    """Only the columns of a step record, or `as_metrics` all of them."""
    lines = text.split("\n")
    start, delimiter, header = _metrics_header(lines) if as_metrics else _records_header(lines)
    fields = set(filter(field_named, header))

    def is_number(key: str, cell: str) -> bool:
        return key in fields or (as_metrics and _NUMERIC.fullmatch(cell) is not None)

    # The rows are read twice, since a wide table would take much memory to hold.
    table = _rows(lines, start, delimiter, header, warnings)
    numbers = ((line, cell) for line, pairs in table for key, cell in pairs if is_number(key, cell))
    mark = _decimal_mark(numbers, delimiter)
    for line, pairs in _rows(lines, start, delimiter, header, []):
        yield (
            line,
            [(k, _with_decimal_point(cell, mark, line) if is_number(k, cell) else cell) for k, cell in pairs],
        )


def _rows(
    lines: list[str], start: int, delimiter: str, header: list[str], warnings: list[str]
) -> Iterator[Row]:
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
                yield line, list(zip(header, cells, strict=False))
    except csv.Error as error:
        if line + 1 != len(lines):
            raise wrong(line + 1, f"the row is not valid CSV ({error})") from None
        warnings.append(cut_short(line + 1))


def _records_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for found in _headers(lines):
        if {"step", "grad_norm"} <= set(map(field_named, found[2])):
            return found
    raise NoNorm("line 1: this is neither JSON nor a table with the headings step and grad_norm")


def _metrics_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """A title may have the word "step" too, so a line with a number under that word comes first."""
    likely = []
    for number, delimiter, cells in _headers(lines):
        header = cells[1:] if cells[0] == "#" and delimiter == " " else cells
        if len(header) > 1 and (key := step_key(header)):
            below = (line for line in lines[number + 1 :] if line.strip(f" {delimiter}")[:1] not in ("", "#"))
            first = _cells(next(below, ""), delimiter)[header.index(key) :]
            if first and _NUMERIC.fullmatch(first[0]):
                return number, delimiter, header
            likely.append((number, delimiter, header))
    if not likely:
        raise wrong(1, "this is neither JSON nor a table with the heading step and at least one other")
    return min(likely, key=lambda found: found[1] == " ")


def _headers(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that could be the header, by each delimiter. Titles and notes may stand above it."""
    for (number, line), delimiter in itertools.product(enumerate(lines[:_HEADER_WITHIN_LINES]), _DELIMITERS):
        if cells := _cells(line, delimiter):
            yield number, delimiter, cells


def _cells(line: str, delimiter: str) -> list[str]:
    if len(line) >= csv.field_size_limit():
        return []
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _decimal_mark(numbers: Iterable[tuple[int, str]], delimiter: str) -> str | None:
    """The mark that the file's unambiguous numbers use, if they show one."""
    shown: dict[str, int] = {}
    has_commas = False
    for line, cell in numbers:
        has_commas |= "," in cell
        marks = [char for char in cell if char in ".,"]
        if marks and marks.count(marks[-1]) == 1 and cell[-1].isdigit() and not _EITHER.fullmatch(cell):
            shown.setdefault(marks[-1], line)
    if len(shown) == 2:
        cause = (
            f"line {shown['.']} has a decimal point and line {shown[',']} a decimal comma; use one of them"
        )
        raise wrong(max(shown.values()), cause)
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
