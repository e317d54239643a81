"""The plain part of CBOR. cbor2 cannot bound how many values it builds, and a header can hold 64 million."""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

from milepost_core.files.parsers.limits import Allowance, check_depth
from milepost_core.files.parsers.streams import Cursor
from milepost_core.files.source import Malformed, Source

_CONSTANTS = {0xF4: False, 0xF5: True, 0xF6: None}
_FLOATS = {0xF9: struct.Struct(">e"), 0xFA: struct.Struct(">f"), 0xFB: struct.Struct(">d")}
_UNSIGNED, _NEGATIVE, _BYTES, _TEXT, _ARRAY, _MAP = range(6)
_INDEFINITE = 31
_DAMAGED = "its header is damaged"


def read_cbor(region: Source) -> Any:
    return _value(Cursor(region), Allowance.of_values(), 0)


def _value(cursor: Cursor, values: Allowance, depth: int) -> Any:
    values.spend()
    first = cursor.take(1)[0]
    if first in _CONSTANTS:
        return _CONSTANTS[first]
    if first in _FLOATS:
        return _FLOATS[first].unpack(cursor.take(_FLOATS[first].size))[0]
    major, number = divmod(first, 32)
    is_open = number == _INDEFINITE and major in (_ARRAY, _MAP)
    if major > _MAP or (number > 27 and not is_open):
        raise Malformed(_DAMAGED)
    if 24 <= number <= 27:
        number = cursor.number(1 << (number - 24))
    if major in (_UNSIGNED, _NEGATIVE):
        return number if major == _UNSIGNED else -1 - number
    if major in (_BYTES, _TEXT):
        return cursor.take(number) if major == _BYTES else cursor.text(number)
    check_depth(depth)
    turns = _until_break(cursor) if is_open else itertools.repeat(None, min(number, cursor.left + 1))
    if major == _ARRAY:
        return [_value(cursor, values, depth + 1) for _ in turns]
    entries = {}
    for _ in turns:
        if type(key := _value(cursor, values, depth + 1)) is not str:
            raise Malformed(_DAMAGED)
        entries[key] = _value(cursor, values, depth + 1)
    return entries


def _until_break(cursor: Cursor) -> Iterator[None]:
    while cursor.peek(1) != b"\xff":
        yield
    cursor.take(1)
