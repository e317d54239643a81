"""The header of a stored chunk, and the digest that names it."""

import struct
from dataclasses import dataclass
from typing import TypeAlias

import blake3
import numpy as np
from numpy.typing import NDArray

from milepost_core.protocol.errors import IntegrityError

PLANE_BYTES = 128 << 10  # zstd's own block size; a block's planes stay in the L2 cache
Bytes: TypeAlias = NDArray[np.uint8]

MAX_CHUNK_BYTES = 128 << 20

_MAGIC = b"MPCK"
_VERSION = 1
_HEADER = struct.Struct("<4sBBHII32s32s")
HEADER_BYTES = _HEADER.size
_IS_DIFFERENCE = 1


def digest_of(data: Bytes | bytes | memoryview) -> str:
    return blake3.blake3(memoryview(data)).hexdigest()  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Header:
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
        if version != _VERSION or flags & ~_IS_DIFFERENCE:
            raise IntegrityError(f"the chunk is damaged, or its format ({version}) needs a newer Milepost")
        if (
            width not in (1, 2, 4, 8)
            or not 0 < block <= width * PLANE_BYTES
            or block % width
            or size % width
            or size > MAX_CHUNK_BYTES
        ):
            raise IntegrityError("the chunk's header is damaged")
        return cls(digest.hex(), size, width, block, base.hex() if flags & _IS_DIFFERENCE else None)

    def pack_into(self, out: Bytes) -> int:
        """Write the header to the start of `out`, and return its length."""
        flags, digests = (
            _IS_DIFFERENCE if self.base else 0,
            map(bytes.fromhex, (self.digest, self.base or "")),
        )
        _HEADER.pack_into(
            out.data, 0, _MAGIC, _VERSION, self.width, flags, self.block_bytes, self.size, *digests
        )
        return HEADER_BYTES
