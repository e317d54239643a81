"""NumPy arrays, from their dtype as NumPy spells it and their bytes."""

import itertools
import math
import operator
import re
from typing import Any

import numpy as np

from milepost_core.files.parsers import views
from milepost_core.files.parsers.limits import MAX_ELEMENT_BYTES, checked_shape
from milepost_core.files.parsers.regions import Region
from milepost_core.files.parsers.table import Table
from milepost_core.format import dtypes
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
    if dtype is None or dtype.itemsize > MAX_ELEMENT_BYTES or dtypes.name_of(dtype) is None:
        return None
    return dtype


def described_dtype(description: Any) -> np.dtype[Any] | None:
    """The dtype for an npy header's `descr`, which is a list of fields if it is structured."""
    if not isinstance(description, list):
        return simple_dtype(description) if isinstance(description, str) else None
    fields, size = {}, 0
    for field in description:
        match field:
            case (str(name), inner, *rest) if len(rest) < 2 and name not in fields:
                base, shape = described_dtype(inner), checked_shape(rest[0] if rest else ())
            case _:
                return None
        length = 0 if base is None else base.itemsize * math.prod(shape)
        if base is None or not length or size + length > MAX_ELEMENT_BYTES:
            return None
        if name:  # padding has none
            fields[name] = (np.dtype((base, shape)) if shape else base, size)
        size += length
    formats, offsets = ([field[part] for field in fields.values()] for part in (0, 1))
    spec: Any = {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
    return np.dtype(spec) if fields else None


def add_array(table: Table, region: Region, dtype: np.dtype[Any], sizes: Any, fortran: bool) -> Node:
    """The array that begins the region."""
    shape, layout = checked_shape(sizes), layout_of(dtype)
    name = name_in_table(layout)
    fastest_first = shape if fortran else shape[::-1]
    steps = tuple(itertools.accumulate(fastest_first, operator.mul, initial=1))[:-1]
    found = views.strided(region, name, shape, 0, steps if fortran else steps[::-1], table.data)
    if isinstance(layout, str):
        return table.add(found)
    return table.add(views.byte_swapped(found) if "big_endian" in layout else found, layout=layout)
