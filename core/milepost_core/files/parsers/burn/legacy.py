"""A tensor that was written out number by number. Its type comes later in the file, so it waits on disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost_core.files.parsers.regions import Region, Spill
from milepost_core.files.source import Malformed

# The fields of a Burn tensor that may be such a list.
FIELDS = ("value", "bytes")


class NumberList:
    def __init__(self, spill: Spill) -> None:
        self.count = 0
        # NumPy's letters for what it holds: "b", "i" or "f".
        self.kinds: set[str] = set()
        self._low = self._high = 0
        self._spill = spill
        self._batches: list[tuple[np.dtype[Any], Region]] = []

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

    def stored_as(self, dtype: np.dtype[Any]) -> Region:
        with np.errstate(all="ignore"):
            return self._spill.keep(batch.astype(dtype).tobytes() for batch in self.batches())
