"""The files of a checkpoint that was made from files. Each is a list of runs of its tensors' bytes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from milepost_core.format.tree import TENSOR, Item, Node, children, stored_nodes
from milepost_core.protocol.catalog import FileInfo
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import brief

MAX_FILES = 100_000

# How a note begins if the file is of a known format but cannot be read, and if only some of it can.
UNREAD, PARTLY = "looks like ", "only partly read: "
# The format of the files in which torch.distributed.checkpoint keeps values, and the names of their index.
DISTCP = "torch-distcp"
DCP_INDEX_NAME = re.compile(r"(^|/)(__\d+)?\.metadata$")

_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.\w+$)")
_FORBIDDEN = re.compile("[\x00-\x1f\x7f\\\\\ud800-\udfff]")


class Piece(NamedTuple):
    """A run of the bytes of an entry in the tensor table."""

    tensor: int
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Member:
    """A name that ends with a slash is an empty folder."""

    name: str
    pieces: list[Piece]
    executable: bool = False
    format: str | None = None
    note: str | None = None

    @property
    def size(self) -> int:
        return sum(piece.length for piece in self.pieces)


class Gap(NamedTuple):
    name: str
    reason: str
    # "broken": it is part of a whole, of which the rest would mislead. "partial": only some of it loads.
    # "unread": none of it loads, and no other file depends on it.
    kind: Literal["broken", "partial", "unread"]

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Files:
    is_folder: bool
    members: list[Member]

    def describe(self) -> list[FileInfo]:
        return [FileInfo(member.name, member.size, member.format, member.note) for member in self.members]

    def gaps(self) -> list[Gap]:
        """What the checkpoint's tree lacks of its files."""
        found, sets = [], defaultdict[tuple[str, int], list[Member]](list)
        for member in self.members:
            name, note = member.name, member.note or ""
            is_dcp = name.endswith(".distcp") or DCP_INDEX_NAME.search(name)
            if shard := _SHARD.search(name):
                sets[_SHARD.sub("", name), int(shard[1])].append(member)
            if name.endswith(".distcp") and member.format not in (DISTCP, None):
                found.append(Gap(name, "it was stored before Milepost could read it whole", "broken"))
            elif note.startswith(PARTLY):
                found.append(Gap(name, note, "partial"))
            elif note.startswith(UNREAD) and not shard:
                found.append(Gap(name, note, "broken" if is_dcp else "unread"))
        for (name, count), shards in sets.items():
            if any(each.format or (each.note or "").startswith(UNREAD) for each in shards):
                found += [Gap(each.name, each.note or "", "broken") for each in shards if not each.format]
                if self.is_folder and len(shards) < count:
                    found.append(Gap(name, f"only {len(shards)} of its {count} shards are there", "partial"))
        return found

    def pack(self) -> dict[str, Any]:
        members = [(m.name, m.pieces, m.executable, m.format, m.note) for m in self.members]
        return {"folder": self.is_folder, "members": members}

    @classmethod
    def unpack(cls, fields: Any, tensor_sizes: Sequence[int]) -> "Files":
        """Raises ValueError, TypeError or LookupError unless the files are safe to write out."""
        members = []
        for name, pieces, executable, form, note in fields["members"]:
            member = Member(name, [Piece(*piece) for piece in pieces], bool(executable), form, note)
            if not all(type(text) is str for text in (name, form or "", note or "")):
                raise TypeError("a file's name, format or note is not text")
            for piece in member.pieces:
                whole = all(type(number) is int and number >= 0 for number in piece)
                if (
                    not whole
                    or piece.offset + piece.length > tensor_sizes[piece.tensor]
                    or name.endswith("/")
                ):
                    raise ValueError("a file names bytes that the checkpoint does not hold")
            members.append(member)
        check_names([member.name for member in members])
        if not fields["folder"] and (len(members) != 1 or "/" in members[0].name):
            raise ValueError("a single file must have one plain name")
        return cls(bool(fields["folder"]), members)


def check_count(count: int) -> None:
    if count > MAX_FILES:
        raise InvalidRequest(f"a checkpoint may have {MAX_FILES:,} files at most")


def check_names(names: Sequence[str]) -> None:
    """Each must be a path within a folder, and none may stand in another's way."""
    check_count(len(names))
    files: set[str] = set()
    for name in names:
        parts = name.removesuffix("/").split("/")
        is_odd = _FORBIDDEN.search(name) or {"", ".", ".."} & set(parts)
        if is_odd or len(name) > 1024 or any(len(part.encode()) > 255 for part in parts):
            raise InvalidRequest(
                f"{brief(name)} cannot name a file: it must be a relative path with no '..', "
                "no backslash and no control character, of a length that file systems allow"
            )
        if name in files:
            raise InvalidRequest(f"two files are named {brief(name)}")
        files.add(name)
    # In this order, whatever lies under a name comes straight after it.
    for name, following in itertools.pairwise(sorted(files, key=lambda name: name.replace("/", "\0"))):
        if following.startswith(f"{name}/"):
            raise InvalidRequest(f"{brief(name)} names both a file and a folder")


def combined(trees: dict[str, Item]) -> Item:
    """The tree of the one file with tensors, or else all under their names. A model's shards count as one.

    A torch.distributed.checkpoint goes by its folder's name. At the top, its keys stand beside the files.
    """
    trees = {DCP_INDEX_NAME.sub("", name): tree for name, tree in trees.items()}
    groups: dict[str, dict[str, Item]] = {}
    for name, tree in trees.items():
        groups.setdefault(_SHARD.sub("", name), {})[name] = tree
    merged: dict[str, Item] = {}
    for name, group in groups.items():
        whole = _merged(list(group.values())) if name not in trees else None
        merged |= group if whole is None else {name: whole}
    holding = [tree for tree in merged.values() if any(node.kind == TENSOR for _, node in stored_nodes(tree))]
    if len(holding) == 1:
        return holding[0]
    if len(merged) > 1:
        others = {name: tree for name, tree in merged.items() if name}
        if beside := _merged([merged.get(""), Node("dict", None, list(others.values()), list(others))]):
            return beside
        return Node("dict", None, list(merged.values()), list(merged))
    return next(iter(merged.values()), None)


def _merged(shards: list[Item]) -> Node | None:
    """Dicts with no key in common as one; None for anything else."""
    entries: dict[Item, Item] = {}
    for shard in shards:
        if not isinstance(shard, Node) or shard.kind not in ("dict", "ordered_dict"):
            return None
        for key, value in children(shard):
            if not isinstance(key, str) or key in entries:
                return None
            entries[key] = value
    return Node("dict", None, list(entries.values()), list(entries))
