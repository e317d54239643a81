"""Bytes that can be read at any offset, from several threads, without holding them in memory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from milepost_core.engine.tensors import Read

BLOCK_BYTES = 1 << 20


class Malformed(Exception):
    """The file is not what it claims to be. The message says how, in a few words."""


@dataclass(frozen=True, slots=True)
class Source:
    size: int
    _read: Read
    # Where it begins in the file that is being parsed; None if its bytes were made.
    offset: int | None = None

    @classmethod
    def of_bytes(cls, data: bytes) -> "Source":
        def read(offset: int, out: memoryview) -> None:
            out[:] = memoryview(data)[offset : offset + len(out)]

        return cls(len(data), read)

    @classmethod
    def of_descriptor(cls, descriptor: int, size: int) -> "Source":
        def read(offset: int, out: memoryview) -> None:
            while len(out):
                if not (count := os.preadv(descriptor, [out], offset)):
                    raise OSError("the file has become shorter")
                offset, out = offset + count, out[count:]

        return cls(size, read)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._check(offset, len(out))
        self._read(offset, out)

    def read(self, offset: int, length: int) -> bytes:
        self._check(offset, length)
        out = bytearray(length)
        self._read(offset, memoryview(out))
        return bytes(out)

    def part(self, offset: int, length: int) -> "Source":
        self._check(offset, length)
        start = None if self.offset is None else self.offset + offset
        return Source(length, lambda at, out: self._read(offset + at, out), start)

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, self.size))

    def blocks(self, length: int = BLOCK_BYTES) -> Iterator[bytes]:
        for start in range(0, self.size, length):
            yield self.read(start, min(length, self.size - start))

    def _check(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise Malformed("it is cut short, or points past its own end")
