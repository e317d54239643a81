"""safetensors: a length, a JSON header, and the tensors' bytes."""

import base64
from typing import Any

import msgpack
import orjson

from milepost_core.files.contents import Contents, Found
from milepost_core.files.parsers import safetensors_writer as written
from milepost_core.files.parsers.limits import (
    MAX_ELEMENT_BYTES,
    MAX_TENSORS,
    MAX_VALUES,
    Allowance,
    check_tree,
    checked_count,
    checked_shape,
)
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table, dict_node, note_on, raw_bytes, whole
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes, tree
from milepost_core.format.dtypes import TensorInfo
from milepost_core.protocol.errors import DeserializeError

_FORMAT = "safetensors"
_OTHER_FRAMEWORKS = ("np", "numpy", "flax", "jax", "tf")
_DTYPES = {code: name for name, code in written.CODES.items()}
# A node takes up to three levels. tree.parse does not look inside details, which must pack again too.
_MAX_NESTING = 3 * tree.MAX_DEPTH + 20
_STALE = "the record that it describes no longer matches its tensors, so they are listed by name"


def matches(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def parse(file: Source, spill: Spill) -> Contents:
    length = int.from_bytes(file.head(8), "little")
    if length > written.MAX_BYTES:
        raise Malformed("its header is too large")
    header = _header(file.read(8, length))
    data = file.part(8 + length, file.size - 8 - length)
    metadata = header.pop(written.METADATA, None)
    # The library writes no metadata unless it is asked to, whichever framework calls it.
    is_for_torch = not isinstance(metadata, dict) or metadata.get("format") not in _OTHER_FRAMEWORKS
    detail: dict[str, Any] = {"any_framework": True} if is_for_torch else {}
    table, nodes, untyped = Table(file.size), {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]}:
                region = data.part(checked_count(start), checked_count(end) - start)
            case _:
                raise Malformed("its header has an entry that is no tensor")
        if (found := _typed(region, code, checked_shape(shape))) is None:
            untyped.append(name)
        nodes[name] = table.add(found or raw_bytes(region), **detail)
    note = note_on(untyped, "tensors of a packed or unknown type are listed as bytes")
    if isinstance(metadata, dict) and written.RECORD in metadata:
        try:
            return _record(metadata[written.RECORD], dict(zip(nodes, table.tensors, strict=True)))
        except (Malformed, DeserializeError, ValueError, TypeError, msgpack.UnpackException):
            note = _STALE
    return table.contents(_FORMAT, dict_node(nodes), note, table.end_from(8 + length))


def _header(text: bytes) -> dict[str, Any]:
    # Every value follows one of these, so this bounds the memory that parsing takes.
    Allowance.of_values().spend(sum(map(text.count, (b",", b"[", b"{"))))
    try:
        header: dict[str, Any] = orjson.loads(text)
    except orjson.JSONDecodeError:
        raise Malformed("its header is not valid JSON") from None
    return header


def _typed(region: Source, code: str, shape: tuple[int, ...]) -> Found | None:
    if code == "F4" and shape and shape[-1] % 2 == 0:
        return whole(region, "float4_e2m1fn_x2", (*shape[:-1], shape[-1] // 2))
    return whole(region, _DTYPES[code], shape) if code in _DTYPES else None


def _record(encoded: Any, present: dict[str, Found]) -> Contents:
    """The record that a download described, if the file still holds exactly its tensors."""
    version, packed_tree, packed_table = _unpacked(base64.b64decode(encoded, validate=True))
    if not isinstance(packed_table, list) or len(packed_table) > MAX_TENSORS:
        raise Malformed(_STALE)
    root = tree.parse(packed_tree, len(packed_table))
    check_tree(root)
    indexes = written.written_names(root)
    if version != written.RECORD_VERSION or indexes.keys() != present.keys():
        raise Malformed(_STALE)
    tensors: dict[int, Found] = {}
    for name, index in indexes.items():
        dtype, shape = packed_table[index]
        info, found = TensorInfo(dtype, checked_shape(shape)), present[name]
        if dtypes.itemsize(dtype) > MAX_ELEMENT_BYTES or written.as_written(info) != written.as_written(
            found
        ):
            raise Malformed(_STALE)
        if index not in tensors:
            tensors[index] = Found(info.dtype, info.shape, found.read, found.offset)
        elif not _same_bytes(tensors[index], found):
            raise Malformed(_STALE)
    # A place that no node names has no bytes in the file, but the later places must not move.
    unused = raw_bytes(Source.of_bytes(b""))
    return Contents(
        _FORMAT, root, [tensors.get(index, unused) for index in range(max(tensors, default=-1) + 1)]
    )


def _unpacked(data: bytes) -> Any:
    # Skipping builds nothing, and proves every length true before memory is set aside for it.
    scout = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    scout.feed(data)
    scout.skip()
    values = Allowance.of_values(2 * MAX_VALUES)

    def counted(container: Any) -> Any:
        values.spend(len(container) + 1)
        return container

    unpacked = msgpack.unpackb(
        data, list_hook=counted, object_hook=counted, max_array_len=MAX_VALUES, max_ext_len=0
    )
    level = [unpacked]
    for _ in range(_MAX_NESTING):
        lists = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        level = [inner for each in lists for inner in each if isinstance(inner, dict | list)]
    if level:
        raise Malformed(_STALE)
    return unpacked


def _same_bytes(first: Found, second: Found) -> bool:
    ours, theirs = (Source(each.nbytes, each.read).blocks() for each in (first, second))
    return all(one == other for one, other in zip(ours, theirs, strict=True))
