"""One block of a chunk: its elements split into planes of like bytes, each compressed by itself."""

import struct

import numpy as np
import zstandard
from numpy.typing import NDArray

from milepost_core.format.chunk import PLANE_BYTES
from milepost_core.protocol.errors import IntegrityError

_WORD = struct.Struct("<I")
PLANE_OVERHEAD = _WORD.size
_PAIRED = 1 << 31
_ESCAPE = 15
_ESCAPES = np.full(PLANE_BYTES, _ESCAPE, np.uint8)  # against a scalar, `minimum` is not vectorised

# Planes of numbers have skewed bytes but few repeats, so searching for matches only costs time and size.
_HUFFMAN = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=6, search_log=1, window_log=17
)

_Bytes = NDArray[np.uint8]


class Planes:
    def __init__(self) -> None:
        self._numbers = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self._bytes = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor()
        self._plane = np.empty(PLANE_BYTES, np.uint8)
        self._spread = np.empty(8 * PLANE_BYTES, np.uint8)

    def write(self, block: _Bytes, width: int, out: _Bytes, at: int, is_difference: bool) -> int:
        """Encode a block into `out` from `at`, and return where it ends."""
        compressor = self._numbers if width > 1 else self._bytes
        for position in range(width):
            plane = self._take(block, position, width)
            if is_difference and (paired := _pair_up(plane)):
                _WORD.pack_into(out.data, at, _PAIRED | len(paired[1]))
                at += _WORD.size
                for stream in filter(len, paired):
                    at = _write_stream(stream, self._numbers, out.data, at)
            else:
                at = _write_stream(plane, compressor, out.data, at)
        return at

    def read(self, data: _Bytes, at: int, width: int, block: _Bytes) -> int:
        """Decode a block from `data` at `at`, and return where it ends."""
        count, numbers = len(block) // width, block.view(f"u{width}")
        for position in range(width):
            plane, at = self._read_plane(data, at, count)
            if not position:
                np.copyto(numbers, plane)
                continue
            # As in `_take`: widening into a shifted view puts each byte in its place, with zeros around it.
            spread = self._spread[: len(block)]
            spread[:position] = spread[-width:] = 0
            np.copyto(spread[position : position - width].view(f"u{width}"), plane[:-1])
            spread[position - width] = plane[-1]
            np.bitwise_or(numbers, spread.view(f"u{width}"), out=numbers)
        return at

    def _take(self, block: _Bytes, position: int, width: int) -> _Bytes:
        if width == 1:
            return block
        plane = self._plane[: len(block) // width]
        # Narrowing a shifted view is vectorised and a strided copy is not: three times the speed.
        np.copyto(plane[:-1], block[position : position - width].view(f"u{width}"), casting="unsafe")
        plane[-1] = block[position - width]
        return plane

    def _read_plane(self, data: _Bytes, at: int, count: int) -> tuple[_Bytes, int]:
        if not (word := _word(data, at)) & _PAIRED:
            return self._read_stream(data, at, count)
        pairs, at = self._read_stream(data, at + _WORD.size, count // 2)
        wide = pairs.astype(np.uint16)
        plane = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        escaped = np.flatnonzero(plane == _ESCAPE)
        if count % 2 or len(escaped) != word - _PAIRED:
            raise IntegrityError("a plane of the chunk is damaged")
        if len(escaped):
            plane[escaped], at = self._read_stream(data, at, len(escaped))
        return plane, at

    def _read_stream(self, data: _Bytes, at: int, size: int) -> tuple[_Bytes, int]:
        length, start = _word(data, at), at + _WORD.size
        stored = data[start : start + length]
        if not 0 < length <= size or len(stored) != length:
            raise IntegrityError("the chunk is cut short or damaged")
        if length == size:
            return stored, start + length
        try:
            if zstandard.frame_content_size(stored.data) != size:
                raise IntegrityError("a plane of the chunk has the wrong size")
            return np.frombuffer(self._decompressor.decompress(stored.data), np.uint8), start + length
        except zstandard.ZstdError as error:
            raise IntegrityError(f"the chunk does not decompress: {error}") from error


def _pair_up(plane: _Bytes) -> tuple[_Bytes, _Bytes] | None:
    """A plane of mostly small numbers as two to a byte, and the few that do not fit; None for any other.

    Where most changes are zero, a Huffman code cannot spend less than a bit on each, and zstd wastes
    more on matching short runs. Pairs avoid both.
    """
    sample = plane[::61]
    if len(plane) < 256 or len(plane) % 2 or np.count_nonzero(sample) * 16 < len(sample):
        return None
    if np.count_nonzero(sample >= _ESCAPE) * 6 > len(sample):
        return None
    escapes = np.compress(plane >= _ESCAPE, plane)
    if len(escapes) * 4 > len(plane):  # so that it is never larger than the plane
        return None
    wide = np.minimum(plane, _ESCAPES[: len(plane)]).view(np.uint16)
    return (wide | wide >> 4).astype(np.uint8), escapes


def _write_stream(stream: _Bytes, compressor: zstandard.ZstdCompressor, out: memoryview, at: int) -> int:
    packed = compressor.compress(stream.data)
    stored = packed if len(packed) < len(stream) else stream.data
    _WORD.pack_into(out, at, len(stored))
    at += _WORD.size
    out[at : at + len(stored)] = stored
    return at + len(stored)


def _word(data: _Bytes, at: int) -> int:
    return int.from_bytes(data[at : at + _WORD.size].tobytes(), "little")
