"""The array frameworks. Supporting another takes one module with these functions, listed below."""

from typing import Any, Protocol

from milepost._state.backends import numpy as numpy_arrays
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.backends.live import LiveArray
from milepost._state.backends.torch import tensors as torch_tensors
from milepost_core.format.tree import Node


class Framework(Protocol):
    def wrap(self, value: object) -> LiveArray | None:
        """None if the value is not this framework's array; Refusal if it cannot be kept. Imports nothing."""

    def to_leaf(self, value: object) -> Node | None:
        """The node for one of the framework's other values. Its kind starts with the framework's name."""

    def available(self) -> bool:
        """Import the framework, if it is installed."""

    def allocate(self, dtype: str, shape: tuple[int, ...], detail: dict[str, Any], device: Any) -> LiveArray:
        """Memory for a stored tensor."""

    def present(self, array: LiveArray, detail: dict[str, Any]) -> Any:
        """What the user gets for allocated memory: a value, or a Deferred one if it needs the bytes."""

    def from_leaf(self, node: Node, native: bool) -> Any:
        """The inverse of `to_leaf`. Unless `native`, a plain value that does not need the framework."""


FRAMEWORKS: dict[str, Framework] = {"torch": torch_tensors, "numpy": numpy_arrays, "jax": jax_arrays}


def wrap(value: object) -> LiveArray | None:
    for framework in FRAMEWORKS.values():
        if (array := framework.wrap(value)) is not None:
            return array
    return None


def wrap_template(value: object) -> LiveArray | None:
    """As `wrap`, for an array to load into. JAX's are replaced, and so need no values."""
    return jax_arrays.JaxArray(value) if jax_arrays.is_array(value) else wrap(value)


def to_leaf(value: object) -> Node | None:
    for framework in FRAMEWORKS.values():
        if (node := framework.to_leaf(value)) is not None:
            return node
    return None
