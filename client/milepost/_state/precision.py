"""The precision in which float tensors are stored."""

from typing import Any

import numpy as np

from milepost.errors import InvalidRequest
from milepost_core.format import dtypes

# These lack a sign or a NaN, so a cast to them could ruin values without a trace.
_UNCHECKABLE = ("float4_", "float6_", "float8_e5m3fnu", "float8_e8m0")


class PrecisionSettings:
    """Store float tensors as `float_dtype` (a name, or a NumPy or torch dtype) and cast them back on load.

    None keeps each tensor's own dtype. Integers, complex numbers, Python scalars and tensors with no
    dimensions (such as Adam's step count) never change.
    """

    __slots__ = ("_float_dtype",)

    def __init__(self, float_dtype: Any) -> None:
        self._float_dtype = None if float_dtype is None else _float_name(float_dtype)

    @property
    def float_dtype(self) -> str | None:
        """The name of the type in which floats are stored, or None."""
        return self._float_dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PrecisionSettings) and self.float_dtype == other.float_dtype

    def __hash__(self) -> int:
        return hash(self.float_dtype)

    def __repr__(self) -> str:
        argument = repr(self.float_dtype) if type(self) is PrecisionSettings else ""
        return f"{type(self).__name__}({argument})"


class FullPrecisionSettings(PrecisionSettings):
    """Keep each tensor's dtype, bit for bit."""

    def __init__(self) -> None:
        super().__init__(None)


class HalfPrecisionSettings(PrecisionSettings):
    """Store float tensors as float16."""

    def __init__(self) -> None:
        super().__init__("float16")


class DoublePrecisionSettings(PrecisionSettings):
    """Store float tensors as float64."""

    def __init__(self) -> None:
        super().__init__("float64")


def as_settings(settings: object) -> PrecisionSettings:
    """An instance, from None (full precision), an instance, or a class that takes no arguments."""
    if settings is None:
        return FullPrecisionSettings()
    if isinstance(settings, PrecisionSettings):
        return settings
    if isinstance(settings, type) and issubclass(settings, PrecisionSettings):
        make: Any = settings
        try:
            return as_settings(make())
        except TypeError as error:
            raise InvalidRequest(
                f"settings: {settings.__name__} needs arguments; pass an instance"
            ) from error
    raise InvalidRequest(
        f"settings must be precision settings such as HalfPrecisionSettings(), not {settings!r}"
    )


def _float_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if not isinstance(dtype, str) and not dtypes.is_float(name):
        try:
            name = dtypes.name_of(np.dtype(dtype)) or name
        except (TypeError, ValueError):
            name = ""
    if not dtypes.is_float(name) or name.startswith(_UNCHECKABLE):
        raise InvalidRequest(
            f"float_dtype must be float16, bfloat16, float32, float64 or a signed float8 type, not {dtype!r}"
        )
    return name
