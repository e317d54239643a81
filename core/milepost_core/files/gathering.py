"""Turns files into a snapshot. Parsers only point at spans, so every file returns byte for byte."""

import bisect
import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgpack

from milepost_core.engine.tensors import Read, Snapshot, TensorSource
from milepost_core.files import parsers, shards
from milepost_core.files.contents import Contents, Found
from milepost_core.files.source import Source
from milepost_core.format import dcp, dtypes
from milepost_core.format.members import UNREAD, Files, Member, Piece, check_names, combined
from milepost_core.format.tree import Item, Node, named_nodes, renumbered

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
    roles = dict(zip((each.name for each in inputs), _roles(inputs, is_folder), strict=True))
    found: list[Found] = []
    members, trees, owned, room = [], dict[str, Item](), [], _MANIFEST_BYTES
    for each in inputs:
        is_file = not each.name.endswith("/")
        contents = parsers.inspect(each.source, each.name, scratch) if is_file else Contents()
        # Each file's tree is bounded, but those of many files must still fit in one manifest.
        if (cost := len(msgpack.packb(contents.tree)) + _TENSOR_BYTES * len(contents.tensors)) > room:
            contents, cost = (
                Contents(note=f"{UNREAD}{contents.format}, but the checkpoint lists too much already"),
                0,
            )
        room -= cost
        members.append(Member(each.name, [], each.executable, contents.format, contents.note))
        if contents.format:
            trees[each.name] = renumbered(contents.tree, len(found).__add__)
        owned.append(range(len(found), len(found) + len(contents.tensors)))
        found += contents.tensors
    keys = {
        i: f"{roles[each.name]}#{i - own.start}" for each, own in zip(inputs, owned, strict=True) for i in own
    }
    wholes: list[dcp.Whole] = []
    if not is_part:
        members, trees, wholes = dcp.assemble(members, trees, found)
    for file, tree in trees.items():
        keys |= {
            node.detail["index"]: roles[file] + name for name, _, node in reversed(list(named_nodes(tree)))
        }
    tensors, homes = _table(found, wholes, keys)
    for at, (each, own) in enumerate(zip(inputs, owned, strict=True)):
        placed = ((start, homes[index]) for index in own if (start := found[index].offset) is not None)
        pieces, gaps = _cover(placed, each.source.size, len(tensors))
        if gaps:
            size, key = sum(length for _, length in gaps), f"{roles[each.name]}#rest"
            tensors.append(TensorSource("uint8", (size,), _joined(each.source, gaps), key=key))
        members[at] = replace(members[at], pieces=pieces)
    tree = Node("dict", None, list(trees.values()), list(trees)) if is_part else combined(trees)
    return Snapshot(renumbered(tree, lambda index: homes[index].tensor), tensors, Files(is_folder, members))


def _table(
    found: Sequence[Found], wholes: Sequence[dcp.Whole], keys: Mapping[int, str]
) -> tuple[list[TensorSource], dict[int, Piece]]:
    """The tensors to store, and where among them each that was found or joined lies.

    A shard that is one run of its tensor is stored only there.
    """
    everything, within = list(found), {}
    for shape, boxes in wholes:
        for box, index in boxes.items():
            if (start := shards.run_start(box, shape)) is not None:
                within[index] = len(everything), start * dtypes.itemsize(found[index].dtype)
        everything.append(shards.joined(shape, {box: found[index] for box, index in boxes.items()}))
    tensors: list[TensorSource] = []
    homes = {}
    for index, each in enumerate(everything):
        if index not in within:
            homes[index] = Piece(len(tensors), 0, each.nbytes)
            tensors.append(TensorSource(each.dtype, each.shape, each.read, key=keys[index]))
    for index, (whole, offset) in within.items():
        homes[index] = Piece(homes[whole].tensor, offset, found[index].nbytes)
    return tensors, homes


def _roles(inputs: Sequence[Input], is_folder: bool) -> list[str]:
    """What each file is from one save to the next: `model-7.mpk` follows `model-6.mpk`."""
    if not is_folder:
        return [""]
    general = [re.sub(r"\d+", "#", each.name) for each in inputs]
    counts = Counter(general)
    return [
        f"{role if counts[role] == 1 else each.name}." for role, each in zip(general, inputs, strict=True)
    ]


def _cover(
    placed: Iterable[tuple[int, Piece]], size: int, rest: int
) -> tuple[list[Piece], list[tuple[int, int]]]:
    """The file as pieces of its tensors and of the entry `rest`; and each (offset, length) in that."""
    in_order = sorted(
        (each for each in placed if each[1].length), key=lambda each: (each[0], -each[1].length)
    )
    pieces: list[Piece] = []
    gaps: list[tuple[int, int]] = []
    at = in_rest = 0
    for offset, piece in [*in_order, (size, Piece(0, 0, 0))]:
        if offset < at:  # it overlaps an earlier one, and is stored beside the file
            continue
        if offset > at:
            gaps.append((at, offset - at))
            pieces.append(Piece(rest, in_rest, offset - at))
            in_rest += offset - at
        if piece.length:
            pieces.append(piece)
        at = offset + piece.length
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
