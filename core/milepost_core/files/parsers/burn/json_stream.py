"""JSON of any size, with its long lists of numbers kept on disk."""

import re
from typing import Any

import orjson

from milepost_core.files.parsers.burn.legacy import FIELDS, NumberList
from milepost_core.files.parsers.limits import Allowance, check_depth
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.streams import Cursor
from milepost_core.files.source import Malformed, Source

_TOKEN = re.compile(rb'\s*+([][{}:,]|"(?:[^"\\]++|\\.)*+"|[-+.\w]++|\Z)')
_SCALAR_START = frozenset(b"-0123456789tfn")
_WINDOW_BYTES = 256 << 10
_DAMAGED = "its JSON is damaged or cut short"


def read_json(region: Source, spill: Spill) -> tuple[Any, int]:
    """The first value, and where it ends."""
    cursor = Cursor(region)
    reader = _Reader(cursor, spill)
    return reader.value(reader.token(), 0), cursor.position


class _Reader:
    def __init__(self, cursor: Cursor, spill: Spill) -> None:
        self._cursor = cursor
        self._spill = spill
        self._values = Allowance.of_values()
        self._text = Allowance.of_text()

    def token(self) -> bytes:
        buffer, at = self._cursor.ahead(_WINDOW_BYTES)
        if (match := _TOKEN.match(buffer, at, at + _WINDOW_BYTES)) is None:
            raise Malformed(_DAMAGED)
        self._cursor.position += match.end() - at
        return match[1]

    def value(self, token: bytes, depth: int, field: str | None = None) -> Any:
        self._values.spend()
        if token not in (b"{", b"["):
            self._text.spend(len(token))
            return _loaded(token)
        check_depth(depth)
        first = self.token()
        if token == b"{":
            return {} if first == b"}" else self._object(first, depth)
        if first == b"]":
            return NumberList(self._spill) if field in FIELDS else []
        if field in FIELDS and _SCALAR_START.issuperset(first[:1]):
            self._cursor.position -= len(first)
            return self._numbers()
        values = [self.value(first, depth + 1)]
        while self._continues(b"]"):
            values.append(self.value(self.token(), depth + 1))
        return values

    def _object(self, token: bytes, depth: int) -> dict[str, Any]:
        entries = {}
        while True:
            if not token.startswith(b'"') or self.token() != b":":
                raise Malformed(_DAMAGED)
            key = self.value(token, depth)
            entries[key] = self.value(self.token(), depth + 1, key)
            if not self._continues(b"}"):
                return entries
            token = self.token()

    def _continues(self, closer: bytes) -> bool:
        if (token := self.token()) not in (b",", closer):
            raise Malformed(_DAMAGED)
        return token == b","

    def _numbers(self) -> NumberList:
        numbers = NumberList(self._spill)
        while True:
            buffer, at = self._cursor.ahead(_WINDOW_BYTES)
            close = buffer.find(b"]", at, at + _WINDOW_BYTES)
            end = close if close >= 0 else buffer.rfind(b",", at, at + _WINDOW_BYTES)
            if end < 0:
                raise Malformed(_DAMAGED)
            numbers.add_values(_loaded(b"[" + buffer[at:end] + b"]"))
            self._cursor.position += end + 1 - at
            if close >= 0:
                return numbers


def _loaded(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        raise Malformed(_DAMAGED) from None
