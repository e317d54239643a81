"""Values that cannot be made, or changes that must not happen, until the tensors' bytes have arrived."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Deferred:
    make: Callable[[], Any]


def resolve(part: Any) -> Any:
    return part.make() if type(part) is Deferred else part


def later(parts: list[Any], make: Callable[[list[Any]], Any]) -> Deferred:
    """`make(parts)`, once the bytes have arrived."""
    return Deferred(lambda: make([resolve(part) for part in parts]))


def when_ready(parts: list[Any], make: Callable[[list[Any]], Any]) -> Any:
    """`make(parts)`, at once unless one of them is deferred."""
    return later(parts, make) if Deferred in map(type, parts) else make(parts)
