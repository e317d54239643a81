"""What differs between two checkpoints."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from milepost_core.engine import value_diff
from milepost_core.engine.tensors import Write
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box, spanning
from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import tensor_indexes

# A manifest, and a function that writes these boxes of the tensors at these indexes to these sinks.
Side: TypeAlias = tuple[Manifest, Callable[[Mapping[tuple[int, Box], Write]], None]]

_BATCH_BYTES = 32 << 20
_ELEMENTS_AT_A_TIME = 1 << 18


@dataclass(frozen=True)
class Distance:
    """How far a tensor moved: the L2 norm of the change, and the largest change of any element."""

    l2: float
    max_abs: float


@dataclass(frozen=True)
class Diff:
    """Tensor names, by what became of them. A new dtype counts as a change."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    # Of checkpoints made from files: the names that only one has, or that hold other bytes.
    files: list[str] = field(default_factory=list)
    # On request, for each changed tensor that holds numbers.
    distances: dict[str, Distance] = field(default_factory=dict)
    # The dtype before and after, of each changed or reshaped tensor that has a new one.
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    # Each plain value that differs, as text before and after; None where that checkpoint lacks it.
    values: dict[str, value_diff.Change] = field(default_factory=dict)


def compare(before: Side, after: Side, distances: bool) -> Diff:
    """Without `distances`, the manifests alone decide."""
    old, new = tensor_indexes(before[0].tree), tensor_indexes(after[0].tree)
    if before[0].files and after[0].files:
        # A tensor of `model-8.mpk` follows that of `model-7.mpk`, and goes by its new name.
        heirs = {
            after[0].tensors[index].slot: name for name, index in reversed(new.items()) if name not in old
        }
        old = {
            (name if name in new else heirs.pop(before[0].tensors[i].slot, name)): i
            for name, i in old.items()
        }
    old_files, new_files = _file_prints(before[0]), _file_prints(after[0])
    diff = Diff(
        files=[name for name in old_files | new_files if old_files.get(name) != new_files.get(name)],
        added=[name for name in new if name not in old],
        removed=[name for name in old if name not in new],
        values=value_diff.compare(before[0], after[0]),
    )
    pairs = {}
    for name in filter(old.__contains__, new):
        a, b = before[0].tensors[old[name]], after[0].tensors[new[name]]
        if a.dtype != b.dtype:
            diff.dtypes[name] = (a.dtype, b.dtype)
        if a.shape != b.shape:
            diff.reshaped.append(name)
        elif (a.dtype, a.fingerprint) == (b.dtype, b.fingerprint):
            diff.unchanged.append(name)
        else:
            diff.changed.append(name)
            if distances and dtypes.is_numeric(a.dtype) and dtypes.is_numeric(b.dtype):
                pairs[name] = (old[name], new[name])
    squares, largest = dict.fromkeys(pairs, 0.0), dict.fromkeys(pairs, 0.0)
    for batch in _batches(pairs, before[0], after[0]):
        olds, news = (
            _fetch(side, {(pairs[name][i], box) for name, box in batch})
            for i, side in enumerate((before, after))
        )
        for name, box in batch:
            more, most = _change(olds[pairs[name][0], box], news[pairs[name][1], box])
            squares[name], largest[name] = squares[name] + more, float(np.maximum(largest[name], most))
        del olds, news
    diff.distances.update({name: Distance(math.sqrt(squares[name]), largest[name]) for name in pairs})
    return diff


def _file_prints(manifest: Manifest) -> dict[str, list[tuple[str, int, int]]]:
    return {
        member.name: [
            (manifest.tensors[index].fingerprint, at, length) for index, at, length in member.pieces
        ]
        for member in (manifest.files.members if manifest.files else [])
    }


def _batches(
    pairs: dict[str, tuple[int, int]], old: Manifest, new: Manifest
) -> Iterator[list[tuple[str, Box]]]:
    """A large tensor comes in several boxes, so that memory does not grow with it."""
    batch: list[tuple[str, Box]] = []
    size = 0
    for name, (a, b) in pairs.items():
        shape, width = (
            old.tensors[a].shape,
            max(dtypes.itemsize(t.dtype) for t in (old.tensors[a], new.tensors[b])),
        )
        count, step = math.prod(shape), _BATCH_BYTES // width
        for start in range(0, count, step):
            for box in spanning(shape, start, min(start + step, count)) if shape else [Box((), ())]:
                if batch and size + box.size * width > _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
                batch.append((name, box))
                size += box.size * width
    if batch:
        yield batch


def _fetch(side: Side, boxes: set[tuple[int, Box]]) -> dict[tuple[int, Box], NDArray[Any]]:
    manifest, read = side
    arrays = {(i, box): np.empty(box.size, dtypes.numpy_dtype(manifest.tensors[i].dtype)) for i, box in boxes}
    read({place: _sink(array) for place, array in arrays.items()})
    return arrays


def _sink(array: NDArray[Any]) -> Write:
    def write(offset: int, data: memoryview) -> None:
        array.view(np.uint8)[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    return write


def _change(a: NDArray[Any], b: NDArray[Any]) -> tuple[float, float]:
    """The sum of the squared changes, and the largest change."""
    wide = np.complex128 if "complex" in a.dtype.name + b.dtype.name else np.float64
    squares = largest = np.float64(0)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), _ELEMENTS_AT_A_TIME):
            x, y = (array[start : start + _ELEMENTS_AT_A_TIME].astype(wide) for array in (a, b))
            # An infinity or a NaN that has stayed as it was, as in a mask, has not moved.
            change = np.where((x == y) | ((x != x) & (y != y)), 0, np.abs(y - x))
            squares, largest = squares + np.square(change).sum(), np.maximum(largest, change.max())
    return float(squares), float(largest)
