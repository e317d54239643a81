"""PyTorch's tensors, dtypes, devices and sizes."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from milepost._state.backends.live import LiveArray, SplitArray, can_import
from milepost._state.backends.numpy import read_bits, write_bits
from milepost._state.backends.torch.memory import ask_for_huge_pages
from milepost._state.nodes import Refusal
from milepost._state.slabs import pieces
from milepost._versions import require_version
from milepost.errors import DeserializeError, InvalidRequest
from milepost_core.engine.tensors import Read
from milepost_core.format import dtypes
from milepost_core.format.boxes import Box
from milepost_core.format.chunk import Bytes
from milepost_core.format.tree import Node

if TYPE_CHECKING:
    import torch

# `_layout` takes long, in proportion to a mesh's ranks, and thousands of tensors have the same few.
_layouts: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Box | None, int | None]]] = (
    weakref.WeakKeyDictionary()
)


def imported() -> Any:
    """The torch module if the program has imported it, else None."""
    return sys.modules.get("torch")


class TorchTensor(LiveArray):
    __slots__ = ("_direct", "_extent", "_strides", "_tensor")

    def __init__(self, value: torch.Tensor) -> None:
        # Detached, it needs no grad mode in a worker thread and outlives an assignment to `.data`.
        tensor = self._tensor = value.detach()
        self.value, self.shape, self.device = value, tuple(tensor.shape), tensor.device
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.detail = {"framework": "torch"}
        if type(value) is not type(tensor):
            self.detail["parameter"] = True
        if value.requires_grad:
            self.detail["requires_grad"] = True
        lazy_signs = tensor.is_conj(), tensor.is_neg()
        self._direct = tensor.is_cpu and not any(lazy_signs)
        self._strides = None if tensor.is_contiguous() else tensor.stride()
        self.identity = (tensor.data_ptr(), self.device, self.dtype, self.shape, self._strides, lazy_signs)
        count = tensor.numel()
        if self._strides is not None:
            count = 1 + sum((n - 1) * step for n, step in zip(self.shape, self._strides, strict=True))
        self._extent = count and (int(tensor.storage_offset()) + count) * tensor.element_size()

    @property
    def is_thread_bound(self) -> bool:
        return bool(self._tensor.is_mps)

    @property
    def has_memory(self) -> bool:
        """False once the storage has been freed under the tensor, as FSDP does."""
        tensor = self._tensor
        return not self._extent or (
            tensor.untyped_storage().nbytes() >= self._extent and tensor.data_ptr() != 0
        )

    @property
    def writable(self) -> bool:
        return not any(n > 1 and not step for n, step in zip(self.shape, self._strides or (), strict=False))

    def read(self, offset: int, buffer: memoryview) -> None:
        if self._direct:
            read_bits(self._host_bits(), offset, buffer)
        else:
            self._copy_out(offset, buffer, non_blocking=False)

    def write(self, offset: int, data: memoryview) -> None:
        if self._direct:
            write_bits(self._host_bits(), offset, data)
            return
        torch = imported()
        with torch.inference_mode():  # the one mode that may change both normal and inference tensors
            target = self._device_bits()
            for box, span in pieces(tuple(target.shape), target.element_size(), offset, len(data)):
                part = target[box.slices()]
                source = bytearray(data[span]) if data.readonly else data[span]
                part.copy_(torch.frombuffer(source, dtype=part.dtype).view(part.shape))

    def memory(self) -> Bytes | None:
        return self._host_bits().view(np.uint8) if self._direct and self._strides is None else None

    def written(self) -> None:
        if not self._tensor.is_inference():
            # Autograd did not see the writes, and must not trust values that it saved before them.
            imported().autograd.graph.increment_version(self._tensor)

    def _copy_out(self, offset: int, buffer: memoryview, non_blocking: bool) -> None:
        torch, source = imported(), self._device_bits()
        for box, span in pieces(tuple(source.shape), source.element_size(), offset, len(buffer)):
            part = source[box.slices()].resolve_conj().resolve_neg().contiguous()
            flat = part.as_strided((part.numel(),), (1,)).view(torch.uint8)
            torch.frombuffer(buffer[span], dtype=torch.uint8).copy_(flat, non_blocking)

    def _check_memory(self) -> None:
        if not self.has_memory:
            raise InvalidRequest("a tensor's memory was freed while it was being saved or loaded")

    def _host_bits(self) -> NDArray[Any]:
        # Tensor.numpy() would forbid resizing the user's storage for good.
        self._check_memory()
        tensor, width = self._tensor, self._tensor.element_size()
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtypes.bits_dtype(width),
            "shape": self.shape if self._strides else (tensor.numel(),),
            "strides": self._strides and tuple(step * width for step in self._strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)) if self._extent else np.empty(0)

    def _device_bits(self) -> torch.Tensor:
        """The tensor with at least one dimension, as integers where possible: rare dtypes lack kernels."""
        self._check_memory()
        tensor = self._tensor if self._strides else self._tensor.view(-1)
        if tensor.is_complex() or tensor.is_neg():
            return tensor
        bits: torch.Tensor = tensor.view(getattr(imported(), f"int{8 * tensor.element_size()}"))
        return bits


class CudaTensor(TorchTensor):
    """Streams do not wait for each other, and each thread has its own current one.

    So the first access waits for all that the device has been given, and every access ends complete.
    """

    __slots__ = ("_settled",)

    def __init__(self, value: torch.Tensor) -> None:
        super().__init__(value)
        self._settled = False

    def read(self, offset: int, buffer: memoryview) -> None:
        self._settle()
        super().read(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self._settle()
        super().write(offset, data)
        imported().cuda.current_stream(self.device).synchronize()  # a strided copy ends with a kernel

    @staticmethod
    def behind(read: Read) -> CudaTensor | None:
        """The tensor whose own bytes this gives, uncast."""
        owner = getattr(read, "__self__", None)
        return owner if isinstance(owner, CudaTensor) else None

    @staticmethod
    @contextlib.contextmanager
    def copying(copies: Sequence[tuple[CudaTensor, memoryview]]) -> Iterator[None]:
        """Copies each tensor whole into its buffer. If those are pinned, the block runs meanwhile."""
        torch, devices = imported(), {tensor.device for tensor, _ in copies}
        for device in devices:
            torch.cuda.synchronize(device)
        try:
            for tensor, buffer in copies:
                tensor._start_copy(buffer)
            yield
        finally:
            for device in devices:
                torch.cuda.current_stream(device).synchronize()

    def _start_copy(self, buffer: memoryview) -> None:
        tensor = self._tensor
        if not buffer or self._strides or tensor.is_conj() or tensor.is_neg():
            self._copy_out(0, buffer, non_blocking=True)
        else:
            self._check_memory()
            torch = imported()
            flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(flat, non_blocking=True)

    def _settle(self) -> None:
        if not self._settled:
            imported().cuda.synchronize(self.device)
            self._settled = True


def _live(tensor: torch.Tensor) -> TorchTensor:
    return CudaTensor(tensor) if tensor.is_cuda else TorchTensor(tensor)


def wrap(value: object) -> LiveArray | None:
    torch = imported()
    if torch is None or not isinstance(value, torch.Tensor):
        return value if isinstance(value, SplitArray) else None
    require_version("torch")
    return _wrap_sharded(value) if is_sharded(value) else _wrap_plain(value)


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api") or sys.modules.get(
        "torch.distributed._tensor.api"
    )
    return isinstance(value, getattr(module, "DTensor", ()))


def device_of(value: object) -> Any:
    """None for anything but a tensor."""
    torch = imported()
    return value.device if torch is not None and isinstance(value, torch.Tensor) else None


def from_shards(shape: tuple[int, ...], shards: Sequence[tuple[tuple[int, ...], Any]]) -> SplitArray:
    """Stands, in a record or a template, for a tensor of which these are some shards. They may be empty."""
    arrays = [(offset, _wrap_plain(shard)) for offset, shard in shards]
    return SplitArray(arrays[0][1], shape, arrays)


def _wrap_sharded(value: Any) -> SplitArray:
    known, key = _layouts.setdefault(value.device_mesh, {}), (value.shape, repr(value.placements))
    box, group = known.get(key) or known.setdefault(key, _layout(value))
    with imported().no_grad():
        local = _wrap_plain(value.to_local().detach())
    if box is not None and box.shape != local.shape and 0 not in local.shape:
        raise Refusal("the DTensor's shard is not of the shape that its placements give")
    array = SplitArray(local, tuple(value.shape), [] if box is None else [(box.offset, local)], group)
    array.value, array.is_elsewhere = value, box is None
    if isinstance(value, imported().nn.Parameter):
        array.detail["parameter"] = True
    if value.requires_grad:
        array.detail["requires_grad"] = True
    return array


def _layout(value: Any) -> tuple[Box | None, int | None]:
    """This rank's box, unless it is outside the mesh; and the `group` of a `SplitArray`."""
    if any(placement.is_partial() for placement in value.placements):
        raise Refusal("the DTensor is a partial sum", "Reduce it first, with redistribute()")
    _check_boxed(value)
    mesh = value.device_mesh
    axes = zip(mesh.get_coordinate() or [0] * mesh.ndim, value.placements, strict=True)
    ranks = mesh.mesh[tuple(at if each.is_replicate() else slice(None) for at, each in axes)]
    if mesh.get_coordinate() is None:
        return None, int(ranks.min())
    chunk = _own_chunk(value)
    return Box(tuple(chunk.offsets), tuple(chunk.sizes)), None if ranks.numel() == 1 else int(ranks.min())


