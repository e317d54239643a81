"""Plans the load of one tensor: into the template's own, or into new memory."""

from typing import Any

from milepost._state import casts
from milepost._state.backends import frameworks
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.backends.jax.arrays import JaxArray
from milepost._state.backends.live import LiveArray, SplitArray
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.nodes import Refusal
from milepost._state.restore.mismatches import Mismatches, describe, same_type, shapes
from milepost._state.restore.targets import Targets
from milepost_core.format import dtypes
from milepost_core.format.tree import TENSOR, Item, Node, Path

# Stands for a value that the template lacks, or that is not to be loaded.
ABSENT: Any = object()


class TensorPlanner:
    def __init__(self, targets: Targets, mismatches: Mismatches) -> None:
        self._targets, self._mismatches = targets, mismatches
        # The parameter that each tensor of an optimizer's state belongs to, by the id of its node.
        self.parameters: dict[int, Any] = {}

    def for_template(self, item: Item, array: LiveArray, path: Path) -> Any:
        self._mismatches.tensors.wanted += is_weight(array)
        if isinstance(array, JaxArray):
            return self._into_jax(item, array, path)
        return self._in_place(item, array, path)

    def for_state(self, node: Node, array: LiveArray | None, path: Path, in_place: bool) -> Any:
        """A tensor that an object's `load_state_dict` will get. `array` is the one that it has now."""
        stored = self._targets.stored(node, path)
        parameter: Any = self.parameters.get(id(node))
        if array is None and torch_tensors.is_sharded(parameter):
            # A fresh optimizer has no state to show how it is sharded, but its parameters do.
            dtype = torch_tensors.dtype_named(stored.dtype)
            array = as_array(torch_tensors.imported().zeros_like(parameter, dtype=dtype))
        if array is None:
            return self._targets.fresh(node, path, getattr(parameter, "device", None), tie=False)
        if isinstance(array, SplitArray):  # always in place, as torch's own distributed load does it
            if self._mismatches.fits(stored, array):
                self._targets.fill(array, stored)
            return array.value
        if in_place and array.shape == stored.shape and same_type(stored, array) and array.writable:
            self._targets.fill(array, stored)
            return array.value
        if 0 not in array.shape and array.shape != stored.shape:
            self._mismatches.if_strict(path, shapes(stored, array.shape))
        elif (
            0 not in array.shape
            and not same_type(stored, array)
            and not casts.is_lossless(stored.dtype, array.dtype)
        ):
            self._mismatches.if_strict(
                path, f"{stored.dtype} in the checkpoint, {array.dtype} in the template"
            )
        return self._targets.fresh(node, path, array.device, tie=False)

    def _in_place(self, item: Item, array: LiveArray, path: Path) -> Any:
        if not isinstance(item, Node) or item.kind != TENSOR:
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a tensor in the template")
            return array.value
        stored = self._targets.stored(item, path)
        if not self._mismatches.fits(stored, array):
            return array.value
        self._mismatches.tensors.loaded += is_weight(array)
        if array.writable:
            self._targets.fill(array, stored)
            return array.value
        framework = frameworks.FRAMEWORKS[array.detail["framework"]]
        replacement = framework.allocate(array.dtype, array.shape, array.detail, array.device)
        self._targets.fill(replacement, stored)
        return framework.present(replacement, array.detail)

    def _into_jax(self, item: Item, array: JaxArray, path: Path) -> Any:
        # A weak type is that of a Python number, and gives way to whatever training has made of it.
        weak = "weak_type" in array.detail
        if weak and not array.shape and type(item) in (int, float):
            return item
        if not isinstance(item, Node) or item.kind != TENSOR:
            return self._in_place(item, array, path)
        stored = self._targets.stored(item, path)
        if problem := jax_arrays.misfit(array, stored.dtype, stored.detail):
            self._mismatches.fatal(path, problem)
            return array.value
        if stored.detail.get("framework") == "jax" and (weak or stored.dtype == array.dtype):
            array.dtype, array.detail = stored.dtype, stored.detail
        return self._in_place(item, array, path)


def is_weight(array: LiveArray | None) -> bool:
    """Counts and random keys fit any model, and so say nothing of whether a checkpoint is the right one."""
    return array is not None and bool(array.shape) and dtypes.is_float(array.dtype)


def as_array(value: object) -> LiveArray | None:
    try:
        return frameworks.wrap_template(value)
    except Refusal:
        return None
