"""Burnpack (.bpk): a magic number, a version, a CBOR header, and the tensors' bytes."""

import struct
from typing import Any

from milepost_core.files.contents import Contents
from milepost_core.files.parsers.burn.cbor import read_cbor
from milepost_core.files.parsers.burn.dtype_names import tensor_dtype
from milepost_core.files.parsers.limits import MAX_HEADER_BYTES, checked_count
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table, dict_node, note_on, raw_bytes, whole
from milepost_core.files.source import Malformed, Source

MAGIC = b"NRUB"

_START = struct.Struct("<4xHI")
_ALIGNMENT = 256


def parse(file: Source, spill: Spill) -> Contents:
    version, length = _START.unpack(file.read(0, _START.size))
    if version != 1:
        raise Malformed(f"its version is {version}, and Milepost knows only 1")
    if length > MAX_HEADER_BYTES:
        raise Malformed("its header is too large")
    header = read_cbor(file.part(_START.size, length))
    if not isinstance(header, dict) or not isinstance(entries := header.get("tensors"), dict):
        raise Malformed("its header lists no tensors")
    spans = {name: _span(entry) for name, entry in entries.items()}
    data_start = _data_start(file, _START.size + length, list(spans.values()))
    table, nodes, untyped = Table(file.size), {}, []
    for name, (start, size) in spans.items():
        region, entry = file.part(data_start + start, size), entries[name]
        if (dtype := tensor_dtype(entry["dtype"])) is None:
            untyped.append(name)
        nodes[name] = table.add(raw_bytes(region) if dtype is None else whole(region, dtype, entry["shape"]))
    note = note_on(untyped, "tensors of a quantised or unknown type are listed as bytes")
    return table.contents("burn-bpk", dict_node(nodes), note, table.end_from(data_start))


def _span(entry: Any) -> tuple[int, int]:
    match entry:
        case {"dtype": _, "shape": _, "data_offsets": [start, end]}:
            return checked_count(start), checked_count(checked_count(end) - start)
    raise Malformed("its header has an entry that is no tensor")


def _data_start(file: Source, header_end: int, spans: list[tuple[int, int]]) -> int:
    """Burn 0.19 pads nowhere and later versions pad to 256, under one version number."""
    end = max((start + size for start, size in spans), default=0)
    padding, spare = -header_end % _ALIGNMENT, file.size - header_end - end
    if sum(size for _, size in spans) == end and spare >= 0:
        # Zeros after the header may be padding or a tensor, and a padded file may have been cut short.
        # So it takes two other signs: too few bytes, only white space to spare, or an unaligned tensor.
        is_unaligned = any(start % _ALIGNMENT for start, _ in spans)
        signs = (spare < padding) + _ends_blank(file, spare) + is_unaligned
        if not padding or signs >= 2 or any(file.read(header_end, min(padding, end))):
            return header_end
        if is_unaligned and not _ends_blank(file, spare - padding):
            raise Malformed("other bytes follow it, and hide where its tensors begin")
    if spans and any(file.read(header_end, padding)):
        raise Malformed("its size does not match its header")
    return header_end + padding if spans else header_end


def _ends_blank(file: Source, count: int) -> bool:
    return not file.part(file.size - count, count).head(2 * _ALIGNMENT).strip()
