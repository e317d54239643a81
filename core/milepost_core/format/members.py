"""The files of a checkpoint that was made from files. Each is a list of runs of its tensors' bytes."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost_core.format.tree import TENSOR, Item, Node, children, stored_nodes
from milepost_core.protocol.catalog import FileInfo
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import brief

MAX_FILES = 100_000

_SHARD = re.compile(r"-\d+-of-\d+(?=\.\w+$)")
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


@dataclass(frozen=True, slots=True)
class Files:
    is_folder: bool
    members: list[Member]

    def describe(self) -> list[FileInfo]:
        return [FileInfo(member.name, member.size, member.format, member.note) for member in self.members]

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
    """The tree of the one file with tensors, or else all under their names. A model's shards count as one."""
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
