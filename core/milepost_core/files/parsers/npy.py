"""NumPy's .npy, and .npz: a zip of them."""

import io

import numpy as np

from milepost_core.files.contents import Contents
from milepost_core.files.parsers import arrays
from milepost_core.files.parsers.archive import Archive
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table, dict_node, note_on
from milepost_core.files.source import Malformed, Source
from milepost_core.format.members import PARTLY
from milepost_core.format.tree import Item, Node

MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 256 << 10
_DAMAGED = "an array's header is damaged"
_UNSUPPORTED = "Python objects or a type with no portable form"


def parse_npy(file: Source, spill: Spill) -> Contents:
    table = Table(file.size)
    if (node := _array(file, table)) is None:
        raise Malformed(f"it holds {_UNSUPPORTED}")
    return table.contents("npy", node, None, _header_span(file.head(12))[1] + table.tensors[0].nbytes)


def parse_npz(archive: Archive, table: Table) -> Contents:
    entries: dict[str, Item] = {}
    left_out = []
    for name in archive.members:
        if name.endswith(".npy") and (node := _array(archive.open(name), table)):
            entries[name.removesuffix(".npy")] = node
        elif not name.endswith("/"):
            left_out.append(name.removesuffix(".npy"))
    note = note_on(left_out, f"{PARTLY}members that are no arrays, or hold {_UNSUPPORTED}, are not listed")
    return table.contents("npz", dict_node(entries), note, archive.end)


def _array(region: Source, table: Table) -> Node | None:
    start = region.read(0, 12)
    if not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        raise Malformed(_DAMAGED)
    at, end = _header_span(start)
    if (length := end - at) > _MAX_HEADER_BYTES:
        raise Malformed("an array's header is too large")
    text = region.read(at, length).decode("utf-8" if start[6] == 3 else "latin1", errors="replace")
    table.text.spend(length)
    table.values.spend(len(text.strip()) // 8)
    # NumPy has no public reader for version 3, but with its UTF-8 escaped a header is one of version 2.
    header = text.encode("latin1", "backslashreplace")
    try:
        stream = io.BytesIO(len(header).to_bytes(4, "little") + header)
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream, len(header))
    except Exception:  # it passes on whatever Python's parser and `np.dtype` raise
        raise Malformed(_DAMAGED) from None
    if min(shape, default=0) < 0:
        raise Malformed(_DAMAGED)
    if not arrays.is_portable(dtype):
        return None
    return arrays.add_array(table, region.part(end, region.size - end), dtype, shape, fortran)


def _header_span(start: bytes) -> tuple[int, int]:
    """Where the header's text begins and ends."""
    at = 10 if start[6] == 1 else 12
    return at, at + int.from_bytes(start[8:at], "little")
