"""The files of a checkpoint that was made from files. Each is a list of runs of its tensors' bytes."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost_core.protocol.catalog import FileInfo
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import brief

MAX_FILES = 100_000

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


def check_names(names: Sequence[str]) -> None:
    """Each must be a path within a folder, and none may stand in another's way."""
    if len(names) > MAX_FILES:
        raise InvalidRequest(f"a checkpoint may have {MAX_FILES:,} files at most")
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
