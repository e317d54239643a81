"""A zip file's directory. `zipfile` would load one of any size, and does not tell where data begins."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from milepost_core.files.parsers.limits import MAX_HEADER_BYTES, MAX_TENSORS
from milepost_core.files.parsers.regions import Region, Spill
from milepost_core.files.parsers.streams import RAW, inflate
from milepost_core.files.source import Malformed

MAGIC = b"PK\x03\x04"

_LOCAL = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s8xII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s36xQQ")
_STORED, _DEFLATED = 0, 8
_ENCRYPTED = 1
_IN_ZIP64_FIELD = 0xFFFFFFFF
_MAX_MEMBERS = MAX_TENSORS + 1000
_DAMAGED = "its zip directory is damaged"


class Member(NamedTuple):
    flags: int
    method: int
    crc: int
    size: int
    packed_size: int
    header_offset: int


class Archive:
    def __init__(self, file: Region, spill: Spill) -> None:
        self._file = file
        self._spill = spill
        self._opened: dict[str, Region] = {}
        self.members = dict(_entries(_directory(file)))

    def open(self, name: str) -> Region:
        if name not in self._opened:
            if name not in self.members:
                raise Malformed(f"it lacks the member {name[:60]!r}")
            self._opened[name] = self._unpack(self.members[name])
        return self._opened[name]

    def _unpack(self, member: Member) -> Region:
        magic, *lengths = _LOCAL.unpack(self._file.source.read(member.header_offset, _LOCAL.size))
        if magic != MAGIC:
            raise Malformed(_DAMAGED)
        if member.flags & _ENCRYPTED or member.method not in (_STORED, _DEFLATED):
            raise Malformed("a member is encrypted, or compressed other than by deflate")
        packed = self._file.part(member.header_offset + _LOCAL.size + sum(lengths), member.packed_size)
        if member.method == _DEFLATED:
            # Members can share their input, which costs time even where it makes no output.
            self._spill.allowance.spend(packed.size)
            return self._spill.keep(_verified(inflate(packed, RAW), member))
        if member.size != member.packed_size:
            raise Malformed(_DAMAGED)
        return packed


def first_name(head: bytes) -> bytes:
    """The first member's name, which tells what an archive was even if its directory is lost."""
    return head[_LOCAL.size :][: int.from_bytes(head[26:28], "little")]


def _verified(blocks: Iterator[bytes], member: Member) -> Iterator[bytes]:
    crc = size = 0
    for block in blocks:
        crc, size = zlib.crc32(block, crc), size + len(block)
        if size > member.size:
            break
        yield block
    if (crc, size) != (member.crc, member.size):
        raise Malformed("a member fails its checksum")


def _directory(file: Region) -> bytes:
    length = min(file.size, _LOCATOR.size + _END.size + 0xFFFF)
    tail = file.source.read(file.size - length, length)
    at = tail.rfind(b"PK\x05\x06", 0, max(0, length - _END.size + 4))
    if at < 0:
        raise Malformed("it is cut short: its zip directory is missing")
    _, size, offset = _END.unpack_from(tail, at)
    if at >= _LOCATOR.size:
        magic, end_offset = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
        if magic == b"PK\x06\x07":
            magic, size, offset = _END64.unpack(file.source.read(end_offset, _END64.size))
            if magic != b"PK\x06\x06":
                raise Malformed(_DAMAGED)
    if size > MAX_HEADER_BYTES:
        raise Malformed("its zip directory is too large")
    return file.source.read(offset, size)


def _entries(directory: bytes) -> Iterator[tuple[str, Member]]:
    at = count = 0
    while at < len(directory):
        if (count := count + 1) > _MAX_MEMBERS:
            raise Malformed("it has too many members")
        if at + _ENTRY.size > len(directory):
            raise Malformed(_DAMAGED)
        magic, flags, method, crc, packed, size, named, extra, comment, offset = _ENTRY.unpack_from(
            directory, at
        )
        name_end = at + _ENTRY.size + named
        name, at = directory[name_end - named : name_end], name_end + extra + comment
        if magic != b"PK\x01\x02" or at > len(directory):
            raise Malformed(_DAMAGED)
        numbers = _widened([size, packed, offset], directory[name_end : name_end + extra])
        yield name.decode(errors="backslashreplace"), Member(flags, method, crc, *numbers)


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    if not (count := numbers.count(_IN_ZIP64_FIELD)):
        return numbers
    at = 0
    while at + 4 + 8 * count <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1 and length >= 8 * count:
            wide = iter(struct.unpack_from(f"<{count}Q", extra, at + 4))
            return [next(wide) if number == _IN_ZIP64_FIELD else number for number in numbers]
        at += 4 + length
    raise Malformed(_DAMAGED)
