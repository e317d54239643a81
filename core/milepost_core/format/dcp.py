"""A folder of torch.distributed.checkpoint as one tree, with each tensor whole under its own name.

A lone writer applies this to the files that it saves. Of a joint save, only a reader sees all the files.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from milepost_core.format.boxes import Box, covers
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.manifest import as_counts
from milepost_core.format.members import DCP_INDEX_NAME, DISTCP, PARTLY, UNREAD, Member
from milepost_core.format.tree import MAX_DEPTH, TENSOR, Item, Node, dotted, stored_nodes

# The format of a `.metadata` file, and the kind of its tree, whose detail is a list of `Entry`.
METADATA, INDEX = "torch-dcp-metadata", "dcp_index"

# A list may have had this many empty dicts, which torch does not save, for each of its other items.
_MAX_GAPS = 16


class Entry(NamedTuple):
    path: list[str | int]
    # None for a value that is no tensor.
    shape: tuple[int, ...] | None
    # For each shard: its file, the offset of its archive in that, and its first element in the tensor.
    places: list[tuple[str, int, tuple[int, ...]]]


class Whole(NamedTuple):
    """A tensor that was saved in shards. They are given by their places in the table."""

    shape: tuple[int, ...]
    shards: dict[Box, int]


class Assembled(NamedTuple):
    members: list[Member]
    # By file name. A checkpoint's tree stands under the name of its `.metadata`.
    trees: dict[str, Item]
    # The trees name these as if they followed the table.
    wholes: list[Whole]


class _Incomplete(Exception):
    """The message says what is lacking."""


def assemble(members: Sequence[Member], trees: Mapping[str, Item], table: Sequence[TensorInfo]) -> Assembled:
    """A checkpoint of which anything is lacking gets no tree, and its files a note that says why."""
    folders: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        if member.name.endswith(".distcp") or member.format == METADATA:
            folders[member.name[: member.name.rfind("/") + 1]].append(member)
    by_name, result, wholes = {member.name: member for member in members}, dict(trees), list[Whole]()
    for folder, own in folders.items():
        files = {member.name.removeprefix(folder): result.pop(member.name, None) for member in own}
        indexes = [each for each in own if each.format == METADATA and DCP_INDEX_NAME.search(each.name)]
        # Without collectives, each rank writes an index of its own.
        indexes = [each for each in indexes if each.name == f"{folder}.metadata"] or indexes
        try:
            if not indexes:
                raise _Incomplete("its folder has no readable .metadata, which names the tensors")
            reader = _Reader(files, table, len(table) + len(wholes))
            result[indexes[0].name] = reader.tree([trees[each.name] for each in indexes])
        except (_Incomplete, AttributeError, LookupError, TypeError, ValueError) as error:
            # Anything but the first means that a part's tree is not as a parser makes it.
            reason = error if isinstance(error, _Incomplete) else "its .metadata is damaged"
            for member in own:
                note = member.note if (member.note or "").startswith(UNREAD) else None
                note = note or f"{UNREAD}part of a torch.distributed.checkpoint, but {reason}"
                by_name[member.name] = dataclasses.replace(member, format=None, note=note)
            continue
        wholes += reader.wholes
        for member in own:
            if member.format not in (DISTCP, METADATA):  # it is empty, or left from an earlier save
                by_name[member.name] = dataclasses.replace(member, format=DISTCP, note=None)
        if reader.repeated:
            note = f"{PARTLY}several ranks saved {reader.repeated!r:.60}, and it loads as the first did"
            by_name[indexes[0].name] = dataclasses.replace(indexes[0], note=note)
    return Assembled(list(by_name.values()), dict(sorted(result.items())), wholes)


def tensor_count(format_name: str | None, tree: Item) -> int:
    """How many a file adds to its folder. A tensor in shards counts once, with the file that names it."""
    if format_name == METADATA and isinstance(tree, Node) and isinstance(tree.detail, list):
        return sum(isinstance(entry, list) and entry[1:2] != [None] for entry in tree.detail)
    return 0 if format_name == DISTCP else sum(node.kind == TENSOR for _, node in stored_nodes(tree))


class _Reader:
    def __init__(self, files: Mapping[str, Item], table: Sequence[TensorInfo], first_whole: int) -> None:
        self.wholes: list[Whole] = []
        self.repeated: str | None = None
        self._table, self._first_whole = table, first_whole
        self._values = {
            name: dict(zip(tree.detail["offsets"], tree.values or (), strict=True))
            for name, tree in files.items()
            if isinstance(tree, Node) and isinstance(tree.detail, dict) and "offsets" in tree.detail
        }

    def tree(self, indexes: Sequence[Any]) -> Item:
        entries: dict[tuple[str | int, ...], Entry] = {}
        for path, shape, places in itertools.chain.from_iterable(index.detail for index in indexes):
            shape = None if shape is None else as_counts(list(shape))
            entry = entries.setdefault(tuple(path), Entry(path, shape, []))
            if entry.shape != shape:
                raise _Incomplete(f"its ranks disagree about {dotted(tuple(path))!r:.60}")
            entry.places.extend(places)
        root: dict[Any, Any] = {}
        for path, entry in entries.items():
            item, place = self._item(dotted(path), entry), root
            # A folder's tree may put this one a level down.
            if len(path) + _depth(item) >= MAX_DEPTH or not set(map(type, path)) <= {str, int}:
                raise _Incomplete("it is nested too deep")
            for key in path[:-1]:
                place = place.setdefault(key, {})
            if path[-1] in place:
                raise ValueError("a value lies within another")
            place[path[-1]] = item
        return _nested(root)

    def _item(self, name: str, entry: Entry) -> Item:
        found: dict[Box, Any] = {}
        for file, at, corner in entry.places:
            if file not in self._values:
                raise _Incomplete(f"{file!r:.60} is missing or unreadable")
            if at not in self._values[file]:
                raise _Incomplete(f"{file!r:.60} lacks {name!r:.60}")
            # Each is taken once, so that an index cannot multiply bytes.
            item, box = self._values[file].pop(at), Box((), ())
            if entry.shape is not None:
                if not isinstance(item, Node) or item.kind != TENSOR:
                    raise _Incomplete(f"{name!r:.60} is not a plain tensor")
                box = Box(as_counts(list(corner)), self._table[item.detail["index"]].shape)
            if box in found and box.size:
                self.repeated = name
            found.setdefault(box, item)
        first: Any = next(iter(found.values()), None)
        if entry.shape is None and found:
            return first  # type: ignore[no-any-return]
        shape, whole = entry.shape or (), Box.whole(entry.shape or ())
        shards = {box: node.detail["index"] for box, node in found.items() if box.size or not whole.size}
        if (
            len({self._table[index].dtype for index in shards.values()}) != 1
            or any(box.size and (len(box.shape) != len(shape) or whole.overlap(box) != box) for box in shards)
            or not covers(shape, [box for box in shards if box.size])
        ):
            raise _Incomplete(f"the shards of {name!r:.60} do not make it up")
        if whole not in shards:
            self.wholes.append(Whole(shape, shards))
        index = shards.get(whole, self._first_whole + len(self.wholes) - 1)
        return Node(TENSOR, {"index": index, "framework": "torch"})


def _depth(item: Item) -> int:
    if not isinstance(item, Node):
        return 0
    return 1 + max(map(_depth, [*(item.values or ()), *(item.keys or ())]), default=0)


def _nested(value: Any) -> Item:
    """torch makes text of every dict's keys, so the numbers in a path are positions in lists."""
    if not isinstance(value, dict):
        item: Item = value
        return item
    if set(map(type, value)) == {int} and (last := max(value)) < _MAX_GAPS * len(value):
        return Node("list", None, [_nested(value.get(at, {})) for at in range(last + 1)])
    numbered = _parameters(value.get("param_groups"))
    if numbered and isinstance(state := value.get("state", {}), dict):
        # An optimizer looks up its state by the very keys that its groups list, and needs one even if empty.
        keys = [numbered.get(key, key) for key in state]
        value = value | {"state": Node("dict", None, list(map(_nested, state.values())), keys)}
    return Node("dict", None, [_nested(each) for each in value.values()], list(value))


def _parameters(groups: Any) -> dict[str, Any]:
    """If these are an optimizer's groups: the numbers or names of its parameters, by their text."""
    lists = (
        [each.get("params") for each in groups.values() if isinstance(each, dict)]
        if isinstance(groups, dict)
        else []
    )
    keys = (key for each in lists if isinstance(each, Node) for key in each.values or ())
    return {str(key): key for key in keys if isinstance(key, int | str)}
