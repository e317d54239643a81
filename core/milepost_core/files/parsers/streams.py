"""Reading a region from start to end through a small buffer."""

import zlib
from collections.abc import Iterator

from milepost_core.files.source import BLOCK_BYTES, Malformed, Source

_BUFFER_BYTES = 16 << 10
_INPUT_BYTES = 64 << 10


class Cursor:
    def __init__(self, region: Source) -> None:
        self.position = 0
        self._region = region
        self._buffer = b""
        self._start = 0

    @property
    def left(self) -> int:
        return self._region.size - self.position

    def ahead(self, length: int) -> tuple[bytes, int]:
        """A buffer that holds the next `length` bytes, or all that are left, and where in it they begin."""
        at = self.position - self._start
        if at + length > len(self._buffer) and self._start + len(self._buffer) < self._region.size:
            wanted = min(self.left, max(2 * length, _BUFFER_BYTES))
            self._buffer, self._start, at = self._region.read(self.position, wanted), self.position, 0
        return self._buffer, at

    def peek(self, length: int) -> bytes:
        buffer, at = self.ahead(length)
        return buffer[at : at + length]

    def take(self, length: int) -> bytes:
        if length > self.left:
            raise Malformed("it is cut short")
        data = self.peek(length)
        self.position += length
        return data

    def number(self, length: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(length), "big", signed=signed)

    def text(self, length: int) -> str:
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise Malformed("a string is not UTF-8") from None

    def skip(self, length: int) -> Source:
        region = self._region.part(self.position, length)
        self.position += length
        return region


def gunzip(region: Source, block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)  # gzip, whose CRC and length zlib checks
    try:
        for data in region.blocks(_INPUT_BYTES):
            while block := stream.decompress(data, block_bytes):
                yield block
                if stream.eof:
                    return
                data = stream.unconsumed_tail
            if stream.eof:
                return
    except zlib.error:
        raise Malformed("its compressed data is damaged") from None
    raise Malformed("its compressed data is cut short")