def _own_chunk(value: Any) -> Any:
    if hasattr(value, "__create_chunk_list__"):  # from torch 2.5
        return value.__create_chunk_list__()[0]
    return importlib.import_module("torch.distributed.checkpoint.planner_helpers")._create_chunk_from_dtensor(
        value
    )


def _check_boxed(value: Any) -> None:
    """A strided shard is one block only if later dimensions of the mesh cut its axis, as in FSDP with TP."""
    for at, placement in enumerate(value.placements):
        later = zip(value.placements[at + 1 :], value.device_mesh.shape[at + 1 :], strict=True)
        cuts = [size for other, size in later if getattr(other, "dim", None) == getattr(placement, "dim", -1)]
        if getattr(placement, "split_factor", None) not in (None, math.prod(cuts)):
            raise Refusal("the DTensor's shard is not one block", "Redistribute it to plain Shard placements")


def _wrap_plain(value: torch.Tensor) -> LiveArray:
    _check_plain(value)
    array = _live(value)
    if not dtypes.is_known(array.dtype):
        raise Refusal(f"the dtype {value.dtype} has no stored form", "Store its bits with view()")
    if not array.has_memory:
        raise Refusal("the tensor's memory has been freed", "Gather it first")
    return array


def _check_plain(value: torch.Tensor) -> None:
    """Most of what this refuses has a form of its own, and is stored as its parts."""
    torch, name = imported(), type(value).__name__
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        if name == "ShardedTensor":
            raise Refusal("it is a ShardedTensor", "Use the StorageWriter of milepost.integrations.dcp")
        if torch.nn.parameter.is_lazy(value):
            raise Refusal("a lazy module's tensor has no values yet", "Run one forward pass first")
        raise Refusal(f"the tensor subclass {name} would be lost", "Store a plain tensor")
    if value.is_nested or value.is_quantized or value.layout is not torch.strided:
        raise Refusal("it is not a dense tensor", "Store to_dense() or dequantize() of it")
    if value.is_meta:
        raise Refusal("a meta tensor has no memory", "Give it some first, as to_empty() does")


