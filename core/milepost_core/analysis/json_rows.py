"""Finds the records in JSON: an array, or objects one after another, with NaN as Python writes it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from milepost_core.analysis.rows import Row, cut_short, field_named, wrong
from milepost_core.protocol.fields import brief

_FILLER = re.compile(r"(?:[\s,]++|(?:#|//)[^\n]*+)*+")
# Objects stay tuples of pairs, so that a key given twice is seen.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, strict=False)
_WRAPPERS = ("items", "steps", "records", "data")
_WRAPPED = re.compile(rf'\{{\s*"(?:{"|".join(_WRAPPERS)})"\s*:\s*(?=\[)')
_LOG_HISTORY = re.compile(r'"log_history"\s*:\s*(?=\[)')


def recognises(text: str) -> bool:
    return text[_skip(text, 0) :][:1] in ("[", "{", "")


def is_trainer_state(text: str) -> bool:
    return _wrapped(text, _LOG_HISTORY.search(text)) is not None


def read(text: str, warnings: list[str]) -> Iterator[Row]:
    at = _skip(text, 0)
    line, counted, in_array = 1, 0, False
    # Such as a page of the service's own answer, or the Trainer's state.
    if (start := _wrapped(text, _WRAPPED.match(text, at) or _LOG_HISTORY.search(text))) is not None:
        at, text = start, text[: _decode(text, start)[1]]
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, at = _decode(text, at)
        except ValueError:
            rest = text[at:].rstrip()
            if in_array or line == 1 or "\n" in rest or rest[0] != "{" or rest.count("{") <= rest.count("}"):
                raise
            warnings.append(cut_short(line))
            return
        if not isinstance(value, tuple):
            raise wrong(line, f"each record must be an object with a step, not {brief(value)}")
        yield line, value
    if in_array:
        raise wrong(line, "the array is never closed; the text may have been cut short")


def _wrapped(text: str, key: re.Match[str] | None) -> int | None:
    """Where the array after that key begins, if the text is one object that is not itself a record."""
    if key is None or not text.startswith("{", at := _skip(text, 0)):
        return None
    whole, end = _decode(text, at)
    is_wrapper = _skip(text, end) == len(text) and not any(field_named(name) for name, _ in whole)
    return key.end() if is_wrapper else None


def _skip(text: str, at: int) -> int:
    return _FILLER.match(text, at).end()  # type: ignore[union-attr]  # it also matches nothing


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        cause = "a value is too long or too deep"
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}, on line {error.lineno}"
        raise wrong(text.count("\n", 0, at) + 1, f"the record is not valid JSON ({cause})") from None
