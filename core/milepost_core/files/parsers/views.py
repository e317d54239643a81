"""Tensors whose bytes have to be gathered from a strided layout, or changed, as they are read."""

import dataclasses
import itertools
import math
import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from milepost_core.files.contents import Found
from milepost_core.files.parsers.limits import Allowance
from milepost_core.files.parsers.table import whole
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes
from milepost_core.format.boxes import spanning

_WINDOW_BYTES = 4 << 20
# Reading across a gap of this size costs about as much as one more read.
_GAP_BYTES = 8 << 10
# Bytes that are only passed over cost far less than bytes that are hashed and stored.
_SKIM_DISCOUNT = 16

# Each dimension's length, and its stride in bytes.
Axes: TypeAlias = list[tuple[int, int]]


def strided(
    region: Source, dtype: str, shape: tuple[int, ...], start: int, strides: tuple[int, ...], work: Allowance
) -> Found:
    """A view of a region, with `start` and `strides` in elements."""
    width = dtypes.itemsize(dtype)
    if len(strides) != len(shape):
        raise Malformed("a tensor's strides do not match its shape")
    if 0 in shape:
        return whole(region.part(0, 0), dtype, shape)
    axes = _merged([(length, stride * width) for length, stride in zip(shape, strides, strict=True)])
    region = region.part(start * width, _extent(axes, width))
    if not axes or axes == [(math.prod(shape), width)]:
        return whole(region, dtype, shape)
    tile = _tile(axes, width)
    reads = math.prod(-(-length // part) for (length, _), (part, _) in zip(axes, tile, strict=True))
    work.spend(reads * max(_extent(tile, width), _GAP_BYTES) // _SKIM_DISCOUNT)
    lengths, steps = zip(*axes, strict=True)

    def read(offset: int, out: memoryview) -> None:
        elements = np.frombuffer(out, dtypes.bits_dtype(width))
        first, done = offset // width, 0
        for box in spanning(lengths, first, first + len(elements)):
            at, part = sum(map(operator.mul, box.offset, steps)), elements[done : done + box.size]
            _gather(region, at, list(zip(box.shape, steps, strict=True)), part.reshape(box.shape))
            done += box.size

    return Found(dtype, shape, read, None)


def negated(found: Found, *, imaginary_only: bool = False) -> Found:
    width, is_integer = dtypes.codec_width(found.dtype), "int" in found.dtype
    if imaginary_only and "complex" not in found.dtype:
        return found
    if width == 1 and not is_integer:
        raise Malformed(f"a tensor of {found.dtype} is marked as negated")

    def read(offset: int, out: memoryview) -> None:
        found.read(offset, out)
        numbers = np.frombuffer(out, dtypes.bits_dtype(width))
        if is_integer:
            np.negative(numbers, out=numbers)
        else:
            chosen = numbers[1::2] if imaginary_only else numbers
            chosen ^= numbers.dtype.type(1 << (8 * width - 1))

    return dataclasses.replace(found, read=read, offset=None)


def _merged(axes: Axes) -> Axes:
    """The same elements in the same order, in as few dimensions as possible."""
    merged: Axes = []
    for length, stride in axes:
        if merged and merged[-1][1] == length * stride:
            merged[-1] = (merged[-1][0] * length, stride)
        elif length > 1:
            merged.append((length, stride))
    return merged


def _extent(axes: Axes, width: int) -> int:
    return width + sum((length - 1) * stride for length, stride in axes)


def _tile(axes: Axes, width: int) -> Axes:
    """The largest box that is worth fetching with one read."""
    tile, extent = list(axes), width
    for index in sorted(range(len(axes)), key=lambda index: axes[index][1]):
        length, stride = axes[index]
        if stride > extent + _GAP_BYTES:
            length = 1
        elif stride:
            length = min(length, 1 + (_WINDOW_BYTES - extent) // stride)
        tile[index] = (length, stride)
        extent += (length - 1) * stride
    return tile


def _gather(source: Source, at: int, box: Axes, out: NDArray[Any]) -> None:
    tile = _tile(box, out.itemsize)
    window = memoryview(bytearray(_extent(tile, out.itemsize)))
    strides = [stride for _, stride in box]
    tiled = np.ndarray([length for length, _ in tile], out.dtype, window, strides=strides)
    cuts = [range(0, length, part) for (length, _), (part, _) in zip(box, tile, strict=True)]
    for corner in itertools.product(*cuts):
        target = out[tuple(slice(i, i + part) for i, part in zip(corner, tiled.shape, strict=True))]
        start = at + sum(i * stride for i, stride in zip(corner, strides, strict=True))
        source.read_into(start, window[: source.size - start])
        target[...] = tiled if target.shape == tiled.shape else tiled[tuple(map(slice, target.shape))]
