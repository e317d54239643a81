"""Where each stored tensor's bytes go: fresh memory, a template's tensors, or both."""

import io
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost._state.backends.frameworks import FRAMEWORKS
from milepost._state.backends.live import LiveArray, SplitArray
from milepost._state.backends.torch.tensors import CudaTensor
from milepost._state.casts import cast_writer
from milepost._state.deferred import Deferred
from milepost._state.nodes import malformed, well_formed, where
from milepost.errors import DeserializeError
from milepost_core.engine.chunking import TINY_BYTES
from milepost_core.engine.tensors import FreshMemory, Write
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Node, Path


class Stored(NamedTuple):
    """A tensor as it was when saved. The table's dtype differs if it was cast to be stored."""

    slot: int
    dtype: str
    shape: tuple[int, ...]
    detail: dict[str, Any]
    path: Path


@dataclass(slots=True)
class _Target:
    array: LiveArray
    # More than one if the template ties what the checkpoint holds apart.
    sources: dict[int, Stored]
    # Set if the array takes only this much of them.
    box: Box | None
    # The load has made the array, and the user does not have it yet.
    is_fresh: bool


class Targets:
    def __init__(self, tensors: Sequence[TensorInfo], strict: bool) -> None:
        self._tensors = tensors
        self._strict = strict
        self._targets: dict[Hashable, _Target] = {}
        self._blobs: list[tuple[int, Write]] = []
        self._arbiters: list[tuple[_Target, _Arbiter]] = []
        self._shared: dict[Hashable, LiveArray] = {}
        self._presented: dict[Hashable, Any] = {}
        self._available: dict[str, bool] = {}

    def stored(self, node: Node, path: Path) -> Stored:
        match node.detail:
            case {"index": int(index)} if 0 <= index < len(self._tensors):
                info = self._tensors[index]
                dtypes.numpy_dtype(info.dtype)
                dtype = node.detail.get("dtype", info.dtype)
                was_cast = type(dtype) is str and dtypes.is_float(dtype) and dtypes.is_float(info.dtype)
                if dtype == info.dtype or was_cast:
                    return Stored(index, dtype, tuple(info.shape), node.detail, path)
        raise malformed(node, path)

    def is_native(self, framework: str, device: Any) -> bool:
        """Whether a framework's values load as its own, rather than as NumPy arrays and plain values."""
        if framework not in FRAMEWORKS or (isinstance(device, str) and device == "numpy"):
            return False
        if framework not in self._available:
            self._available[framework] = FRAMEWORKS[framework].available()
            if not self._available[framework] and device not in (None, "cpu"):
                raise DeserializeError(f"device={device!r} needs {framework}, which cannot be imported")
        return self._available[framework]

    def fresh(self, node: Node, path: Path, device: Any, *, tie: bool) -> Any:
        """A new tensor. With `tie`, the same one for every node that shares its place in the table."""
        stored = self.stored(node, path)
        with well_formed(node, path):
            name = stored.detail.get("framework", "numpy")
            framework = FRAMEWORKS[name if self.is_native(name, device) else "numpy"]
            memory = (stored.slot, name, stored.dtype)
            array = self._shared.get(memory) if tie else None
            if array is None:
                array = framework.allocate(stored.dtype, stored.shape, stored.detail, device)
                self.fill(array, stored, is_fresh=True)
            if not tie:
                return framework.present(array, stored.detail)
            self._shared[memory] = array
            form = (memory, stored.detail.get("parameter"), stored.detail.get("requires_grad"))
            if form not in self._presented:
                self._presented[form] = framework.present(array, stored.detail)
            return self._presented[form]

    def fill(self, array: LiveArray, stored: Stored, is_fresh: bool = False) -> None:
        """Plan to write a stored tensor into an array of its shape, casting if the dtypes differ."""
        if 0 in stored.shape:
            return
        parts: list[tuple[LiveArray, Box | None]] = [(array, None)]
        if isinstance(array, SplitArray):
            parts = [(shard, Box(offset, shard.shape)) for offset, shard in array.shards]
        for part, box in parts:
            target = self._targets.setdefault(part.identity, _Target(part, {}, box, is_fresh))
            if self._strict or not target.sources:
                target.sources.setdefault(stored.slot, stored)

    def blob(self, node: Node, path: Path) -> Any:
        stored = self.stored(node, path)
        form = stored.detail.get("type", "bytes")
        if stored.dtype != "uint8" or len(stored.shape) != 1 or form not in ("bytes", "bytearray"):
            raise malformed(node, path)
        # BytesIO hands over its buffer without a copy, where bytes(a_bytearray) would make one.
        memory = io.BytesIO(bytes(stored.shape[0])) if form == "bytes" else bytearray(stored.shape[0])

        def write(offset: int, data: memoryview) -> None:
            with memory.getbuffer() if isinstance(memory, io.BytesIO) else memoryview(memory) as view:
                view[offset : offset + len(data)] = data

        self._blobs.append((stored.slot, write))
        return Deferred(memory.getvalue) if isinstance(memory, io.BytesIO) else memory

    def sinks(self) -> dict[tuple[int, Box | None], Write]:
        writers: dict[tuple[int, Box | None], list[Write]] = {}
        for index, into_blob in self._blobs:
            writers.setdefault((index, None), []).append(into_blob)
        for target in self._targets.values():
            write: Write = target.array.write
            is_large = (
                target.is_fresh and TensorInfo(target.array.dtype, target.array.shape).nbytes >= TINY_BYTES
            )
            if is_large and (memory := target.array.memory()) is not None:
                write = FreshMemory(memory, target.array)
            if len(target.sources) > 1:
                self._arbiters.append((target, arbiter := _Arbiter(target.array)))
                write = arbiter.write
            for index, stored in target.sources.items():
                # NumPy holds the bits of a type that it lacks under another name, which is no cast.
                dtype = stored.dtype if dtypes.is_opaque(stored.dtype) else target.array.dtype
                as_saved = cast_writer(write, stored.dtype, dtype)
                writers.setdefault((index, target.box), []).append(
                    cast_writer(as_saved, self._tensors[index].dtype, stored.dtype)
                )
        in_order = sorted(writers.items(), key=lambda each: each[0][0])
        return {place: each[0] if len(each) == 1 else _to_all(each) for place, each in in_order}

    def is_thread_bound(self) -> bool:
        return any(target.array.is_thread_bound for target in self._targets.values())

    def cuda_device(self) -> Any:
        """One that the load writes to, or None."""
        arrays = (target.array for target in self._targets.values())
        return next((array.device for array in arrays if isinstance(array, CudaTensor)), None)

    def finish(self) -> None:
        for target in self._targets.values():
            target.array.written()
        for target, arbiter in self._arbiters:
            if arbiter.differed:
                names = " and ".join(where(stored.path) for stored in target.sources.values())
                raise DeserializeError(
                    f"the template ties {names}, but they differ in the checkpoint, so that tensor now holds "
                    "a mix of them. Untie them, or load with strict=False to take the first"
                )


def _to_all(writers: list[Write]) -> Write:
    def write(offset: int, data: memoryview) -> None:
        for each in writers:
            each(offset, data)

    return write


class _Arbiter:
    """Lets several stored tensors into one array: each write is compared with what others left there."""

    def __init__(self, array: LiveArray) -> None:
        self.differed = False
        self._array = array
        self._written: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def write(self, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        with self._lock:
            for first, last in self._written:
                start, stop = max(first, offset), min(last, end)
                if start < stop:
                    present = bytearray(stop - start)
                    self._array.read(start, memoryview(present))
                    self.differed |= present != data[start - offset : stop - offset]
            self._array.write(offset, data)
            self._written.append((offset, end))
