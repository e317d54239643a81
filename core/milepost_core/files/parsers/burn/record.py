"""Burn's records: one tree of metadata and an item, as MessagePack, its gzip, or JSON."""

import re
from typing import Any

from milepost_core.files.contents import Contents
from milepost_core.files.parsers.burn import legacy
from milepost_core.files.parsers.burn.dtype_names import tensor_dtype
from milepost_core.files.parsers.burn.json_stream import read_json
from milepost_core.files.parsers.burn.legacy import NumberList
from milepost_core.files.parsers.burn.messagepack import read_messagepack
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.streams import gunzip
from milepost_core.files.parsers.table import Table, raw_bytes, whole
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes
from milepost_core.format.tree import Item, Node

MPK_START = re.compile(rb"[\x82-\x8f]\xa8metadata[\x81-\x8f]\xa5float")
JSON_START = re.compile(rb'\s*\{\s*"metadata"\s*:\s*\{\s*"float"\s*:')

_GZIP_MAGIC = b"\x1f\x8b\x08"
# Base 32 of six or eight bytes, a UUID, or a number, by Burn's version.
_PARAMETER_ID = re.compile(r"[0-9a-v]{10}|[0-9a-v]{13}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+")


def is_gzipped_mpk(file: Source) -> bool:
    if file.head(3) != _GZIP_MAGIC:
        return False
    try:
        start = next(gunzip(file.part(0, min(file.size, 4096)), 32), b"")
    except Malformed:
        return False
    return MPK_START.match(start) is not None


def parse_mpk(file: Source, spill: Spill) -> Contents:
    return _contents("burn-mpk", *read_messagepack(file, spill), file.size)


def parse_mpk_gz(file: Source, spill: Spill) -> Contents:
    unpacked = spill.keep(gunzip(file))
    record, end = read_messagepack(unpacked, spill)
    _check_end(record, end, unpacked.size)
    return _contents("burn-mpk-gz", record, None, file.size)


def parse_json(file: Source, spill: Spill) -> Contents:
    return _contents("burn-json", *read_json(file, spill), file.size)


def _check_end(record: dict[Any, Any], end: int | None, size: int) -> None:
    """A damaged count or bracket ends a record early, and leaves it with keys that belong further in."""
    if end not in (None, size) and not record.keys() <= {"metadata", "item", "_b"}:
        raise Malformed("it is damaged, and ends early")


def _contents(format_name: str, record: dict[Any, Any], end: int | None, file_size: int) -> Contents:
    _check_end(record, end, file_size)
    if "item" not in record or not isinstance(record.get("metadata"), dict):
        raise Malformed("it holds no item")
    items = _Items(Table(file_size), record["metadata"])
    tree = items.item(record["item"])
    note = "tensors of a quantised or unknown type are listed as bytes" if items.has_untyped else None
    return items.table.contents(format_name, tree, note, end)


class _Items:
    def __init__(self, table: Table, metadata: dict[Any, Any]) -> None:
        self.table = table
        self.has_untyped = False
        self._metadata = metadata

    def item(self, value: Any) -> Item:
        match value:
            case {"id": str() | int(), "param": parameter} if len(value) == 2:
                return self.item(parameter)
            case {"bytes": Source() | NumberList() as data, "shape": shape, "dtype": dtype} if (
                len(value) == 3
            ):
                return self._tensor(data, shape, dtype)
            case {"value": NumberList() as numbers, "shape": list(shape)} if len(value) == 2:
                return self.table.add(legacy.tensor(numbers, shape, self._metadata))
            case dict():
                keys = list(value)
                # Burn writes these from a hash map, in another order each time.
                if all(_PARAMETER_ID.fullmatch(str(key)) for key in keys):
                    keys.sort(key=lambda key: (isinstance(key, str), key))
                return Node("dict", None, [self.item(value[key]) for key in keys], list(map(self.item, keys)))
            case list():
                return Node("list", None, [self.item(each) for each in value])
            case NumberList():
                self.table.values.spend(value.count)
                return self.item([number for batch in value.batches() for number in batch.tolist()])
            case Source():
                return self.table.byte_string(value)
        return self.table.scalar(value)

    def _tensor(self, data: Source | NumberList, shape: Any, written: Any) -> Item:
        if isinstance(data, NumberList):
            if not data.fits("uint8"):
                raise Malformed("a tensor's bytes are not bytes")
            data = data.stored_as(dtypes.numpy_dtype("uint8"))
        if (dtype := tensor_dtype(written)) is not None:
            return self.table.add(whole(data, dtype, shape))
        self.has_untyped = True
        values = [self.table.add(raw_bytes(data)), self.item(shape), self.item(written)]
        return Node("dict", None, values, ["bytes", "shape", "dtype"])
