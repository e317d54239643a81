"""The C library that codes chunk format 2, if it was built. Its calls do not hold the GIL."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from milepost_core.format.chunk import Bytes

# In the order of codec.h.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
LIBRARY = Path(__file__).with_name("libmilepost.so")

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _Chunk(ctypes.Structure):
    _fields_ = (
        ("raw", _POINTER),
        ("base", _POINTER),
        *((name, _SIZE) for name in ("size", "width", "mantissa_bits", "columns", "phase")),
    )


@functools.cache
def _library(path: Path) -> ctypes.CDLL:
    library, chunk = ctypes.CDLL(str(path)), ctypes.POINTER(_Chunk)
    library.mp_encode.argtypes = library.mp_decode.argtypes = (ctypes.c_int, chunk, _POINTER, _SIZE, _POINTER)
    library.mp_difference_share.argtypes = (chunk, _POINTER)
    library.mp_encode.restype = library.mp_scratch_bytes.restype = _SIZE
    library.mp_difference_share.restype = ctypes.c_float
    return library


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that can be used here, the fastest last. There are none without the library."""
    try:
        return INSTRUCTION_SETS[: _library(LIBRARY).mp_best_isa() + 1]
    except OSError:
        return ()


class Native:
    """It has scratch memory of its own, so one thread should use it at a time."""

    def __init__(self, instruction_set: str) -> None:
        self._library, self._isa = _library(LIBRARY), instruction_sets().index(instruction_set)
        self._memory = np.empty(self._library.mp_scratch_bytes(), np.uint8)
        self._scratch = _address(self._memory)

    def encode(self, raw: Bytes, width: int, base: Bytes | None, out: Bytes, *hints: int) -> int:
        """Returns the bytes written. The hints are the last fields of `mp_chunk`."""
        chunk = _chunk(raw, width, base, *hints)
        size: int = self._library.mp_encode(self._isa, chunk, _address(out), len(out), self._scratch)
        if len(raw) and not size:
            raise ValueError(f"{len(raw)} bytes of {width}-byte floats cannot be encoded into {len(out)}")
        return size

    def decode(self, data: Bytes, width: int, base: Bytes | None, out: Bytes) -> bool:
        """Fill `out`, and say whether the data was well formed."""
        chunk = _chunk(out, width, base)
        return bool(self._library.mp_decode(self._isa, chunk, _address(data), len(data), self._scratch))

    def difference_share(self, raw: Bytes, width: int, base: Bytes) -> float:
        return float(self._library.mp_difference_share(_chunk(raw, width, base), self._scratch))


def _chunk(raw: Bytes, width: int, base: Bytes | None, *hints: int) -> _Chunk:
    if base is not None and len(base) != len(raw):
        raise ValueError("the base must be as long as the chunk")
    return _Chunk(_address(raw), None if base is None else _address(base), len(raw), width, *hints)


def _address(data: Bytes) -> int:
    if data.dtype != np.uint8 or not data.flags.c_contiguous:
        raise ValueError("the library takes contiguous bytes")
    return data.ctypes.data
