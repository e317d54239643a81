"""Temporary disk for the bytes that a parser has had to make, as by unpacking."""

import contextlib
import tempfile
from collections.abc import Iterable
from typing import IO

from milepost_core.files.parsers.limits import Allowance
from milepost_core.files.source import Source


class Spill:
    """Made bytes. They share one anonymous file, so that many members do not use up descriptors."""

    def __init__(self, file_size: int, scratch: contextlib.ExitStack) -> None:
        self.allowance = Allowance.of_bytes(file_size, "it unpacks to too much for its size")
        self._scratch = scratch
        self._file: IO[bytes] | None = None

    def keep(self, blocks: Iterable[bytes]) -> Source:
        if self._file is None:
            self._file = self._scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.tell()
        for block in blocks:
            self.allowance.spend(len(block))
            self._file.write(block)
        self._file.flush()
        end = self._file.tell()
        return Source.of_descriptor(self._file.fileno(), end).part(start, end - start)
