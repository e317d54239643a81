"""A few numbers for each part of a joint save, from which its root is made without reading them all again."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import blake3
import msgpack

from milepost_core.format import dcp, tree, variants
from milepost_core.format.boxes import Box
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.manifest import SHARDS, Manifest, ShardOf
from milepost_core.format.members import check_names
from milepost_core.format.root import MAX_BOXES, Layout, Root
from milepost_core.format.tree import Item, Node
from milepost_core.protocol.errors import InvalidRequest, TooLarge, UnsupportedRecord

# A prime. The sum of a number below it from every rank fits in 63 bits.
MODULUS = 2**47 - 115
# A record's top-level values are compared in this many sets.
_SETS = 16


class SplitTensor(NamedTuple):
    """A tensor of which a part has only some shards: their boxes, by their places in the part's table."""

    place: int
    name: str
    dtype: str
    layout: Layout
    boxes: dict[int, Box]

    def balance(self, part: int) -> int:
        """Over the group's parts, these add up to a multiple of `MODULUS` if their shards tile the tensor.

        Otherwise that is next to impossible. It is the test of `boxes.covers`, in a form that adds up.
        """
        volume = sum(map(_volume, self.boxes.values()))
        whole = _volume(Box.whole(self.layout.shape)) if part == self.layout.group else 0
        return number_for(self.name, self.dtype, self.layout) * (volume - whole) % MODULUS


def split_tensors(
    item: Item, tensors: Sequence[TensorInfo], split: Mapping[int, ShardOf]
) -> Iterator[SplitTensor]:
    boxes: dict[int, dict[int, Box]] = defaultdict(dict)
    for index, of in split.items():
        if of.offset is not None:
            boxes[of.tensor][index] = Box(of.offset, tensors[index].shape)
    for name, _, node in tree.named_nodes(item) if split else ():
        if first := split.get(index := node.detail["index"]):
            yield SplitTensor(
                index, name, tensors[index].dtype, Layout(first.shape, first.group), boxes[index]
            )


def number_for(*values: Any) -> int:
    return int.from_bytes(blake3.blake3(msgpack.packb(values)).digest(8)) % MODULUS


def summarize(part: Manifest, number: int) -> bytes:
    split, balance = part.split or {}, 0
    boxes: dict[Layout, set[Box]] = defaultdict(set)
    contents: dict[Layout, int] = defaultdict(int)
    for tensor in split_tensors(part.tree, part.tensors, split):
        balance += tensor.balance(number)
        for index, box in tensor.boxes.items():
            boxes[tensor.layout].add(box)
            contents[tensor.layout] += number_for(tensor.name, box, part.tensors[index].fingerprint)

    def identity(index: int) -> Any:
        stored = part.tensors[index]
        return stored.dtype, split[index].shape if index in split else (stored.shape, stored.fingerprint)

    values, top = [0] * _SETS, tree.renumbered(part.tree, identity)
    for key, value in tree.children(top) if isinstance(top, Node) and top.values else [(None, top)]:
        values[number_for(key) % _SETS] ^= number_for(key, value)
    is_a_ranks = not (isinstance(top, Node) and top.kind == SHARDS)
    of_files = dict(tree.children(part.tree)) if part.files and isinstance(part.tree, Node) else {}
    summary: bytes = msgpack.packb(
        {
            "keys": number_for(variants.keys_of(top)) if is_a_ranks else None,
            "values": values,
            "balance": balance % MODULUS,
            "layouts": [(layout, contents[layout] % MODULUS, sorted(boxes[layout])) for layout in boxes],
            "files": part.files
            and [
                (each.name, each.size, dcp.tensor_count(each.format, of_files.get(each.name)))
                for each in part.files.members
            ],
            "nan": any(tensor.has_nan for tensor in part.tensors),
        }
    )
    return summary


class Totals(NamedTuple):
    has_nan: bool
    # The size of the files, and how many tensors they hold.
    file_bytes: int
    file_tensors: int


def make_root(parts: Iterable[tuple[str, bytes]]) -> tuple[Root, Totals]:
    """From each part's digest and summary, in order."""
    digests, files, ranks, balance, count, has_nan = [], [], 0, 0, 0, False
    boxes: dict[Layout, list[tuple[int, Box]]] = defaultdict(list)
    contents: dict[Layout, int] = defaultdict(int)
    # For each set of keys and each set of values, the first two parts that differ in them.
    samples: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for number, (digest, packed) in enumerate(parts):
        summary = msgpack.unpackb(packed, use_list=False)
        digests.append(digest)
        files.append(summary["files"])
        balance, has_nan = balance + summary["balance"], has_nan or summary["nan"]
        for layout, content, held in summary["layouts"]:
            boxes[Layout(*layout)] += [(number, Box(*box)) for box in held]
            contents[Layout(*layout)] = (contents[layout] + content) % MODULUS
            check_boxes(count := count + len(held))
        if summary["keys"] is not None and number == ranks:
            ranks += 1
            for at, value in enumerate(summary["values"]):
                if len(found := samples[summary["keys"], at]) < 2:
                    found.setdefault(value, number)
    if balance % MODULUS:
        raise UnsupportedRecord("the parts' shards do not make up their tensors")
    if not ranks or len({own is None for own in files}) > 1:
        raise InvalidRequest("the first part must have a tree, and all parts or none must be of files")
    distinct = {name: sizes for own in reversed(files) for name, *sizes in own or ()}
    check_names(list(distinct))
    totals = Totals(has_nan, *(sum(sizes[at] for sizes in distinct.values()) for at in range(2)))
    # A group is known by its first rank, whose part shows what tensors it has.
    groups = {(layout.shape, contents[layout]): layout.group for layout in sorted(boxes, reverse=True)}
    witnesses = {number for found in samples.values() for number in found.values()}
    witnesses.update(group for group in groups.values() if group < ranks)
    names = None if files[0] is None else [[name for name, *_ in own] for own in files]
    return Root(digests, ranks, sorted(witnesses), boxes, contents, names), totals


def check_boxes(count: int) -> None:
    if count > MAX_BOXES:
        raise TooLarge(f"the ranks have over {MAX_BOXES:,} shards of different shapes or places between them")


@functools.lru_cache(4096)
def _volume(box: Box) -> int:
    sides = enumerate(zip(box.offset, box.shape, strict=True))
    return math.prod(number_for(axis, at + n) - number_for(axis, at) for axis, (at, n) in sides) % MODULUS
