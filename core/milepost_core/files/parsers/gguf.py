"""GGUF: a header of typed settings, a list of tensors, and their aligned bytes."""

import itertools
import math
from typing import Literal, NamedTuple

from milepost_core.files.contents import Contents, Found
from milepost_core.files.parsers import byte_order
from milepost_core.files.parsers.limits import (
    MAX_DIMENSIONS,
    MAX_TENSORS,
    Allowance,
    check_depth,
    checked_shape,
)
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.streams import Cursor
from milepost_core.files.parsers.table import Table, dict_node, note_on, raw_bytes, whole
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes

MAGIC = b"GGUF"

# The types of tensors, by ggml's numbers.
_PLAIN = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
# For a quantised type, the elements and the bytes of one block.
_BLOCKS = {
    **{kind: (32, size) for kind, size in {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 9: 40, 20: 18, 39: 17}.items()},
    **{kind: (256, size) for kind, size in enumerate((84, 110, 144, 176, 210, 292, 66, 74, 98, 50), 10)},
    **{kind: (256, size) for kind, size in {21: 110, 22: 82, 23: 136, 29: 56, 34: 54, 35: 66}.items()},
    40: (64, 36),
    41: (128, 18),
}
# The types of settings, and the widths of those that are numbers.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, _UINT32: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_DEFAULT_ALIGNMENT = 32
_DAMAGED = "its header is damaged"


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int
    start: int


def parse(file: Source, spill: Spill) -> Contents:
    header = _Header(file)
    entries, data = header.read()
    if len({entry.name for entry in entries}) < len(entries):
        raise Malformed("two tensors have one name")
    following = dict(itertools.pairwise([*sorted({entry.start for entry in entries}), data.size]))
    table, nodes = Table(file.size), {}
    for entry in entries:
        # An unknown type has no known size, so it reaches to the next tensor.
        found = _typed(data, entry) or raw_bytes(data.part(entry.start, following[entry.start] - entry.start))
        found = byte_order.byte_swapped(found) if header.order == "big" else found
        nodes[entry.name] = table.add(found, any_framework=True)
    packed = [entry.name for entry in entries if entry.kind not in _PLAIN]
    note = note_on(packed, "tensors of a quantised or unknown type are listed as bytes")
    return table.contents("gguf", dict_node(nodes), note, table.end_from(file.size - data.size))


def _typed(data: Source, entry: _Entry) -> Found | None:
    dtype, shape = _PLAIN.get(entry.kind, "uint8"), entry.shape
    if entry.kind in _BLOCKS:
        elements, size = _BLOCKS[entry.kind]
        if not shape or shape[-1] % elements:
            raise Malformed("a tensor's rows are not whole blocks")
        shape = (*shape[:-1], shape[-1] // elements * size)
    elif entry.kind not in _PLAIN:
        return None
    return whole(data.part(entry.start, math.prod(shape) * dtypes.itemsize(dtype)), dtype, shape)


class _Header:
    def __init__(self, file: Source) -> None:
        self.order: Literal["little", "big"] = "little" if any(file.read(len(MAGIC), 2)) else "big"
        self._file, self._cursor = file, Cursor(file)
        self._values, self._text = Allowance.of_values(), Allowance.of_text()

    def read(self) -> tuple[list[_Entry], Source]:
        """The tensors, and the region that their offsets count from."""
        self._cursor.skip(len(MAGIC))
        if (version := self._number(4)) not in (2, 3):
            raise Malformed(f"its version is {version}, and Milepost knows only 2 and 3")
        count, settings, alignment = self._number(8), self._number(8), _DEFAULT_ALIGNMENT
        if count > MAX_TENSORS:
            raise Malformed(f"it holds more than {MAX_TENSORS:,} tensors")
        self._values.spend(settings)
        for _ in range(settings):
            name, kind = self._name(), self._number(4)
            if name != "general.alignment":
                self._skip(kind, 1, 0)
            elif kind != _UINT32 or not (alignment := self._number(4)):
                raise Malformed(_DAMAGED)
        entries = [self._entry() for _ in range(count)]
        end = self._cursor.position
        start = end + -end % alignment if entries else end
        return entries, self._file.part(start, self._file.size - start)

    def _entry(self) -> _Entry:
        name, dimensions = self._name(), self._number(4)
        # The dimension that varies fastest is written first.
        sizes = [self._number(8) for _ in range(min(dimensions, MAX_DIMENSIONS + 1))]
        return _Entry(name, checked_shape(sizes[::-1]), self._number(4), self._number(8))

    def _skip(self, kind: int, count: int, depth: int) -> None:
        if kind in _WIDTHS:
            self._cursor.skip(count * _WIDTHS[kind])
            return
        if kind not in (_STRING, _ARRAY):
            raise Malformed(_DAMAGED)
        check_depth(depth)
        self._values.spend(count)
        for _ in range(count):
            if kind == _STRING:
                self._cursor.skip(self._number(8))
            else:
                self._skip(self._number(4), self._number(8), depth + 1)

    def _name(self) -> str:
        self._text.spend(length := self._number(8))
        return self._cursor.text(length)

    def _number(self, width: int) -> int:
        return int.from_bytes(self._cursor.take(width), self.order)
