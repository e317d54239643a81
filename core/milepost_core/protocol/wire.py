"""Converts the protocol's dataclasses to JSON and back."""

import argparse
import dataclasses
import enum
import functools
import math
import operator
import os
import types
import typing
from collections.abc import Callable, Mapping, MutableSequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import orjson

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import MAX_DOCUMENT_BYTES, Rule, brief

_T = TypeVar("_T")
MAX_DEPTH = 32
# A document at that depth must still fit into an entry, on a page or in a record.
_ENVELOPE_DEPTH = 8
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class Request:
    """A body that the service reads. It refuses unknown fields, so that a misspelt one is not ignored."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}


def number(value: float) -> float | str:
    """A float as JSON can carry it."""
    if math.isfinite(value):
        return float(value)
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def plain(
    value: Any,
    where: str = "value",
    other: Callable[[Any], str] | None = None,
    depth: int = 0,
    opened: Callable[[Any], Any] | None = None,
) -> Any:
    """A copy of a value made of JSON's types alone.

    `opened` may turn an object into a container, and `other` spells the objects that remain.
    """
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, where, other, depth, opened)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return number(value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"{where} is nested more than {MAX_DEPTH} deep")
    # The type is asked, since a dict with attribute access may answer to any name.
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif hasattr(type(value), "tolist"):
        return plain(value.tolist(), where, other, depth + 1, opened)
    elif opened:
        value = opened(value)
    if isinstance(value, Mapping):
        copy = {
            str(key): plain(item, f"{where}.{key}", other, depth + 1, opened) for key, item in value.items()
        }
        if len(copy) < len(value):
            raise InvalidRequest(f"{where} has two keys that read the same as text")
        return copy
    if isinstance(value, list | tuple | set | frozenset | MutableSequence) and type(value) is not bytearray:
        return [plain(item, where, other, depth + 1, opened) for item in value]
    if other is None:
        raise InvalidRequest(f"{where} is a {type(value).__name__}, which JSON cannot hold")
    return other(value)


def dumps(value: Any, depth: int = -_ENVELOPE_DEPTH) -> bytes:
    try:
        return orjson.dumps(plain(value, depth=depth))
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"cannot be written as JSON: {error}") from error


# Free-form JSON that a user attaches to a run or an entry.
Document: TypeAlias = Annotated[
    dict[str, Any], Rule(lambda value: len(dumps(value, 1)) <= MAX_DOCUMENT_BYTES, "at most 1 MiB as JSON")
]


@typing.overload
def parse(kind: type[_T], data: Any, where: str = "") -> _T: ...
@typing.overload
def parse(kind: object, data: Any, where: str = "") -> Any: ...
def parse(kind: Any, data: Any, where: str = "") -> Any:
    """Check data against a type and convert it. Unknown fields are dropped: a newer service may add some."""
    if kind is Any or type(data) is kind:
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = parse(arguments[0], data, where)
        try:
            for rule in arguments[1:]:
                value = rule.check(value) if isinstance(rule, Rule) else value
        except InvalidRequest as error:
            raise InvalidRequest(f"{where} {error}") from None
        return value
    if origin in (typing.Union, types.UnionType):  # only ever `X | None`
        return None if data is None else parse(arguments[0], data, where)
    if origin is Literal:
        if isinstance(data, str) and data in arguments:
            return data
        raise InvalidRequest(f"{where} must be {' or '.join(map(repr, arguments))}, not {brief(data)}")
    if origin is list and isinstance(data, list | tuple):
        return [parse(arguments[0], item, where) for item in data]
    if origin is dict and isinstance(data, Mapping):
        return {
            parse(arguments[0], key, f"a key of {where}"): parse(arguments[1], item, f"{where}[{key!r}]")
            for key, item in data.items()
        }
    if dataclasses.is_dataclass(origin or kind):
        return _parse_fields(kind, data, where)
    return _parse_scalar(origin or kind, data, where)


def _parse_fields(kind: Any, data: Any, where: str) -> Any:
    cls = typing.get_origin(kind) or kind
    if isinstance(data, cls):
        return data
    if not isinstance(data, Mapping):
        raise InvalidRequest(f"{where or 'the body'} must be a {cls.__name__}, not {brief(data)}")
    prefix = f"{where}." if where else ""
    given = {
        name: parse(hint, data[name], prefix + name) for name, hint in _hints(kind).items() if name in data
    }
    try:
        return cls(**given)
    except TypeError as error:
        raise InvalidRequest(f"{where or 'the body'} is incomplete: {error}") from None


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    cls, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    hints = typing.get_type_hints(cls, include_extras=True)
    fields = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return {
        name: hint[arguments] if getattr(hint, "__parameters__", ()) else hint
        for name, hint in fields.items()
    }


def _parse_scalar(kind: type, data: Any, where: str) -> Any:
    try:
        if kind is float and isinstance(data, str):
            return _NON_FINITE[data]
        if kind is str and isinstance(data, str):
            return str.__str__(data)
        if kind is float and not isinstance(data, bytes):
            return float(data.item() if hasattr(data, "item") else data)
        if kind is int and not isinstance(data, bool):
            return operator.index(data)
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        pass
    expected = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    raise InvalidRequest(f"{where} must be {expected.get(kind, f'a {kind.__name__}')}, not {brief(data)}")


def check_fields(instance: Any) -> None:
    """For `__post_init__`: check and convert each field of a dataclass that users build themselves."""
    for name, hint in _hints(type(instance)).items():  # type: ignore[arg-type]
        object.__setattr__(instance, name, parse(hint, getattr(instance, name), name))
