"""Making a JAX array from loaded bytes: on the right devices, of the same type as the one that was saved."""

import contextlib
import importlib
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from milepost._state.backends.live import LiveArray, SplitArray
from milepost._state.backends.numpy import NumpyArray
from milepost._state.nodes import Refusal
from milepost.errors import DeserializeError
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box


class Place(NamedTuple):
    """With a sharding, the array is committed to it. Otherwise it starts on `device`, and jit may move it."""

    sharding: Any = None
    device: Any = None

    @property
    def spans_processes(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_addressable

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
    if len(sharding.device_set) > 1 or getattr(value, "committed", True):
        return Place(sharding)
    return Place(device=next(iter(sharding.device_set)))


def box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    """A shard's index leaves out the axes of a key's data."""
    cuts = [range(size)[cut] for size, cut in zip(shape, (*index, *[slice(None)] * len(shape)), strict=False)]
    return Box(tuple(cut.start for cut in cuts), tuple(map(len, cuts)))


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
        try:
            _typed_shape(dtype, shape, detail, place)
        except (IndexError, TypeError, ValueError) as error:
            raise _failure(self.dtype, self.shape, error) from error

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
                raise _failure(self.dtype, self.shape, error) from error
            del self._host
        return self.value

    def _put(self) -> Any:
        jax, (sharding, device) = sys.modules["jax"], self.device
        # JAX's settings are per thread, and any thread may come here. The caller's allowed this dtype.
        with _enable_x64(jax), jax.default_device(device), _without_mesh(jax):
            array = _typed(jax.device_put(self._host.value, sharding, may_alias=False), self.detail)
            return array if sharding is None else jax.device_put(array, sharding)


def _typed(array: Any, detail: dict[str, Any]) -> Any:
    jax = sys.modules["jax"]
    if "prng" in detail:
        return jax.random.wrap_key_data(array, impl=detail["prng"])
    if not detail.get("weak_type"):
        return array
    # Only the primitive can be asked for a weak type.
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _typed_shape(dtype: str, shape: tuple[int, ...], detail: dict[str, Any], place: Place) -> tuple[int, ...]:
    """The shape that JAX shows, which for a key lacks its data's axes. Raises unless it can be sharded so."""
    jax = sys.modules["jax"]
    if "prng" in detail:
        data = jax.ShapeDtypeStruct(shape, dtypes.numpy_dtype(dtype))
        shape = jax.eval_shape(lambda each: _typed(each, detail), data).shape
    if place.sharding is not None:
        place.sharding.shard_shape(shape)
    return shape


def _failure(dtype: str, shape: tuple[int, ...], error: Exception) -> DeserializeError:
    return DeserializeError(f"cannot make a JAX array of {dtype} and shape {shape}: {error}")


class NewShards(SplitArray):
    """This process's shards of an array that spans several. Each leaves the host when it is whole."""

    __slots__ = ("_arrays", "_boxes", "_shape")

    def __init__(self, dtype: str, shape: tuple[int, ...], detail: dict[str, Any], place: Place) -> None:
        jax, like = sys.modules["jax"], NumpyArray(np.empty(0, dtypes.numpy_dtype(dtype)))
        try:
            self._shape = _typed_shape(dtype, shape, detail, place)
        except (IndexError, TypeError, ValueError) as error:
            raise _failure(dtype, shape, error) from error
        indexes = place.sharding.addressable_devices_indices_map(self._shape)
        self._boxes = {device: box_of(index, shape) for device, index in indexes.items()}
        self._arrays = {
            box: NewArray(dtype, box.shape, {}, Place(jax.sharding.SingleDeviceSharding(device)))
            for box, device in {box: device for device, box in self._boxes.items()}.items()
        }
        super().__init__(like, shape, [(box.offset, array) for box, array in self._arrays.items()])
        self.value, self.dtype, self.detail, self.device = None, dtype, detail, place

    def result(self) -> Any:
        jax = sys.modules["jax"]
        if self.value is None:
            with _without_mesh(jax):
                arrays = [
                    jax.device_put(self._arrays[box].result(), device) for device, box in self._boxes.items()
                ]
                if "prng" in self.detail:
                    arrays = [_typed(each, self.detail) for each in arrays]
                self.value = jax.make_array_from_single_device_arrays(
                    self._shape, self.device.sharding, arrays
                )
            if self.detail.get("weak_type"):
                self.value = _typed(self.value, self.detail)
        return self.value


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