def frozen_addresses(value: object) -> set[int]:
    """Where a module's frozen parameters are. Its state_dict() no longer tells them from the others."""
    torch = imported()
    if torch is None or not isinstance(value, torch.nn.Module):
        return set()
    return {
        parameter.data_ptr()
        for parameter in value.parameters()
        if type(parameter) is torch.nn.Parameter
        and not parameter.requires_grad
        and parameter.layout is torch.strided
    }


def is_frozen(array: LiveArray, addresses: set[int]) -> bool:
    if not isinstance(array, TorchTensor):
        return False
    if "parameter" in array.detail:
        return "requires_grad" not in array.detail
    return array.value.data_ptr() in addresses


def available() -> bool:
    return can_import("torch")


def allocate(dtype: str, shape: tuple[int, ...], detail: dict[str, Any], device: Any) -> LiveArray:
    torch, element = imported(), dtype_named(dtype)
    try:
        tensor = torch.empty(shape, dtype=element, device="cpu" if device is None else device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise DeserializeError(
            f"cannot make a tensor of shape {shape} on device {device!r}: {error}"
        ) from error
    if tensor.is_meta:
        raise InvalidRequest("the meta device cannot hold a checkpoint's values")
    if tensor.is_cpu:
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return _live(tensor)


def present(array: LiveArray, detail: dict[str, Any]) -> Any:
    requires_grad = bool(detail.get("requires_grad"))
    if detail.get("parameter"):
        return imported().nn.Parameter(array.value, requires_grad)
    return array.value.detach().requires_grad_() if requires_grad else array.value


def to_leaf(value: object) -> Node | None:
    if (torch := imported()) is None:
        return None
    if isinstance(value, torch.dtype):
        return Node("torch_dtype", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Node("torch_device", str(value))
    if isinstance(value, torch.Size):
        return Node("torch_size", list(value))
    return None


def from_leaf(node: Node, native: bool) -> Any:
    match node.kind, node.detail:
        case "torch_dtype", str(name):
            return dtype_named(name) if native else name
        case "torch_device", str(name):
            return imported().device(name) if native else name
        case "torch_size", list(sizes):
            return imported().Size(sizes) if native else tuple(sizes)
    raise ValueError(node.kind)


def dtype_named(name: str) -> Any:
    # vars(), since torch imports some of its submodules when they are asked for by name.
    dtype = vars(imported()).get(name)
    if not isinstance(dtype, imported().dtype):
        raise DeserializeError(f"this torch has no dtype {name!r}; upgrade it, or load with device='numpy'")
    return dtype
