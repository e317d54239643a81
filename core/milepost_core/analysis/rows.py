"""What the JSON and CSV readers have in common: rows of named values, each with its line."""

import functools
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from milepost_core.analysis.points import FIELDS
from milepost_core.protocol.errors import InvalidRequest

Row: TypeAlias = tuple[int, Sequence[tuple[str, Any]]]

_MAX_KEY_LENGTH = 1024
_FIELDS = {name.replace("_", ""): name for name in ("step", *FIELDS)}


def field_named(key: str) -> str | None:
    """The field that a key or heading means, whatever its case and separators; None for an extra one."""
    return _field_named(key) if len(key) <= _MAX_KEY_LENGTH else None  # the cache must stay small


@functools.lru_cache(maxsize=256)
def _field_named(key: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]", "", key).lower())


def wrong(line: int, cause: str) -> InvalidRequest:
    return InvalidRequest(f"line {line}: {cause}")


def cut_short(line: int) -> str:
    return f"line {line} is only half written, and was left out"
