"""Takes the numbers that training code logs, without waiting for a device or keeping a graph alive."""

import functools
import operator
import sys
from typing import Any

from milepost._telemetry.cuda_scalars import CudaScalar
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.fields import MAX_INT, Count, brief


def capture(value: Any, field: str) -> Any:
    """A float or, for a number still on an accelerator, something that `float()` will turn into one."""
    if type(value) is float:
        return value
    if hasattr(value, "detach") and hasattr(value, "numel"):
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            raise InvalidRequest(
                f"{field} must be one real number, not a {value.dtype} tensor of {value.shape}"
            )
        if value.is_cpu or value.is_mps:  # no other thread may touch an MPS tensor
            return float(value.item())
        return CudaScalar(value.detach(), field) if value.is_cuda else value.detach().clone()
    if isinstance(value, CudaScalar):
        return value
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return _capture_jax(jax, value, field)
    if isinstance(value, str):
        raise InvalidRequest(f"{field} must be a number, not {brief(value)}")
    return wire.parse(float, value, field)


def _capture_jax(jax: Any, value: Any, field: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise InvalidRequest(f"{field} is being traced, and has no value; log it outside jit, grad and vmap")
    if value.is_deleted():
        raise InvalidRequest(f"{field} has been deleted, as by a call that it was donated to")
    if value.size != 1 or getattr(value.dtype, "kind", "c") == "c":  # a key's dtype has no kind
        raise InvalidRequest(f"{field} must be one real number, not a {value.dtype} array of {value.shape}")
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return float(value.item())  # a copy would be narrowed
    return _jax_copier(jax)(value)  # the caller may donate its own


@functools.cache
def _jax_copier(jax: Any) -> Any:
    return jax.jit(lambda value: value.reshape(()).copy())


def step_number(step: Any) -> int:
    if type(step) is int and 0 <= step <= MAX_INT:
        return step
    return operator.index(wire.parse(Count, step, "step"))
