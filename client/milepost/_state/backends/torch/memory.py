"""Large pages for fresh memory. NumPy asks for them itself; torch does not."""

import contextlib
import ctypes
import logging
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from milepost_core.engine.buffers import Buffer, Workbench
from milepost_core.format.chunk import CHUNK_BYTES, Bytes

_HUGE_PAGE_BYTES = 2 << 20
_LIBC = ctypes.CDLL(None)
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK
_log = logging.getLogger("milepost")


def ask_for_huge_pages(address: int, size: int) -> None:
    """Only a hint. Filling memory a small page at a time costs as much as decoding what goes into it."""
    start = -(-address // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    length = (address + size - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class Pinned:
    """`memory` is pinned while this object lives, and valid for as long as anything refers to it.

    It is not from torch's pinned allocator, which rounds sizes up to a power of two and keeps what is freed.
    """

    def __init__(self, size: int, device: Any) -> None:
        torch, pages = sys.modules["torch"], mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.memory: Bytes = np.frombuffer(pages, np.uint8)
        ask_for_huge_pages(self.memory.ctypes.data, size)
        with contextlib.suppress(OSError):
            # Pinned pages cannot be shared, so each fork of a loader's worker would copy them all.
            pages.madvise(_WIPE_ON_FORK)
        runtime = torch.cuda.cudart()
        with torch.cuda.device(device):
            if status := int(code := runtime.cudaHostRegister(self.memory.ctypes.data, size, _PORTABLE)):
                reason = runtime.cudaGetErrorString(code)
                _log.warning(
                    "milepost: cannot pin %d bytes (%d: %s), so saves stall longer", size, status, reason
                )
                # CUDA keeps the error for the next kernel to report, which must not be one of the user's.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)
                return
        weakref.finalize(self, _unpin, torch, self.memory, device, os.getpid()).atexit = False


class PinnedWorkbench(Workbench):
    """Its chunks are decoded into memory that the device can copy from directly."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._pinned = Pinned(CHUNK_BYTES, device)
        self.raw = Buffer(CHUNK_BYTES, self._pinned.memory)


def _unpin(torch: Any, memory: Bytes, device: Any, owner: int) -> None:
    if os.getpid() == owner:  # a forked child may not call CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
