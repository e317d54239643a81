"""The element types of stored tensors, by their names in the manifest."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from milepost_core.format import dtypes
from milepost_core.protocol.errors import DeserializeError

_NUMPY = {
    name: np.dtype(name)
    for name in [
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    ]
}
_NAMES = {dtype: name for name, dtype in _NUMPY.items()}
# The widths of the types that NumPy lacks. Those narrower than a byte take a whole one, as in memory.
# Where ml_dtypes lacks one too, its bits travel as unsigned integers.
_WIDTHS = {
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
    **{f"float8_{kind}": 1 for kind in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")},
    **{f"float8_{kind}": 1 for kind in ("e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")},
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "float4_e2m1fn_x2"), 1),
    **dict.fromkeys(("bits1x8", "bits2x4", "bits4x2", "bits8"), 1),
    **dict.fromkeys(("bfloat16", "bits16"), 2),
    **dict.fromkeys(("complex32", "bcomplex32"), 4),
}
_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32", "complex128": "float64"}
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
# Text, raw bytes and times keep NumPy's own spelling: U8, S8, V8, M8[ns], m8[s].
_SPELLED = re.compile(r"[USV][1-9]\d{0,7}|[Mm]8(\[\d{0,9}[a-zA-Z]{1,2}\])?")


@functools.cache
def _ml_dtypes() -> dict[str, np.dtype[Any]]:
    import ml_dtypes  # only on need: it takes longer to import than all the rest

    return {name: np.dtype(getattr(ml_dtypes, name)) for name in _WIDTHS if hasattr(ml_dtypes, name)}


def name_of(dtype: np.dtype[Any]) -> str | None:
    """The stored name of a NumPy dtype of either byte order, or None if it has none."""
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype in _NAMES:
        return _NAMES[dtype]
    if (name := dtype.type.__name__) in _WIDTHS and _ml_dtypes().get(name, _NUMPY["bool"]) == dtype:
        return name
    spelled = dtype.str[1:]
    return spelled if _SPELLED.fullmatch(spelled) and np.dtype(spelled) == dtype else None


def is_known(name: str) -> bool:
    return name in _NUMPY or name in _WIDTHS or _SPELLED.fullmatch(name) is not None


def is_opaque(name: str) -> bool:
    """Whether `numpy_dtype` gives only the bits of this type, not its values."""
    return name in _WIDTHS and not is_numeric(name)


def is_numeric(name: str) -> bool:
    return name in _NUMPY or name == "bfloat16" or (name in _WIDTHS and name in _ml_dtypes())


def is_float(name: str) -> bool:
    """Whether each element is one real floating-point number."""
    return "float" in name and is_numeric(name)


@functools.lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype that holds this type's bytes."""
    if name in _NUMPY:
        return _NUMPY[name]
    if name in _WIDTHS:
        return _ml_dtypes().get(name, np.dtype(f"u{_WIDTHS[name]}"))
    try:
        if _SPELLED.fullmatch(name):
            return np.dtype(name)
    except (TypeError, ValueError):
        pass
    raise DeserializeError(f"unknown tensor type {name!r}; a newer Milepost may know it")


def itemsize(name: str) -> int:
    return _WIDTHS.get(name) or numpy_dtype(name).itemsize


def codec_width(name: str) -> int:
    """How many bytes the codec should treat as one number."""
    size = itemsize(name) // (2 if "complex" in name else 1)
    return size if size in (2, 4, 8) else 1


def mantissa_bits(name: str) -> int:
    """Of a float, or of each part of a complex number, that is wider than a byte. For other types it is 0."""
    return _MANTISSA_BITS.get(real_part(name), 0)


def real_part(name: str) -> str:
    return _PARTS.get(name, name)


def bits_dtype(width: int) -> str:
    """A type of this width whose copies never alter a bit."""
    return f"<u{width}" if width in (1, 2, 4, 8) else f"|V{width}"


def swap_width(name: str) -> int:
    """How many bytes to reverse at a time to change this type's byte order."""
    return 4 if name.startswith("U") else codec_width(name)


def layout_of(dtype: np.dtype[Any]) -> Any:
    """Raises ValueError for a dtype that has no portable form."""
    if dtype.metadata is None and dtype.itemsize and not dtype.hasobject:
        if dtype.subdtype is not None:
            return {"base": layout_of(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
        if dtype.fields is None:
            if name := name_of(dtype):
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
            return numpy_dtype(layout)
        case {"big_endian": str(name)}:
            return numpy_dtype(name).newbyteorder(">")
        case {"base": base, "shape": list(shape)}:
            return np.dtype((dtype_of(base), tuple(shape)))
        case {"fields": list(fields), "itemsize": int(itemsize), "aligned": bool(aligned)}:
            names, layouts, offsets = map(list, zip(*fields, strict=True))
            formats = [dtype_of(each) for each in layouts]
            spec: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
            structured: np.dtype[Any] = np.dtype(spec, align=aligned)
            return structured
    raise ValueError("not a dtype")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)
