"""Chunk format 1: each block's elements are split into planes of like bytes, which zstd compresses."""

import struct

import numpy as np
import zstandard

from milepost_core.format.chunk import HEADER_BYTES, PLANE_BYTES, Bytes
from milepost_core.protocol.errors import IntegrityError

_WORD = struct.Struct("<I")
_PAIRED = 1 << 31
_ESCAPE = 15
_ESCAPES = np.full(PLANE_BYTES, _ESCAPE, np.uint8)  # against a scalar, `minimum` is not vectorised

# Planes of numbers have skewed bytes but few repeats, so searching for matches only costs time and size.
_HUFFMAN = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=6, search_log=1, window_log=17
)

_SAMPLE_WINDOWS, _WINDOW_BYTES = 32, 4096


class Planes:
    """It has scratch memory of its own, for one thread at a time. A base is as long as its chunk."""

    def __init__(self) -> None:
        self._numbers = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self._bytes = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor()
        self._plane = np.empty(PLANE_BYTES, np.uint8)
        self._block, self._spread = np.empty((2, 8 * PLANE_BYTES), np.uint8)

    def encode(self, raw: Bytes, width: int, base: Bytes | None, out: Bytes) -> int:
        """Returns the bytes written."""
        end, step = 0, width * PLANE_BYTES
        for start in range(0, len(raw), step):
            block = raw[start : start + step]
            if base is not None:
                block = self._subtract(block, base[start : start + step], width)
            end = self._write(block, width, out, end, is_difference=base is not None)
        return end

    def decode(self, data: Bytes, width: int, block_bytes: int, base: Bytes | None, out: Bytes) -> None:
        at = 0
        for start in range(0, len(out), block_bytes):
            at = self._read(data, at, width, block := out[start : start + block_bytes])
            if base is not None:
                self._add(block, base[start : start + block_bytes], width)
        if at != len(data):
            raise IntegrityError("the chunk has bytes left over")

    def difference_share(self, raw: Bytes, width: int, base: Bytes) -> float:
        """From a sample, the chunk's size as a difference over its size alone."""
        if len(raw) > _SAMPLE_WINDOWS * _WINDOW_BYTES:
            stride = len(raw) // _SAMPLE_WINDOWS // width * width
            raw, base = (
                each[: stride * _SAMPLE_WINDOWS].reshape(-1, stride)[:, :_WINDOW_BYTES].flatten()
                for each in (raw, base)
            )
        out = np.empty(len(raw) + 8 * _WORD.size, np.uint8)
        return (HEADER_BYTES + self.encode(raw, width, base, out)) / (
            HEADER_BYTES + self.encode(raw, width, None, out)
        )

    def _subtract(self, block: Bytes, base: Bytes, width: int) -> Bytes:
        change, sign = (buffer[: len(block)].view(f"i{width}") for buffer in (self._block, self._spread))
        np.subtract(block.view(f"i{width}"), base.view(f"i{width}"), out=change)
        # Zigzag: small changes of either sign become small numbers, whose upper planes are zero.
        np.right_shift(change, 8 * width - 1, out=sign)
        np.add(change, change, out=change)
        np.bitwise_xor(change, sign, out=change)
        return self._block[: len(block)]

    def _add(self, block: Bytes, base: Bytes, width: int) -> None:
        change, sign = block.view(f"u{width}"), self._spread[: len(block)].view(f"u{width}")
        np.bitwise_and(change, 1, out=sign)
        np.negative(sign, out=sign)
        np.right_shift(change, 1, out=change)
        np.bitwise_xor(change, sign, out=change)
        np.add(change, base.view(f"u{width}"), out=change)

    def _write(self, block: Bytes, width: int, out: Bytes, at: int, is_difference: bool) -> int:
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

    def _read(self, data: Bytes, at: int, width: int, block: Bytes) -> int:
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

    def _take(self, block: Bytes, position: int, width: int) -> Bytes:
        if width == 1:
            return block
        plane = self._plane[: len(block) // width]
        # Narrowing a shifted view is vectorised and a strided copy is not: three times the speed.
        np.copyto(plane[:-1], block[position : position - width].view(f"u{width}"), casting="unsafe")
        plane[-1] = block[position - width]
        return plane

    def _read_plane(self, data: Bytes, at: int, count: int) -> tuple[Bytes, int]:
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

    def _read_stream(self, data: Bytes, at: int, size: int) -> tuple[Bytes, int]:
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


def _pair_up(plane: Bytes) -> tuple[Bytes, Bytes] | None:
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


def _write_stream(stream: Bytes, compressor: zstandard.ZstdCompressor, out: memoryview, at: int) -> int:
    packed = compressor.compress(stream.data)
    stored = packed if len(packed) < len(stream) else stream.data
    _WORD.pack_into(out, at, len(stored))
    at += _WORD.size
    out[at : at + len(stored)] = stored
    return at + len(stored)


def _word(data: Bytes, at: int) -> int:
    return int.from_bytes(data[at : at + _WORD.size].tobytes(), "little")
