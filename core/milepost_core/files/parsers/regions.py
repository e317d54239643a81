"""Runs of bytes that a parser has found in the file, or has had to make."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from milepost_core.files.parsers.limits import Allowance
from milepost_core.files.source import Source

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Region:
    source: Source
    # Where it begins in the file; None if its bytes were made.
    offset: int | None

    @classmethod
    def of_bytes(cls, data: bytes) -> "Region":
        def read(offset: int, out: memoryview) -> None:
            out[:] = memoryview(data)[offset : offset + len(out)]

        return cls(Source(len(data), read), None)

    @property
    def size(self) -> int:
        return self.source.size

    def part(self, start: int, length: int) -> "Region":
        return Region(self.source.part(start, length), None if self.offset is None else self.offset + start)

    def head(self, length: int) -> bytes:
        return self.source.read(0, min(length, self.size))

    def blocks(self, length: int = BLOCK_BYTES) -> Iterator[bytes]:
        for start in range(0, self.size, length):
            yield self.source.read(start, min(length, self.size - start))


class Spill:
    """Made bytes. They share one anonymous file, so that many members do not use up descriptors."""

    def __init__(self, file_size: int, scratch: contextlib.ExitStack) -> None:
        self.allowance = Allowance.of_bytes(file_size, "it unpacks to too much for its size")
        self._scratch = scratch
        self._file: IO[bytes] | None = None

    def keep(self, blocks: Iterable[bytes]) -> Region:
        if self._file is None:
            self._file = self._scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.tell()
        for block in blocks:
            self.allowance.spend(len(block))
            self._file.write(block)
        self._file.flush()
        end = self._file.tell()
        return Region(Source.of_descriptor(self._file.fileno(), end).part(start, end - start), None)
