"""What the frameworks give the integrations to log."""

from collections.abc import Mapping
from numbers import Real
from typing import Any


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Frameworks log text and lists beside their metrics. Nested ones are named as `dice/liver`."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found |= {f"{name}/{inner}": each for inner, each in numbers(value).items()}
        elif isinstance(value, Real) or getattr(value, "shape", None) == ():
            found[name] = value
        elif set(getattr(value, "shape", ())) == {1}:
            found[name] = value.reshape(())
    return found
