"""How commands talk to the user."""

import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import orjson
import typer

from milepost.errors import InvalidRequest
from milepost_core.protocol import wire

AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes: TypeAlias = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def print_json(value: Any) -> None:
    print(orjson.dumps(wire.plain(value), option=orjson.OPT_INDENT_2).decode())


def report(as_json: bool, value: Any, text: str) -> None:
    if as_json:
        print_json(value)
    else:
        print(text)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], limit: int | None = None) -> None:
    cells = [[_text(cell) for cell in row] for row in (headings, *rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if limit is not None and len(rows) > limit:
        print(f"... and {len(rows) - limit:,} more; --all shows them")


def print_list(as_json: bool, items: Any, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if as_json:
        print_json(items)
    else:
        print_table(headings, rows)


def print_fields(fields: Mapping[str, object]) -> None:
    for heading, value in fields.items():
        if value is not None:
            print(f"{heading:<15}{_text(value)}")


def note(text: str) -> None:
    """For people; standard output is left to what a script may read."""
    print(text, file=sys.stderr)


def warn(text: str) -> None:
    note(f"milepost: warning: {_text(text)}")


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise InvalidRequest(f"{question} There is no terminal to ask on, so pass --yes")
    typer.confirm(question, abort=True, err=True)


def _text(value: object) -> str:
    """Names come from other people's files, and must not be able to steer a terminal."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)[1:-1]
