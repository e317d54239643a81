"""Bytes that can be read at any offset, from several threads, without holding them in memory."""

import os
from dataclasses import dataclass

from milepost_core.engine.tensors import Read


class Malformed(Exception):
    """The file is not what it claims to be. The message says how, in a few words."""


@dataclass(frozen=True, slots=True)
class Source:
    size: int
    _read: Read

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
        return Source(length, lambda at, out: self._read(offset + at, out))

    def _check(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise Malformed("it is cut short, or points past its own end")
