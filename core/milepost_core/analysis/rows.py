"""What the JSON and CSV readers have in common: rows of named values, each with its line."""

import decimal
import functools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from milepost_core.analysis.points import ABSENT, FIELDS
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import MAX_INT, brief

Row: TypeAlias = tuple[int, Sequence[tuple[str, Any]]]

_MAX_KEY_LENGTH = 1024
_FIELDS = {name.replace("_", ""): name for name in ("step", *FIELDS)}
# What a table of metrics may call its step, the likeliest first.
_STEPS = ("step", "globalstep", "trainerglobalstep", "steps", "iteration", "iter")
_BLANKS = {"", "null", "none", "nil", "na", "n/a", "#n/a", "<na>", "-"}
_NUMBER = re.compile(r"[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d{1,4})?|nan|inf|infinity)", re.ASCII)


class NoNorm(InvalidRequest):
    """The rows are not all step records. They may still be metrics."""

    @classmethod
    def at(cls, line: int) -> "NoNorm":
        return cls(f"line {line}: grad_norm is missing or empty; write NaN if that is what it was")


def field_named(key: str) -> str | None:
    """The field that a key or heading means, whatever its case and separators; None for an extra one."""
    return _field_named(key) if len(key) <= _MAX_KEY_LENGTH else None  # the cache must stay small


@functools.lru_cache(maxsize=256)
def _field_named(key: str) -> str | None:
    return _FIELDS.get(_letters(key))


def step_key(keys: Collection[str]) -> str | None:
    """Which of the keys or headings of some metrics is their step."""
    if "step" in keys:
        return "step"
    found = {_letters(key): key for key in keys}
    return next((found[name] for name in _STEPS if name in found), None)


def put_once(fields: dict[str, Any], name: str, value: Any, line: int) -> None:
    if (first := fields.setdefault(name, value)) is not value and repr(first) != repr(value):
        raise wrong(line, f"{name} is given twice, as {brief(first)} and {brief(value)}")


def is_blank(value: Any) -> bool:
    return _spelling(value) in _BLANKS


def step(value: Any, line: int) -> int:
    text = _spelling(value)
    if text in _BLANKS:
        raise wrong(line, "step is missing or empty")
    if _NUMBER.fullmatch(text):
        exact = decimal.Decimal(text)
        if exact.is_finite() and 0 <= exact <= MAX_INT and exact == int(exact):
            return int(exact)
    raise wrong(line, f"step must be a whole number from 0 up, not {brief(value)}")


def number(value: Any, name: str, line: int) -> float:
    text = _spelling(value)
    if text in _BLANKS:
        return ABSENT
    if not _NUMBER.fullmatch(text):
        raise wrong(line, f"{name} must be a number, not {brief(value)}")
    return math.nan if text.endswith("nan") else float(text)


def _spelling(value: Any) -> str:
    """Spreadsheets add an apostrophe, and word processors a real minus sign."""
    return str(value).strip().removeprefix("'").replace("\u2212", "-").lower()


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def wrong(line: int, cause: str) -> InvalidRequest:
    return InvalidRequest(f"line {line}: {cause}")


def cut_short(line: int) -> str:
    return f"line {line} is only half written, and was left out"
