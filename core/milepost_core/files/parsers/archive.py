"""The members of a zip file, each as a source."""

import io
import struct
import zipfile
import zlib

from milepost_core.files.parsers.limits import MAX_HEADER_BYTES, MAX_TENSORS
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.source import BLOCK_BYTES, Malformed, Source

MAGIC = b"PK\x03\x04"

_END_MAGIC, _END_BYTES = b"PK\x05\x06", 22
_MAX_TRAILING_BYTES = 4 << 20
_MAX_MEMBERS = MAX_TENSORS + 1000
_DAMAGED = "its zip directory is damaged"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error)


class Archive:
    def __init__(self, file: Source, spill: Spill) -> None:
        self._file, self._spill, self._stream = file, spill, _Stream(file)
        self._opened: dict[str, Source] = {}
        try:
            self._zip = zipfile.ZipFile(self._stream)
        except _ZIP_ERRORS as error:
            # `zipfile` reports a failing disk as a bad file.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            is_cut = "not a zip" in str(error)
            raise Malformed("it is cut short: its zip directory is missing" if is_cut else _DAMAGED) from None
        self.members = {member.filename: member for member in self._zip.infolist()}
        self.start = min((member.header_offset for member in self.members.values()), default=0)
        self.end = file.size

    def open(self, name: str) -> Source:
        if name not in self.members:
            raise Malformed(f"it lacks the member {name[:60]!r}")
        try:
            return self._opened.get(name) or self._opened.setdefault(name, self._unpack(self.members[name]))
        except _ZIP_ERRORS as error:
            raise Malformed("a member fails its checksum" if "CRC" in str(error) else _DAMAGED) from None

    def _unpack(self, member: zipfile.ZipInfo) -> Source:
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Malformed("a member is encrypted, or compressed other than by deflate")
        with self._zip.open(member) as opened:
            if member.compress_type == zipfile.ZIP_STORED:
                return self._file.part(self._stream.tell(), member.file_size)  # opening has passed its header
            # Members can share their input, which costs time even where it makes no output.
            self._spill.allowance.spend(member.compress_size)
            return self._spill.keep(iter(lambda: opened.read(BLOCK_BYTES), b""))


def archive_ends_at(file: Source, end: int) -> bool:
    """Whether a zip without a comment ends there. `zipfile` would look further back for one."""
    return end >= _END_BYTES and file.read(end - _END_BYTES, 4) == _END_MAGIC


def last_end(file: Source) -> int:
    """Where the last zip ends, less its comment and whatever else follows; the file's size if none does."""
    if archive_ends_at(file, file.size):
        return file.size
    start = max(file.size - _MAX_TRAILING_BYTES, 0)
    tail = file.read(start, file.size - start)
    at = tail.rfind(_END_MAGIC, 0, max(len(tail) - _END_BYTES + len(_END_MAGIC), 0))
    return file.size if at < 0 else start + at + _END_BYTES


def first_name(head: bytes) -> bytes:
    """The first member's name, which tells what an archive was even if its directory is lost."""
    return head[30:][: int.from_bytes(head[26:28], "little")]


class _Stream(io.RawIOBase):
    """A source as a file. It bounds the directory, which `zipfile` reads in one call whatever its size."""

    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._source.size)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._source.size - self._at, 0)
        if (size := left if size < 0 else min(size, left)) > MAX_HEADER_BYTES:
            raise Malformed("its zip directory is too large")
        data = self._source.read(self._at, size) if size else b""
        if size > BLOCK_BYTES and data.count(b"PK\x01\x02") > _MAX_MEMBERS:
            raise Malformed("it has too many members")
        self._at += size
        return data
