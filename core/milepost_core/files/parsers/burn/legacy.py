"""Old Burn records, which write a tensor number by number. Its type comes later, so it waits on disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost_core.files.contents import Found
from milepost_core.files.parsers.burn.dtype_names import rust_dtype
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import whole
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes

# The fields of a Burn tensor that may be such a list.
FIELDS = ("value", "bytes")


class NumberList:
    def __init__(self, spill: Spill) -> None:
        self.count = 0
        # NumPy's letters for what it holds: "b", "i" or "f".
        self.kinds: set[str] = set()
        self._low = self._high = 0
        self._spill = spill
        self._batches: list[tuple[np.dtype[Any], Source]] = []

    def add_values(self, values: list[Any]) -> None:
        types = set(map(type, values))
        if types == {bool}:
            self.add(np.array(values, bool))
        elif types == {int}:
            low, high = min(values), max(values)
            self._low, self._high = min(self._low, low), max(self._high, high)
            if self._low < 0 and self._high >= 2**63:
                raise Malformed("a tensor's integers fit no one type")
            self.add(np.array(values, np.int64 if low < 0 else np.min_scalar_type(high)))
        elif types and types <= {int, float, type(None)}:  # JSON has null for NaN and the infinities
            self.add(np.array(values, np.float64))
        else:
            raise Malformed("a tensor's values are not all numbers")

    def add(self, batch: NDArray[Any]) -> None:
        self.count += len(batch)
        self.kinds.add(batch.dtype.kind.replace("u", "i"))
        self._batches.append((batch.dtype, self._spill.keep([batch.tobytes()])))

    def fits(self, dtype: str) -> bool:
        """Whether it holds only integers, all of this type."""
        limits = np.iinfo(dtype)
        return self.kinds <= {"i"} and limits.min <= self._low and self._high <= limits.max

    def batches(self) -> Iterator[NDArray[Any]]:
        for dtype, region in self._batches:
            yield np.frombuffer(region.head(region.size), dtype)

    def stored_as(self, dtype: np.dtype[Any]) -> Source:
        with np.errstate(all="ignore"):
            return self._spill.keep(batch.astype(dtype).tobytes() for batch in self.batches())


def tensor(numbers: NumberList, shape: list[Any], metadata: dict[Any, Any]) -> Found:
    """A tensor from before Burn 0.14."""
    dtype, held_as = _types(numbers, *(rust_dtype(metadata.get(name)) or "" for name in ("float", "int")))
    return whole(numbers.stored_as(dtypes.numpy_dtype(held_as)), dtype, shape)


def _types(numbers: NumberList, float_type: str, int_type: str) -> tuple[str, str]:
    """A tensor's type, which the older layout does not name, and the type to cast its numbers to."""
    if numbers.kinds == {"b"}:
        return "bool", "bool"
    if not dtypes.is_float(float_type):
        raise Malformed("its metadata names no known float type")
    if numbers.kinds != {"i"}:
        return float_type, float_type
    # Half-precision floats are written as their bits, so such integers cannot be told from them.
    if dtypes.itemsize(float_type) == 2 and numbers.fits("uint16"):
        return float_type, "uint16"
    dtype = next(each for each in (int_type, "int64", "uint64") if "int" in each and numbers.fits(each))
    return dtype, dtype
