"""One chunk as one stored object, encoded alone or as a difference. docs/format.md has the layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost_core.engine.planes import PLANE_OVERHEAD, Planes
from milepost_core.format.chunk import HEADER_BYTES, MAX_CHUNK_BYTES, PLANE_BYTES, Bytes, Header, digest_of
from milepost_core.protocol.errors import IntegrityError

MAX_DIFFERENCE_SHARE = 0.75
_SAMPLE_WINDOWS, _WINDOW_BYTES = 32, 4096


def encoded_bound(size: int) -> int:
    """The most bytes that a chunk of this size can take as an object."""
    return HEADER_BYTES + size + PLANE_OVERHEAD * (size // PLANE_BYTES + 8)


@dataclass(frozen=True, slots=True)
class Base:
    """A chunk's raw bytes, known to match its digest."""

    digest: str
    raw: Bytes


class Codec:
    """Encodes and decodes with scratch space of its own, so one thread should use it at a time."""

    def __init__(self) -> None:
        self._planes = Planes()
        self._block, self._spare, self._padded = np.empty((3, 8 * PLANE_BYTES), np.uint8)

    def encode(self, raw: Bytes, digest: str, width: int, out: Bytes, base: Base | None = None) -> Bytes:
        """Write the object to the start of `out`, which holds `encoded_bound` bytes, and return that part."""
        if len(raw) > MAX_CHUNK_BYTES or len(raw) % width:
            raise ValueError(f"{len(raw)} bytes are not a chunk of {width}-byte elements")
        block_bytes = width * PLANE_BYTES
        end = Header(digest, len(raw), width, block_bytes, base.digest if base else None).pack_into(out)
        for start in range(0, len(raw), block_bytes):
            block = raw[start : start + block_bytes]
            if base:
                block = self._subtract(block, self._part_of(base.raw, start, len(block)), width)
            end = self._planes.write(block, width, out, end, is_difference=base is not None)
        return out[:end]

    def difference_pays(self, raw: Bytes, width: int, base: Base) -> bool:
        """Whether, judging from a sample, a difference saves enough to be worth reading two objects."""
        if len(raw) > _SAMPLE_WINDOWS * _WINDOW_BYTES:
            stride = len(raw) // _SAMPLE_WINDOWS // width * width
            starts = range(0, stride * _SAMPLE_WINDOWS, stride)
            raw = np.concatenate([raw[at : at + _WINDOW_BYTES] for at in starts])
            windows = [self._part_of(base.raw, at, _WINDOW_BYTES).copy() for at in starts]
            base = Base(base.digest, np.concatenate(windows))
        out = np.empty(encoded_bound(len(raw)), np.uint8)
        alone = len(self.encode(raw, base.digest, width, out))
        return len(self.encode(raw, base.digest, width, out, base)) <= MAX_DIFFERENCE_SHARE * alone

    def decode(self, data: Bytes, out: Bytes, base: Bytes | None = None) -> Bytes:
        """Decode an object into the start of `out`, check it against its digest, and return that part."""
        header = Header.parse(data)
        if header.size > len(out) or (header.base is None) != (base is None):
            raise IntegrityError("the chunk is not the one that was expected")
        raw, width, at = out[: header.size], header.width, HEADER_BYTES
        for start in range(0, header.size, header.block_bytes):
            block = raw[start : start + header.block_bytes]
            at = self._planes.read(data, at, width, block)
            if base is not None:
                self._add(block, self._part_of(base, start, len(block)), width)
        if at != len(data) or digest_of(raw) != header.digest:
            raise IntegrityError("the chunk does not match its digest")
        return raw

    def _part_of(self, base: Bytes, start: int, size: int) -> Bytes:
        """A base may be shorter than its difference; it then counts as followed by zeros."""
        part = base[start : start + size]
        if len(part) == size:
            return part
        self._padded[: len(part)] = part
        self._padded[len(part) : size] = 0
        return self._padded[:size]

    def _subtract(self, block: Bytes, base: Bytes, width: int) -> Bytes:
        change, sign = (_signed(buffer[: len(block)], width) for buffer in (self._block, self._spare))
        np.subtract(_signed(block, width), _signed(base, width), out=change)
        # Zigzag: small changes of either sign become small numbers, whose upper planes are zero.
        np.right_shift(change, 8 * width - 1, out=sign)
        np.add(change, change, out=change)
        np.bitwise_xor(change, sign, out=change)
        return self._block[: len(block)]

    def _add(self, block: Bytes, base: Bytes, width: int) -> None:
        change, sign = block.view(f"u{width}"), self._spare[: len(block)].view(f"u{width}")
        np.bitwise_and(change, 1, out=sign)
        np.negative(sign, out=sign)
        np.right_shift(change, 1, out=change)
        np.bitwise_xor(change, sign, out=change)
        np.add(change, base.view(f"u{width}"), out=change)


def _signed(data: Bytes, width: int) -> NDArray[Any]:
    return data.view(f"i{width}")
