"""A NumPy dtype as the item tree has it: its stored name, or a map if that would not bring it back."""

from typing import Any

import numpy as np

from milepost.format import dtypes


def layout_of(dtype: np.dtype[Any]) -> Any:
    """Raises ValueError for a dtype that has no portable form."""
    if dtype.metadata is None and dtype.itemsize and not dtype.hasobject:
        if dtype.subdtype is not None:
            return {"base": layout_of(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
        if dtype.fields is None:
            if name := dtypes.name_of(dtype):
                return name if dtype.isnative else {"big_endian": name}
        elif all(len(field) == 2 for field in dtype.fields.values()):
            fields = [[name, layout_of(field[0]), field[1]] for name, field in dtype.fields.items()]
            return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    raise ValueError(f"the NumPy dtype {dtype} has no portable form")


def name_in_table(layout: Any) -> str:
    """The dtype under which an array of this layout stands in the tensor table."""
    return layout if isinstance(layout, str) else layout.get("big_endian") or f"V{layout['itemsize']}"


def dtype_of(layout: Any) -> np.dtype[Any]:
    match layout:
        case str():
            return dtypes.numpy_dtype(layout)
        case {"big_endian": str(name)}:
            return dtypes.numpy_dtype(name).newbyteorder(">")
        case {"base": base, "shape": list(shape)}:
            return np.dtype((dtype_of(base), tuple(shape)))
        case {"fields": list(fields), "itemsize": int(itemsize), "aligned": bool(aligned)}:
            names, layouts, offsets = map(list, zip(*fields, strict=True))
            formats = [dtype_of(each) for each in layouts]
            spec: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
            structured: np.dtype[Any] = np.dtype(spec, align=aligned)
            return structured
    raise ValueError("not a dtype")
