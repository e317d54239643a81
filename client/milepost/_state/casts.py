"""Changing a tensor's element type as its bytes go by, a slab at a time."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost._state.slabs import spans
from milepost_core.engine.tensors import Read, Write
from milepost_core.format import dtypes

_WIDEST = 16  # slabs are counted in elements of this width, so that no temporary outgrows one


def is_number(name: str) -> bool:
    if dtypes.is_opaque(name):
        return False
    return dtypes.is_float(name) or "int" in name or name in ("bool", "complex64", "complex128")


def convert(values: NDArray[Any], target: str) -> NDArray[Any]:
    dtype = dtypes.numpy_dtype(target)
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c" and dtype.kind != "c":
            values = values.real
        if values.dtype.isbuiltin == dtype.isbuiltin == 2:
            values = values.astype(np.float32)  # ml_dtypes lacks casts between some of its own types
        return values.astype(dtype)


@functools.cache
def is_lossless(source: str, target: str) -> bool:
    """Whether the target type holds every value of the source type."""
    if source == target:
        return True
    if not (is_number(source) and is_number(target)):
        return False
    old, new = dtypes.numpy_dtype(source), dtypes.numpy_dtype(target)
    if old.itemsize > 2:
        # NumPy calls int64 to float64 safe, though it rounds past 2**53.
        rounds = old.kind in "iu" and old.itemsize == 8 and new.kind in "fc"
        return new.itemsize > 2 and not rounds and np.can_cast(old, new)
    every = np.arange(2 if source == "bool" else 256**old.itemsize, dtype=f"u{old.itemsize}").view(old)
    return np.array_equal(
        convert(every, "float64"), convert(convert(every, target), "float64"), equal_nan=True
    )


def read_values(read: Read, dtype: str, start: int, stop: int) -> NDArray[Any]:
    values = np.empty(stop - start, dtypes.numpy_dtype(dtype))
    read(start * values.itemsize, values.view(np.uint8).data)
    return values


def cast_reader(read: Read, source: str, target: str) -> Read:
    """Reads as `target` what `read` gives as `source`."""
    dtype = dtypes.numpy_dtype(target)

    def cast(offset: int, buffer: memoryview) -> None:
        out, first = np.frombuffer(buffer, dtype), offset // dtype.itemsize
        for start, stop in spans(0, len(out), _WIDEST):
            out[start:stop] = convert(read_values(read, source, first + start, first + stop), target)

    return cast


def cast_writer(write: Write, source: str, target: str) -> Write:
    """Takes `source` bytes for a `write` that wants `target`."""
    if source == target:
        return write
    dtype, width = dtypes.numpy_dtype(source), dtypes.itemsize(target)

    def cast(offset: int, data: memoryview) -> None:
        values, first = np.frombuffer(data, dtype), offset // dtype.itemsize
        for start, stop in spans(0, len(values), _WIDEST):
            write((first + start) * width, convert(values[start:stop], target).view(np.uint8).data)

    return cast


def find_damage(read: Read, count: int, source: str, target: str) -> str | None:
    """What storing these floats as `target` and casting them back would ruin, beyond rounding."""
    if is_lossless(source, target):
        return None
    nonzero = zeroed = 0
    for start, stop in spans(0, count, _WIDEST):
        before = read_values(read, source, start, stop)
        after = convert(convert(before, target), source)
        with np.errstate(all="ignore"):
            lost = (np.isinf(before) != np.isinf(after)) | (np.isnan(before) != np.isnan(after))
            if lost.any():
                return f"its value {before[lost.argmax()]} overflows {target}"
            held = before != 0
            nonzero += int(np.count_nonzero(held))
            zeroed += int(np.count_nonzero(held & (after == 0)))
    if zeroed * 100 > nonzero:
        return f"{zeroed / nonzero:.1%} of its non-zero values become zero in {target}"
    return None
