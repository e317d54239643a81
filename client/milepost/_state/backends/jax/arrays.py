"""JAX's arrays and typed PRNG keys. They cannot be changed, so a load always makes new ones."""

import contextlib
import functools
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost._state.backends.jax.placement import NewArray, NewShards, Place, box_of, narrowing, place_of
from milepost._state.backends.live import LiveArray, SplitArray, can_import
from milepost._state.deferred import Deferred
from milepost._state.nodes import Refusal
from milepost._state.slabs import pieces
from milepost._versions import require_version
from milepost.errors import DeserializeError, InvalidRequest
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box
from milepost_core.format.tree import Node


def imported() -> Any:
    """The jax module if the program has imported it, else None."""
    return sys.modules.get("jax")


class JaxArray(LiveArray):
    """A typed key is the uint32 array under it. A template may also be abstract or deleted."""

    __slots__ = ("_lock", "_shards")

    def __init__(self, value: Any) -> None:
        require_version("jax")
        jax, data = imported(), value
        if isinstance(value, jax.core.Tracer):
            raise Refusal("it is being traced, and has no values", "Do this outside jit, grad and vmap")
        self.value, self.identity, self.device = value, ("jax", id(value)), place_of(value)
        self.detail = {"framework": "jax"}
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data, self.detail["prng"] = _describe_key(value)
        elif value.weak_type:
            self.detail["weak_type"] = True
        name = dtypes.name_of(data.dtype) if isinstance(data.dtype, np.dtype) else None
        if name is None:
            raise Refusal(f"the dtype {value.dtype} has no stored form", "Convert it with astype()")
        self.dtype, self.shape = name, tuple(data.shape)
        self._shards: list[_Shard] = []
        self._lock = threading.Lock()

    @property
    def writable(self) -> bool:
        return False

    def read(self, offset: int, buffer: memoryview) -> None:
        shape, width = self.shape or (1,), dtypes.itemsize(self.dtype)
        with self._lock:
            if self.value.is_deleted():
                raise InvalidRequest("a JAX array was deleted or donated while it was being saved")
            if not self._shards:
                data = imported().random.key_data(self.value) if "prng" in self.detail else self.value
                self._shards = [
                    _Shard(each, shape) for each in data.addressable_shards if not each.replica_id
                ]
        for box, span in pieces(shape, width, offset, len(buffer)):
            out = np.frombuffer(buffer[span], dtypes.bits_dtype(width)).reshape(box.shape)
            for shard in self._shards:
                shard.copy_overlap(box, out)

    def write(self, offset: int, data: memoryview) -> None:
        raise TypeError("a JAX array cannot be changed")


class _Shard:
    """One device's part of an array. It is on the host only from its first read to its last."""

    def __init__(self, shard: Any, shape: tuple[int, ...]) -> None:
        self._data, self._held = shard.data, box_of(shard.index, shape)
        self._host: NDArray[Any] | None = None
        self._unread = 0
        self._lock = threading.Lock()

    def copy_overlap(self, wanted: Box, out: NDArray[Any]) -> None:
        if not (both := wanted.overlap(self._held)).size:
            return
        with self._lock:
            host = self._host
            if host is None:
                host = self._fetch().view(out.dtype).reshape(self._held.shape)
                self._unread = host.size
            self._unread -= both.size
            self._host = host if self._unread > 0 else None
        out[both.slices(wanted)] = host[both.slices(self._held)]

    def _fetch(self) -> NDArray[Any]:
        # Through a second handle on the buffer, since an array keeps its host copy for as long as it lives.
        jax, data = imported(), self._data
        handle = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        return np.asarray(jax.device_get(handle))


def _describe_key(key: Any) -> tuple[Any, str]:
    """The shape and dtype of a key's data, and its generator's name. Traced, as it may have no values."""
    jax, names = imported(), []

    def unwrap() -> Any:
        blank = jax.numpy.zeros(key.shape, key.dtype)
        names.append(jax.random.key_impl(blank))
        return jax.random.key_data(blank)

    data = jax.eval_shape(unwrap)
    if not isinstance(names[0], str):
        raise Refusal("its PRNG is not one of JAX's own", "Store jax.random.key_data(key)")
    return data, names[0]


def is_array(value: object) -> bool:
    """Whether a value is an array, or describes one."""
    jax = imported()
    return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def wrap(value: Any) -> LiveArray | None:
    if not is_array(value):
        return None
    if isinstance(value, imported().ShapeDtypeStruct):
        raise Refusal("a ShapeDtypeStruct has no values", "It can only be a template to load into")
    array = JaxArray(value)
    if value.is_deleted():
        raise Refusal(
            "the JAX array has been deleted, as by a call that it was donated to",
            "Save what that call returned, or save before it",
        )
    return _own_shards(array) if spans_processes(value) else array


def spans_processes(value: Any) -> bool:
    """Whether it is an array, or describes one, of which other processes have some shards or copies."""
    if not is_array(value) or isinstance(value, imported().core.Tracer):
        return False
    with contextlib.suppress(Refusal):
        return place_of(value).spans_processes
    return False


def _own_shards(array: JaxArray) -> SplitArray:
    """JAX keeps replicas equal, so only the first of each is saved."""
    value = array.value
    own = [
        (box_of(each.index, array.shape).offset, each)
        for each in value.addressable_shards
        if not each.replica_id
    ]
    shards = [(offset, JaxArray(shard.data)) for offset, shard in own]
    split = SplitArray(array, array.shape, shards, _first_process(value.sharding))
    split.value, split.identity, split.is_elsewhere = value, array.identity, not value.addressable_shards
    return split


@functools.lru_cache(256)
def _first_process(sharding: Any) -> int:
    return min(int(device.process_index) for device in sharding.device_set)


def misfit(template: JaxArray, dtype: str, detail: dict[str, Any]) -> str | None:
    """Why no cast can make a stored tensor stand for this array."""
    stored, wanted = (
        f"a {each['prng']} key" if "prng" in each else "a plain array" for each in (detail, template.detail)
    )
    if stored != wanted:
        return f"{stored} in the checkpoint, {wanted} in the template"
    return narrowing(dtype) or narrowing(template.dtype)


def available() -> bool:
    return can_import("jax")


def allocate(dtype: str, shape: tuple[int, ...], detail: dict[str, Any], device: Any) -> LiveArray:
    require_version("jax")
    if problem := narrowing(dtype):
        raise DeserializeError(f"cannot load an array of shape {shape}: {problem}")
    place = Place.of_device(device)
    return (NewShards if place.spans_processes else NewArray)(dtype, shape, detail, place)


def present(array: LiveArray, detail: dict[str, Any]) -> Any:
    assert isinstance(array, NewArray | NewShards)
    return Deferred(array.result)


def to_leaf(value: object) -> Node | None:
    return None


def from_leaf(node: Node, native: bool) -> Any:
    raise ValueError(node.kind)
