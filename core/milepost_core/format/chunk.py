"""The header of a stored chunk, and the digest that names it."""

import struct
from dataclasses import dataclass
from typing import TypeAlias

import blake3
import numpy as np
from numpy.typing import NDArray

from milepost_core.protocol.errors import IntegrityError

PLANE_BYTES = 128 << 10  # zstd's own block size; a block's planes stay in the L2 cache
BLOCK_ELEMENTS = 1 << 20  # in format 2
# The formats that this release reads.
FORMATS = (1, 2)
Bytes: TypeAlias = NDArray[np.uint8]

# What this release cuts tensors into, and the most that a reader takes.
CHUNK_BYTES, MAX_CHUNK_BYTES = 8 << 20, 128 << 20

_MAGIC = b"MPCK"
_HEADER = struct.Struct("<4sBBHII32s32s")
HEADER_BYTES = _HEADER.size
_IS_DIFFERENCE = 1


def digest_of(data: Bytes | bytes | memoryview) -> str:
    return blake3.blake3(memoryview(data)).hexdigest()  # type: ignore[arg-type]


class UnknownFormat(IntegrityError):
    """The object says that it has a format which came after this release."""

    def __init__(self, header: "Header") -> None:
        super().__init__(
            f"chunk {header.digest[:16]} has format {header.version}; upgrade Milepost to read it"
        )
        # Every format keeps the version, the digest and the base where they are.
        self.header = header


@dataclass(frozen=True, slots=True)
class Header:
    version: int
    digest: str
    size: int
    width: int
    block_bytes: int
    base: str | None

    @classmethod
    def parse(cls, data: Bytes) -> "Header":
        if len(data) < _HEADER.size or data[:4].tobytes() != _MAGIC:
            raise IntegrityError("the object is not a chunk")
        _, version, width, flags, block, size, digest, base = _HEADER.unpack_from(data.data)
        header = cls(
            version, digest.hex(), size, width, block, base.hex() if flags & _IS_DIFFERENCE else None
        )
        if version > FORMATS[-1]:
            raise UnknownFormat(header)
        if version == 1:
            is_sound = width in (1, 2, 4, 8) and 0 < block <= width * PLANE_BYTES and not block % width
        else:
            is_sound = version == 2 and width in (2, 4, 8) and block == width * BLOCK_ELEMENTS
        if not is_sound or flags & ~_IS_DIFFERENCE or size % width or size > MAX_CHUNK_BYTES:
            raise IntegrityError("the chunk's header is damaged")
        return header

    def pack_into(self, out: Bytes) -> int:
        """Write the header to the start of `out`, and return its length."""
        flags, digests = (
            _IS_DIFFERENCE if self.base else 0,
            map(bytes.fromhex, (self.digest, self.base or "")),
        )
        _HEADER.pack_into(
            out.data, 0, _MAGIC, self.version, self.width, flags, self.block_bytes, self.size, *digests
        )
        return HEADER_BYTES
