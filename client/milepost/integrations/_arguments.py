"""What the frameworks give the integrations to log."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from milepost._integration import flattened


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Frameworks log text and lists beside their metrics. Nested ones are named as `dice/liver`."""
    found: dict[str, Any] = {}
    for name, value in flattened(values):
        if isinstance(value, Real) or getattr(value, "shape", None) == ():
            found[name] = value
        elif set(getattr(value, "shape", ())) == {1}:
            found[name] = value.reshape(())
    return found
