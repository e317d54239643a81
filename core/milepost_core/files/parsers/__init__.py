"""Finds the tensors in a file of a known format. Nothing in the file is trusted, and none of it is run."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from milepost_core.files.contents import UNKNOWN, Contents
from milepost_core.files.parsers import archive, npy, safetensors
from milepost_core.files.parsers.burn import pack, record
from milepost_core.files.parsers.pytorch import torch_zip
from milepost_core.files.parsers.safetensors_writer import safetensors_header
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source

__all__ = ["inspect", "safetensors_header"]

_Parser: TypeAlias = Callable[[Source, Spill], Contents]

_HEAD_BYTES = 256


def inspect(source: Source, name: str, scratch: contextlib.ExitStack) -> Contents:
    """What a file holds, or a note on why that is unknown. Its tensors can be read until `scratch` closes."""
    file = dataclasses.replace(source, offset=0)
    head = file.head(_HEAD_BYTES)
    if torch_zip.is_legacy(head):
        return Contents(
            note="torch.save's format from before PyTorch 1.6, whose tensors Milepost does not list"
        )
    if (recognised := _recognise(file, head, name)) is None:
        return Contents(note=UNKNOWN)
    label, parse = recognised
    try:
        return parse(file, Spill(file.size, scratch))
    except Malformed as error:
        return Contents(note=f"looks like {label}, but {error}")
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        # A gap in a parser must not keep a file from being stored.
        return Contents(
            note=f"looks like {label}, but reading it failed unexpectedly ({type(error).__name__})"
        )


def _recognise(file: Source, head: bytes, name: str) -> tuple[str, _Parser] | None:
    # First, since its header's length can spell another format's magic number.
    if safetensors.matches(head):
        return "safetensors", safetensors.parse
    if head.startswith(archive.MAGIC) and name.endswith(".distcp"):
        return "torch-distcp", torch_zip.parse_distcp
    if head.startswith(archive.MAGIC):
        first = archive.first_name(head)
        label = "torch" if first.endswith(b"/data.pkl") else "npz" if first.endswith(b".npy") else "zip"
        return label, _parse_zip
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


def _parse_zip(file: Source, spill: Spill) -> Contents:
    opened = archive.Archive(file, spill)
    if (folder := torch_zip.folder_of(opened)) is not None:
        return torch_zip.parse(opened, folder, Table(file.size))
    if any(name.endswith(".npy") for name in opened.members):
        return npy.parse_npz(opened, Table(file.size))
    return Contents(note=UNKNOWN)
