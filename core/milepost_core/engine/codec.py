"""One chunk as one stored object, encoded alone or as a difference. docs/format.md has the layouts."""

import functools
import os
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import zstandard

from milepost_core.engine import native, rans
from milepost_core.engine.planes import Planes
from milepost_core.format.chunk import (
    BLOCK_ELEMENTS,
    FORMATS,
    HEADER_BYTES,
    MAX_CHUNK_BYTES,
    PLANE_BYTES,
    Bytes,
    Header,
    digest_of,
)
from milepost_core.protocol.errors import IntegrityError, InvalidRequest

MAX_DIFFERENCE_SHARE = 0.75
NUMPY = "numpy"
# The others write format 1, which they encode faster. docs/performance.md has the figures.
WRITES_FORMAT_2 = ("avx512", "avx2")
# In a smaller chunk, the tables and states of format 2 would cost more than it saves.
_FORMAT_2_ELEMENTS = 1 << 16
_WINDOW_ELEMENTS = 4096


def implementation() -> str:
    """The C library's fastest instruction set, or NumPy, unless MILEPOST_CODEC names another."""
    usable = (NUMPY, *native.instruction_sets())
    if (wanted := os.environ.get("MILEPOST_CODEC", "").strip().lower() or usable[-1]) not in usable:
        raise InvalidRequest(f"MILEPOST_CODEC must be {' or '.join(usable)} on this machine, not {wanted!r}")
    return wanted


def describe() -> str:
    if (chosen := implementation()) != NUMPY:
        return f"C ({chosen}), writes format {2 if chosen in WRITES_FORMAT_2 else 1}"
    advice = "" if native.instruction_sets() else "; install it again with a C compiler for faster loads"
    return f"NumPy, writes format 1{advice}"


def encoded_bound(size: int) -> int:
    """The most bytes that a chunk of this size can take as an object."""
    return HEADER_BYTES + size + size // 50 + 8192


@dataclass(frozen=True, slots=True)
class Elements:
    """What the encoder is told of a chunk's bytes. The rest beside `width` can only change their size."""

    width: int = 1
    # It is 0 unless they are floats.
    mantissa_bits: int = 0
    # The length of the tensor's rows, or 0, and the column of the first element.
    columns: int = 0
    phase: int = 0


@dataclass(frozen=True, slots=True)
class Base:
    """A chunk's raw bytes, known to match its digest."""

    digest: str
    raw: Bytes


class Codec:
    """Encodes and decodes with scratch space of its own, so one thread should use it at a time."""

    def __init__(self) -> None:
        self._implementation = implementation()

    def encode(
        self,
        raw: Bytes,
        digest: str,
        elements: Elements,
        out: Bytes,
        base: Base | None = None,
        formats: Collection[int] = FORMATS,
    ) -> Bytes:
        """Write the object to the start of `out`, which holds `encoded_bound` bytes, and return that part."""
        width, body = elements.width, out[HEADER_BYTES:]
        if len(raw) > MAX_CHUNK_BYTES or len(raw) % width:
            raise ValueError(f"{len(raw)} bytes are not a chunk of {width}-byte elements")
        old = _fitted(base.raw, len(raw)) if base else None
        if self._suits_format_2(raw, elements, formats) and (base or not _is_regular(raw, width)):
            version, block, hints = (
                2,
                BLOCK_ELEMENTS,
                (elements.mantissa_bits, elements.columns, elements.phase),
            )
            size = self._native.encode(raw, width, old, body, *hints)
        else:
            version, block, size = 1, PLANE_BYTES, self._planes.encode(raw, width, old, body)
        Header(version, digest, len(raw), width, block * width, base.digest if base else None).pack_into(out)
        return out[: HEADER_BYTES + size]

    def difference_pays(self, raw: Bytes, elements: Elements, base: Base) -> bool:
        """Whether, judging from a sample, a difference saves enough to be worth reading two objects."""
        is_native = self._suits_format_2(raw, elements, FORMATS) and not _is_regular(raw, elements.width)
        coder = self._native if is_native else self._planes
        return (
            coder.difference_share(raw, elements.width, _fitted(base.raw, len(raw))) <= MAX_DIFFERENCE_SHARE
        )

    def decode(self, data: Bytes, out: Bytes, base: Bytes | None = None) -> Bytes:
        """Decode an object into the start of `out`, check it against its digest, and return that part."""
        header = Header.parse(data)
        if header.size > len(out) or (header.base is None) != (base is None):
            raise IntegrityError("the chunk is not the one that was expected")
        raw, body = out[: header.size], data[HEADER_BYTES:]
        base = None if base is None else _fitted(base, header.size)
        if header.version == 1:
            self._planes.decode(body, header.width, header.block_bytes, base, raw)
        elif self._implementation == NUMPY:
            rans.decode(body, header.width, base, raw)
        elif not self._native.decode(body, header.width, base, raw):
            raise IntegrityError("the chunk is cut short or damaged")
        if digest_of(raw) != header.digest:
            raise IntegrityError("the chunk does not match its digest")
        return raw

    @functools.cached_property
    def _planes(self) -> Planes:
        return Planes()

    @functools.cached_property
    def _native(self) -> native.Native:
        return native.Native(self._implementation)

    def _suits_format_2(self, raw: Bytes, elements: Elements, formats: Collection[int]) -> bool:
        is_large = len(raw) >= _FORMAT_2_ELEMENTS * elements.width
        return (
            2 in formats
            and self._implementation in WRITES_FORMAT_2
            and is_large
            and elements.mantissa_bits > 0
        )


def _is_regular(raw: Bytes, width: int) -> bool:
    """Whether the floats repeat themselves, as in a mask or a ramp. Only zstd can make use of that."""
    start = (len(raw) // width - _WINDOW_ELEMENTS) // 2 * width
    planes = raw[start : start + _WINDOW_ELEMENTS * width].reshape(-1, width).T.tobytes()
    return planes.count(0) < len(planes) and len(zstandard.compress(planes, 1)) < len(planes) // 8


def _fitted(base: Bytes, size: int) -> Bytes:
    """A base may be shorter than its difference; it then counts as followed by zeros."""
    return base[:size] if len(base) >= size else np.pad(base, (0, size - len(base)))
