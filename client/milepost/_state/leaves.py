"""The standard library's values that hold no others, as nodes and back."""

import os
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID

from milepost._state.nodes import Refusal
from milepost_core.format.tree import Node

# These come back exactly from their text.
_SPELLED: dict[str, Any] = {"decimal": Decimal, "uuid": UUID, "time": time.fromisoformat}
KINDS = frozenset(
    {"int", "str", "complex", "bytearray", "path", "date", "datetime", "timedelta", "fraction", *_SPELLED}
)
_PATHS = (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
_MICROSECOND = timedelta(microseconds=1)


def is_primitive(value: Any) -> bool:
    """Whether a value stands for itself in the tree. Bytes may too, depending on their length."""
    cls = type(value)
    if cls is str:
        return value.isascii() or _is_unicode(value)
    if cls is int:
        return bool(-(2**63) <= value < 2**63)
    return cls is float or cls is bool or value is None


def to_leaf(value: Any) -> Node | None:
    cls = type(value)
    if cls is int:
        return Node("int", hex(value))  # Python limits the length of a decimal
    if cls is str:
        return Node("str", _encode(value))
    if cls is complex:
        return Node("complex", [value.real, value.imag])
    if cls is bytearray:
        return Node("bytearray", bytes(value))
    if cls in _PATHS:
        text = str(value)
        windows, pure = isinstance(value, PureWindowsPath), not isinstance(value, Path)
        name = text if _is_unicode(text) else _encode(text)
        return Node("path", {"name": name, "windows": windows, "pure": pure})
    if cls is date:
        return Node("date", value.isoformat())
    if cls in (Decimal, UUID) or (cls is time and value.tzinfo is None and not value.fold):
        return Node(cls.__name__.lower(), str(value))
    if cls is Fraction:
        return Node("fraction", [hex(value.numerator), hex(value.denominator)])
    if cls is timedelta:
        return Node("timedelta", [value.days, value.seconds, value.microseconds])
    if cls is datetime:
        name = value.replace(tzinfo=None).isoformat()
        return Node("datetime", {"name": name, "fold": value.fold, "zone": _describe_zone(value.tzinfo)})
    return None


def from_leaf(node: Node) -> Any:
    match node.kind, node.detail:
        case "int", str(digits):
            return int(digits, 16)
        case "str", bytes(data):
            return _decode(data)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "bytearray", bytes(data):
            return bytearray(data)
        case "path", {"name": str() | bytes() as name, "windows": bool(windows), "pure": bool(pure)}:
            return _path(name if isinstance(name, str) else _decode(name), windows, pure)
        case "date", str(text):
            return date.fromisoformat(text)
        case "decimal" | "uuid" | "time", str(text):
            return _SPELLED[node.kind](text)
        case "fraction", [str(numerator), str(denominator)]:
            return Fraction(int(numerator, 16), int(denominator, 16))
        case "timedelta", [int(days), int(seconds), int(microseconds)]:
            return timedelta(days, seconds, microseconds)
        case "datetime", {"name": str(text), "fold": int(fold), "zone": zone}:
            tzinfo = None if zone is None else timezone(zone[0] * _MICROSECOND, *zone[1:])
            return datetime.fromisoformat(text).replace(fold=fold, tzinfo=tzinfo)
    raise ValueError(node.kind)


def _describe_zone(zone: Any) -> list[Any] | None:
    if zone is None:
        return None
    if type(zone) is not timezone:
        raise Refusal(f"its time zone is a {type(zone).__name__}", "Convert it with astimezone(datetime.UTC)")
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return [offset // _MICROSECOND] + ([] if name == timezone(offset).tzname(None) else [name])


def _path(text: str, windows: bool, pure: bool) -> PurePath:
    if not pure and windows == (os.name == "nt"):
        return Path(text)
    return PureWindowsPath(text) if windows else PurePosixPath(text)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
