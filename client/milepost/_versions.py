"""The oldest frameworks that Milepost works with."""

import functools
import importlib
import re

from milepost.errors import InvalidRequest

_OLDEST = {
    "torch": (2, 4),
    "jax": (0, 6),
    "transformers": (4, 57),
    "lightning": (2, 5),
    "lightning_fabric": (2, 5),
    "pytorch_lightning": (2, 5),
}


def require_version(name: str) -> None:
    """Refuse an older one when it is first used. It might otherwise save, and fail at the first restart."""
    _check(name, str(importlib.import_module(name).__version__))


@functools.cache
def _check(name: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise InvalidRequest(
            f"Milepost needs {name} {oldest} or later, and this is {version}", "old_framework"
        )
