"""What the frameworks give the integrations to log."""

from collections.abc import Mapping
from numbers import Real
from typing import Any


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Frameworks log text and lists beside their metrics."""
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }
