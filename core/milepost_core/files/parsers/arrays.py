"""NumPy arrays, from their dtype as NumPy spells it and their bytes."""

import contextlib
import itertools
import operator
import re
from typing import Any

import numpy as np

from milepost_core.files.parsers import byte_order, views
from milepost_core.files.parsers.limits import MAX_ELEMENT_BYTES, checked_shape
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Source
from milepost_core.format.dtypes import layout_of, name_in_table
from milepost_core.format.tree import Node

# np.dtype() takes far more than this, and warns of some of it.
_SIMPLE = re.compile(r"[<>|=]?([biufcSUV][1-9]\d{0,6}|[Mm]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)", re.ASCII)


def simple_dtype(spelled: str) -> np.dtype[Any] | None:
    """None for a type that has no stored name, such as Python objects."""
    try:
        dtype = np.dtype(spelled) if _SIMPLE.fullmatch(spelled) else None
    except (TypeError, ValueError):
        return None
    return dtype if dtype is not None and is_portable(dtype) else None


def is_portable(dtype: np.dtype[Any]) -> bool:
    with contextlib.suppress(ValueError):
        has_zero_unit = re.search(r"'[Mm]8\[0", repr([layout_of(dtype)]))  # NumPy would divide by it
        return not has_zero_unit and dtype.subdtype is None and dtype.itemsize <= MAX_ELEMENT_BYTES
    return False


def add_array(table: Table, region: Source, dtype: np.dtype[Any], sizes: Any, fortran: bool) -> Node:
    """The array that begins the region."""
    shape, layout = checked_shape(sizes), layout_of(dtype)
    name = name_in_table(layout)
    fastest_first = shape if fortran else shape[::-1]
    steps = tuple(itertools.accumulate(fastest_first, operator.mul, initial=1))[:-1]
    found = views.strided(region, name, shape, 0, steps if fortran else steps[::-1], table.data)
    if isinstance(layout, str):
        return table.add(found)
    return table.add(byte_order.byte_swapped(found) if "big_endian" in layout else found, layout=layout)
