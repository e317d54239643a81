"""A series as an array of rows, each a step and its values, in order of step."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from milepost_core.protocol import wire

Points: TypeAlias = NDArray[np.void]

FIELDS = ("grad_norm", "grad_norm_clipped", "loss")
NORM, CLIPPED, LOSS = range(3)
STEP_ROW = np.dtype([("step", "<i8"), ("values", "<f8", (len(FIELDS),))])
METRIC_ROW = np.dtype([("step", "<i8"), ("values", "<f8", (1,))])

# A value that was not given is a NaN with a payload. No logged number has one, having come as text.
_ABSENT_BITS = 0x7FF8_0000_0000_0001
ABSENT: float = struct.unpack("<d", _ABSENT_BITS.to_bytes(8, "little"))[0]


def build(row: np.dtype[np.void], steps: Sequence[int], values: Sequence[Any]) -> Points:
    points = np.empty(len(steps), row)
    points["step"] = steps
    points["values"] = np.array(values, np.float64).reshape(points["values"].shape)
    return points


def given(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    present: NDArray[np.bool_] = values.view(np.uint64) != _ABSENT_BITS
    return present


def column(points: Points, index: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The steps that have a value in this column, and those values."""
    values = points["values"][:, index]
    present = given(values)
    return points["step"][present], values[present]


def in_order(points: Points) -> Points:
    """Sorted by step, keeping the last of any rows that share one."""
    steps = points["step"]
    if (steps[1:] > steps[:-1]).all():
        return points
    points = points[np.argsort(steps, kind="stable")]
    unique: Points = points[np.append(points["step"][1:] != points["step"][:-1], True)]
    return unique


def to_dicts(points: Points, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each row as JSON has it."""
    values = points["values"]
    rows = values.tolist()
    for row, index in np.argwhere(~np.isfinite(values)).tolist():
        rows[row][index] = wire.number(rows[row][index])
    for row, index in np.argwhere(~given(values)).tolist():
        rows[row][index] = None
    keys = ("step", *names)
    return (
        dict(zip(keys, (step, *row), strict=True))
        for step, row in zip(points["step"].tolist(), rows, strict=True)
    )
