"""Finds the tensors in a file of a known format. Nothing in the file is trusted, and none of it is run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

from milepost_core.files.contents import UNKNOWN, Contents
from milepost_core.files.parsers import archive, gguf, npy, safetensors
from milepost_core.files.parsers.burn import pack, record
from milepost_core.files.parsers.pytorch import dcp_metadata, torch_legacy, torch_zip
from milepost_core.files.parsers.safetensors_writer import safetensors_header
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dcp
from milepost_core.format.members import DISTCP, PARTLY, UNREAD

__all__ = ["inspect", "safetensors_header"]

_Parser: TypeAlias = Callable[[Source, Spill], Contents]

_HEAD_BYTES = 256


def inspect(source: Source, name: str, scratch: contextlib.ExitStack) -> Contents:
    """What a file holds, or a note on why that is unknown. Its tensors can be read until `scratch` closes."""
    file = dataclasses.replace(source, offset=0)
    head = file.head(_HEAD_BYTES)
    if (recognised := _recognise(file, head, name)) is None:
        return Contents(note=UNKNOWN)
    label, parse = recognised
    try:
        return _noting_more(parse(file, Spill(file.size, scratch)), file)
    except Malformed as error:
        return Contents(note=f"{UNREAD}{label}, but {error}")
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        # A gap in a parser must not keep a file from being stored.
        return Contents(note=f"{UNREAD}{label}, but reading it failed unexpectedly ({type(error).__name__})")


def _noting_more(contents: Contents, file: Source) -> Contents:
    """Stray bytes after a format's end are passed over, but a second file there must not go unnoticed."""
    if contents.end is None or contents.end == file.size:
        return contents
    rest = file.part(contents.end, file.size - contents.end)
    if (following := _recognise(rest, rest.head(_HEAD_BYTES), "")) is None:
        return contents
    note = f"{PARTLY}more {following[0]} data follows at byte {contents.end:,}, and is not listed"
    return dataclasses.replace(contents, note=note)


def _recognise(file: Source, head: bytes, name: str) -> tuple[str, _Parser] | None:
    # First, since its header's length can spell another format's magic number.
    if safetensors.matches(head):
        return "safetensors", safetensors.parse
    if head.startswith(archive.MAGIC) and name.endswith(".distcp"):
        return DISTCP, functools.partial(_parse_zip, is_distcp=True)
    if head.startswith(archive.MAGIC):
        first = archive.first_name(head)
        label = "torch" if first.endswith(b"/data.pkl") else "npz" if first.endswith(b".npy") else "zip"
        return label, _parse_zip
    if torch_legacy.matches(head):
        return "torch", torch_legacy.parse
    if dcp_metadata.START.match(head):
        return dcp.METADATA, dcp_metadata.parse
    if head.startswith(gguf.MAGIC):
        return "gguf", gguf.parse
    if head.startswith(npy.MAGIC):
        return "npy", npy.parse_npy
    if head.startswith(pack.MAGIC):
        return "burn-bpk", pack.parse
    if record.MPK_START.match(head):
        return "burn-mpk", record.parse_mpk
    if record.JSON_START.match(head):
        return "burn-json", record.parse_json
    if record.is_gzipped_mpk(file):
        return "burn-mpk-gz", record.parse_mpk_gz
    if name.endswith(".safetensors") and head[8:9] == b"{":
        return "safetensors", safetensors.parse
    return None


def _parse_zip(file: Source, spill: Spill, is_distcp: bool = False) -> Contents:
    opened = archive.Archive(file.part(0, archive.last_end(file)), spill)
    folder = torch_zip.folder_of(opened)
    if not is_distcp and folder is None and not any(name.endswith(".npy") for name in opened.members):
        return Contents(note=UNKNOWN)
    if is_distcp or opened.start:
        return torch_zip.parse_several(file, opened.end, spill, is_distcp)
    if folder is None:
        return npy.parse_npz(opened, Table(file.size))
    return torch_zip.parse(opened, folder, Table(file.size))
