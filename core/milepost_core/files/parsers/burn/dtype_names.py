"""Burn's names for element types."""

from typing import Any

_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "Flex32": "float32",
    "Bool": "bool",
}


def tensor_dtype(written: Any) -> str | None:
    """None for a quantised type, whose bytes hold its scales too, and for an unknown one."""
    match written:
        case str():
            return _DTYPES.get(written)
        case {"Bool": "Native" | "U8"}:
            return "bool"
        case {"Bool": "U32"}:
            return "uint32"
    return None


def rust_dtype(written: Any) -> str | None:
    """The type for a name in a record's metadata, such as "f32" or "half::binary16::f16"."""
    return _DTYPES.get(written.rpartition(":")[2].upper()) if isinstance(written, str) else None
