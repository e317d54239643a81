"""Tensors in files that were written on a big-endian machine."""

import dataclasses

import numpy as np

from milepost_core.files.contents import Found
from milepost_core.format import dtypes


def byte_swapped(found: Found) -> Found:
    width = dtypes.swap_width(found.dtype)
    if width == 1:
        return found

    def read(offset: int, out: memoryview) -> None:
        found.read(offset, out)
        np.frombuffer(out, dtypes.bits_dtype(width)).byteswap(inplace=True)

    return dataclasses.replace(found, read=read, offset=None)
