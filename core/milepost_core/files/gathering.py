"""Turns files into a snapshot. Parsers only point at spans, so every file returns byte for byte."""

import bisect
import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgpack

from milepost_core.engine.tensors import Read, Snapshot, TensorSource
from milepost_core.files import parsers
from milepost_core.files.contents import Contents
from milepost_core.files.source import Source
from milepost_core.format.members import Files, Member, Piece, check_names, combined
from milepost_core.format.tree import Node, named_nodes, renumbered

_MANIFEST_BYTES, _TENSOR_BYTES = 96 << 20, 150


@dataclass(frozen=True)
class Input:
    name: str
    source: Source
    executable: bool = False


def gather(
    inputs: Sequence[Input], is_folder: bool, scratch: contextlib.ExitStack, is_part: bool = False
) -> Snapshot:
    """The snapshot can be read for as long as `scratch` stays open.

    A part's tree keeps its files apart, since other ranks' files will join them.
    """
    check_names([each.name for each in inputs])
    inputs = sorted(inputs, key=lambda each: each.name)
    tensors: list[TensorSource] = []
    members, trees, room = [], {}, _MANIFEST_BYTES
    for each, role in zip(inputs, _roles(inputs, is_folder), strict=True):
        if each.name.endswith("/"):
            members.append(Member(each.name, []))
            continue
        contents, first = parsers.inspect(each.source, each.name, scratch), len(tensors)
        # Each file's tree is bounded, but those of many files must still fit in one manifest.
        if (cost := len(msgpack.packb(contents.tree)) + _TENSOR_BYTES * len(contents.tensors)) > room:
            contents, cost = Contents(note="the checkpoint lists too much already"), 0
        room -= cost
        names = {node.detail["index"]: name for name, _, node in reversed(list(named_nodes(contents.tree)))}
        for index, found in enumerate(contents.tensors):
            tensors.append(
                TensorSource(found.dtype, found.shape, found.read, key=role + names.get(index, f"#{index}"))
            )
        pieces, gaps = _cover(contents, each.source.size, first, len(tensors))
        if gaps:
            size = sum(length for _, length in gaps)
            tensors.append(TensorSource("uint8", (size,), _joined(each.source, gaps), key=f"{role}#rest"))
        members.append(Member(each.name, pieces, each.executable, contents.format, contents.note))
        if contents.format:
            trees[each.name] = renumbered(contents.tree, first.__add__)
    tree = Node("dict", None, list(trees.values()), list(trees)) if is_part else combined(trees)
    return Snapshot(tree, tensors, Files(is_folder, members))


def _roles(inputs: Sequence[Input], is_folder: bool) -> list[str]:
    """What each file is from one save to the next: `model-7.mpk` follows `model-6.mpk`."""
    if not is_folder:
        return [""]
    general = [re.sub(r"\d+", "#", each.name) for each in inputs]
    counts = Counter(general)
    return [
        f"{role if counts[role] == 1 else each.name}." for role, each in zip(general, inputs, strict=True)
    ]


def _cover(contents: Contents, size: int, first: int, rest: int) -> tuple[list[Piece], list[tuple[int, int]]]:
    """The file as pieces of its tensors and of the entry `rest`; and each (offset, length) in that."""
    placed = [
        (found.offset, -found.nbytes, index)
        for index, found in enumerate(contents.tensors)
        if found.offset is not None and found.nbytes
    ]
    pieces: list[Piece] = []
    gaps: list[tuple[int, int]] = []
    at = in_rest = 0
    for offset, negative_length, index in [*sorted(placed), (size, 0, 0)]:
        if offset < at:  # it overlaps an earlier one, and is stored beside the file
            continue
        if offset > at:
            gaps.append((at, offset - at))
            pieces.append(Piece(rest, in_rest, offset - at))
            in_rest += offset - at
        if negative_length:
            pieces.append(Piece(first + index, 0, -negative_length))
        at = offset - negative_length
    return pieces, gaps


def _joined(source: Source, runs: list[tuple[int, int]]) -> Read:
    starts = list(itertools.accumulate((length for _, length in runs), initial=0))

    def read(offset: int, out: memoryview) -> None:
        index = bisect.bisect_right(starts, offset) - 1
        while len(out):
            count = min(starts[index + 1] - offset, len(out))
            source.read_into(runs[index][0] + offset - starts[index], out[:count])
            index, offset, out = index + 1, offset + count, out[count:]

    return read
