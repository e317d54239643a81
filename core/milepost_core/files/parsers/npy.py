"""NumPy's .npy, and .npz: a zip of them."""

import ast
import re
from typing import Any

from milepost_core.files.contents import Contents
from milepost_core.files.parsers import arrays
from milepost_core.files.parsers.archive import Archive
from milepost_core.files.parsers.limits import Allowance
from milepost_core.files.parsers.regions import Region, Spill
from milepost_core.files.parsers.table import Table, dict_node, note_on
from milepost_core.files.source import Malformed
from milepost_core.format.tree import Item, Node

MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 256 << 10
_MAX_NESTING = 16
_DAMAGED = "an array's header is damaged"
_UNSUPPORTED = "Python objects or a type with no portable form"
# Only the escapes that repr() writes, and no surrogates: Python warns of others.
_ESCAPE = r"\\(?:[\\'nrt]|x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4}|U0010[0-9a-f]{4})"
_TOKEN = re.compile(
    rf"""'(?:[^'\\\0\r\n]|{_ESCAPE})*+'|"(?:[^"\\\0\r\n]|{_ESCAPE})*+"|\d{{1,19}}L?|True|False|\S""", re.ASCII
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def parse_npy(file: Region, spill: Spill) -> Contents:
    table = Table(file.size)
    if (node := _array(file, table)) is None:
        raise Malformed(f"it holds {_UNSUPPORTED}")
    return table.contents("npy", node)


def parse_npz(archive: Archive, table: Table) -> Contents:
    entries: dict[str, Item] = {}
    left_out = []
    for name in archive.members:
        if name.endswith(".npy") and (node := _array(archive.open(name), table)):
            entries[name.removesuffix(".npy")] = node
        elif not name.endswith("/"):
            left_out.append(name.removesuffix(".npy"))
    note = note_on(left_out, f"members that are no arrays, or hold {_UNSUPPORTED}, are not listed")
    return table.contents("npz", dict_node(entries), note)


def _array(region: Region, table: Table) -> Node | None:
    start = region.source.read(0, 12)
    if not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        raise Malformed(_DAMAGED)
    at = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:at], "little")
    if length > _MAX_HEADER_BYTES:
        raise Malformed("an array's header is too large")
    table.text.spend(length)
    text = region.source.read(at, length).decode("utf-8" if start[6] == 3 else "latin1", errors="replace")
    match _literal(_TOKEN.findall(text)[::-1], table.values, 0):
        case {"descr": description, "fortran_order": bool(fortran), "shape": tuple(shape)}:
            if (dtype := arrays.described_dtype(description)) is None:
                return None
            data = region.part(at + length, region.size - at - length)
            return arrays.add_array(table, data, dtype, shape, fortran)
    raise Malformed(_DAMAGED)


def _literal(tokens: list[str], values: Allowance, depth: int) -> Any:
    """Takes one value off the end of the reversed tokens."""
    values.spend()
    if not tokens or depth > _MAX_NESTING:
        raise Malformed(_DAMAGED)
    token = tokens.pop()
    if token in ("True", "False"):
        return token == "True"
    if token[0] in "0123456789":
        return int(token.removesuffix("L"))
    if len(token) > 1:
        return ast.literal_eval(token) if "\\" in token else token[1:-1]
    if token not in _CLOSERS:
        raise Malformed(_DAMAGED)
    items = []
    while tokens[-1:] != [_CLOSERS[token]]:
        items.append(_literal(tokens, values, depth + 1))
        if tokens[-1:] == [":" if token == "{" and len(items) % 2 else ","]:
            tokens.pop()
    tokens.pop()
    if token != "{":
        return tuple(items) if token == "(" else items
    if len(items) % 2 or not all(isinstance(key, str) for key in items[::2]):
        raise Malformed(_DAMAGED)
    return dict(zip(items[::2], items[1::2], strict=True))
