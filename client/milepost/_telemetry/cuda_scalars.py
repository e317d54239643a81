"""A logged number on its way from a CUDA device."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from milepost.errors import InvalidRequest

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
# Freeing pinned memory records an event on its stream, which may be capturing. The next logging call does it.
_spent: list[Any] = []


class CudaScalar:
    """It acts as the float that it will be, and any use of it waits for the copy."""

    def __init__(self, tensor: Any, field: str) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_current_stream_capturing():
            raise InvalidRequest(
                f"{field} has no value while a CUDA graph is captured; log it after a replay"
            )
        _spent.clear()
        host = tensor.to("cpu", non_blocking=True)
        self._value: Any = host, cuda.current_stream(tensor.device).record_event()

    def __float__(self) -> float:
        if type(self._value) is not float:
            with _apart_from_captures():
                self._value = _arrived(self._value)
        number: float = self._value
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _as_float(name: str) -> Callable[..., Any]:
    def method(*values: Any) -> Any:
        return getattr(float, name)(*(float(each) if type(each) is CudaScalar else each for each in values))

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "hash", "neg", "abs", "bool", "int", "round", "repr", "format")
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
    setattr(CudaScalar, f"__{_name}__", _as_float(f"__{_name}__"))


def _arrived(value: Any) -> float:
    if type(value) is float:  # another thread was first
        return value
    host, copied = value
    copied.synchronize()
    _spent.append(host)
    return float(host)


@contextlib.contextmanager
def _apart_from_captures() -> Iterator[None]:
    """By default, a thread that waits for the device ruins a graph that any other thread is capturing."""
    exchange, mode = _mode_exchange(), ctypes.byref(ctypes.c_int(_RELAXED))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


@functools.cache
def _mode_exchange() -> Callable[[Any], object]:
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except OSError:  # as with ROCm, which torch also calls "cuda"
        return lambda mode: None
