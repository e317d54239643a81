"""MessagePack, with its byte strings left where they lie and its long lists of numbers kept on disk."""

import itertools
import struct
from typing import Any

import msgpack
import numpy as np

from milepost_core.files.parsers.burn.legacy import FIELDS, NumberList
from milepost_core.files.parsers.limits import Allowance, check_depth
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.streams import Cursor
from milepost_core.files.source import Malformed, Source

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBER_TAGS = frozenset([*range(0x80), 0xC2, 0xC3, *range(0xCA, 0xD4), *range(0xE0, 0x100)])
_FLOAT32 = np.dtype([("tag", "u1"), ("value", ">f4")])
_LONGEST_NUMBER = 9
_BATCH = 1 << 15
_DAMAGED = "its MessagePack is damaged"


def read_messagepack(region: Source, spill: Spill) -> tuple[Any, int]:
    """The first value, and where it ends."""
    cursor = Cursor(region)
    return _Reader(cursor, spill).value(0), cursor.position


class _Reader:
    def __init__(self, cursor: Cursor, spill: Spill) -> None:
        self._cursor = cursor
        self._spill = spill
        self._values = Allowance.of_values()
        self._text = Allowance.of_text()

    def value(self, depth: int, field: str | int | None = None) -> Any:
        self._values.spend()
        cursor = self._cursor
        tag = cursor.take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag < 0x90 or tag in (0xDE, 0xDF):
            return self._map(tag - 0x80 if tag < 0x90 else cursor.number(2 << (tag - 0xDE)), depth)
        if tag < 0xA0 or tag in (0xDC, 0xDD):
            return self._array(tag - 0x90 if tag < 0xA0 else cursor.number(2 << (tag - 0xDC)), depth, field)
        if tag < 0xC0 or 0xD9 <= tag <= 0xDB:
            length = tag - 0xA0 if tag < 0xC0 else cursor.number(1 << (tag - 0xD9))
            self._text.spend(length)
            return cursor.text(length)
        if 0xC4 <= tag <= 0xC6:
            return cursor.skip(cursor.number(1 << (tag - 0xC4)))
        if 0xCC <= tag <= 0xD3:
            return cursor.number(1 << (tag & 3), signed=tag >= 0xD0)
        if tag in (0xCA, 0xCB):
            return struct.unpack(">f" if tag == 0xCA else ">d", cursor.take(4 << (tag - 0xCA)))[0]
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        raise Malformed(_DAMAGED)

    def _map(self, count: int, depth: int) -> dict[str | int, Any]:
        check_depth(depth)
        entries = {}
        for _ in range(count):
            key = self.value(depth + 1)
            if type(key) not in (str, int):
                raise Malformed("a key is neither a string nor an integer")
            entries[key] = self.value(depth + 1, key)
        return entries

    def _array(self, count: int, depth: int, field: str | int | None) -> list[Any] | NumberList:
        check_depth(depth)
        if field not in FIELDS or (count and not _NUMBER_TAGS.issuperset(self._cursor.peek(1))):
            return [self.value(depth + 1) for _ in range(count)]
        numbers = NumberList(self._spill)
        while numbers.count < count:
            self._batch(numbers, min(_BATCH, count - numbers.count))
        return numbers

    def _batch(self, numbers: NumberList, count: int) -> None:
        data = self._cursor.peek(count * _LONGEST_NUMBER)
        if data[: count * _FLOAT32.itemsize : _FLOAT32.itemsize] == b"\xca" * count:
            numbers.add(np.frombuffer(self._cursor.take(count * _FLOAT32.itemsize), _FLOAT32)["value"])
            return
        unpacker = msgpack.Unpacker(
            max_buffer_size=len(data) + 1, max_array_len=0, max_map_len=0, max_ext_len=0
        )
        unpacker.feed(data)
        try:
            values = list(itertools.islice(unpacker, count))
        except ValueError:
            raise Malformed(_DAMAGED) from None
        if len(values) < count:
            raise Malformed("it is cut short")
        numbers.add_values(values)
        self._cursor.position += unpacker.tell()
