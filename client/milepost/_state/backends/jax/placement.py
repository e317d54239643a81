"""Making a JAX array from loaded bytes: on the right devices, of the same type as the one that was saved."""

import contextlib
import importlib
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from milepost._state.backends.live import LiveArray
from milepost._state.backends.numpy import NumpyArray
from milepost._state.nodes import Refusal
from milepost.errors import DeserializeError
from milepost_core.format import dtypes


class Place(NamedTuple):
    """With a sharding, the array is committed to it. Otherwise it starts on `device`, and jit may move it."""

    sharding: Any = None
    device: Any = None

    @classmethod
    def of_device(cls, device: Any) -> "Place":
        """From the `device` of a load."""
        jax = sys.modules["jax"]
        if isinstance(device, Place):
            return device
        if device is None:
            return cls(device=jax.config.jax_default_device)
        if isinstance(device, jax.sharding.Sharding):
            return cls(device)
        if not isinstance(device, jax.Device):
            platform, _, number = str(device).partition(":")
            try:
                device = jax.local_devices(backend=platform)[int(number or 0)]
            except (IndexError, RuntimeError, ValueError) as error:
                raise DeserializeError(f"JAX has no device {device!r}: {error}") from error
        return cls(jax.sharding.SingleDeviceSharding(device))


def place_of(value: Any) -> Place:
    """Where an array is, or where a ShapeDtypeStruct asks to be."""
    jax, sharding = sys.modules["jax"], value.sharding
    if sharding is None:
        return Place.of_device(None)
    if isinstance(sharding, jax.NamedSharding):
        if isinstance(sharding.mesh, jax.sharding.AbstractMesh):  # as eval_shape gives under set_mesh
            mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
            if mesh is None or mesh.abstract_mesh != sharding.mesh:
                advice = (
                    "Load under jax.set_mesh(mesh)" if mesh is not None else "Give it a sharding over a Mesh"
                )
                raise Refusal("its mesh names no devices", advice)
            sharding = sharding.update(mesh=mesh)
        if getattr(sharding.spec, "unreduced", None):
            raise Refusal("its shards are partial sums", "Reduce it first, with jax.reshard")
    if not sharding.is_fully_addressable:
        raise Refusal(
            "the JAX array spans several hosts, which is not supported",
            "Use a copy on one host, as from multihost_utils.process_allgather",
        )
    if len(sharding.device_set) > 1 or getattr(value, "committed", True):
        return Place(sharding)
    return Place(device=next(iter(sharding.device_set)))


def narrowing(dtype: str) -> str | None:
    """The complaint, if JAX would quietly make a smaller type of this one."""
    wanted = dtypes.numpy_dtype(dtype)
    if (given := sys.modules["jax"].dtypes.canonicalize_dtype(wanted)) == wanted:
        return None
    return (
        f"JAX would narrow {dtype} to {given}. Call jax.config.update('jax_enable_x64', True) first, "
        "or load it with device='numpy' and no template"
    )


class NewArray(LiveArray):
    """Gathers on the host, and moves to its devices with its last byte, so the host holds few at a time."""

    __slots__ = ("_host", "_lock", "_missing")

    def __init__(self, dtype: str, shape: tuple[int, ...], detail: dict[str, Any], place: Place) -> None:
        self.value, self.dtype, self.shape, self.detail, self.device = None, dtype, shape, detail, place
        self.identity = object()
        self._host = NumpyArray(np.empty(shape, dtypes.numpy_dtype(dtype)))
        self._missing = self._host.value.nbytes
        self._lock = threading.Lock()
        jax = sys.modules["jax"]
        try:
            if "prng" in detail:
                shape = jax.eval_shape(self._typed, self._host.value).shape
            if place.sharding is not None:
                place.sharding.shard_shape(shape)
        except (IndexError, TypeError, ValueError) as error:
            raise self._failure(error) from error

    @property
    def writable(self) -> bool:
        return True

    def read(self, offset: int, buffer: memoryview) -> None:
        self._host.read(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self._host.write(offset, data)
        with self._lock:
            self._missing -= len(data)
            if not self._missing:
                self.result()

    def result(self) -> Any:
        if self.value is None:
            assert not self._missing
            try:
                self.value = self._put().block_until_ready()
            except (RuntimeError, TypeError, ValueError) as error:
                raise self._failure(error) from error
            del self._host
        return self.value

    def _put(self) -> Any:
        jax, (sharding, device) = sys.modules["jax"], self.device
        # JAX's settings are per thread, and any thread may come here. The caller's allowed this dtype.
        with _enable_x64(jax), jax.default_device(device), _without_mesh(jax):
            array = self._typed(jax.device_put(self._host.value, sharding, may_alias=False))
            return array if sharding is None else jax.device_put(array, sharding)

    def _typed(self, array: Any) -> Any:
        jax = sys.modules["jax"]
        if "prng" in self.detail:
            return jax.random.wrap_key_data(array, impl=self.detail["prng"])
        if not self.detail.get("weak_type"):
            return array
        # Only the primitive can be asked for a weak type.
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )

    def _failure(self, error: Exception) -> DeserializeError:
        return DeserializeError(f"cannot make a JAX array of {self.dtype} and shape {self.shape}: {error}")


def _enable_x64(jax: Any) -> Any:
    return (jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")).enable_x64(
        True
    )


def _without_mesh(jax: Any) -> Any:
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    # Only later versions take None for no mesh, and all take a mesh without devices.
    enter = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh
    return enter(jax.sharding.Mesh(np.empty((), object), ()))
