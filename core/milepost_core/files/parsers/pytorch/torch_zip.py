"""The zip that torch.save writes: a pickle, and a member for each storage that it names."""

import re
from collections.abc import Hashable
from typing import Any

from milepost_core.files.contents import Contents
from milepost_core.files.parsers import byte_order, views
from milepost_core.files.parsers.archive import Archive, archive_ends_at
from milepost_core.files.parsers.limits import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    checked_count,
    checked_counts,
    checked_shape,
)
from milepost_core.files.parsers.pytorch.pickled_values import PickledValues
from milepost_core.files.parsers.pytorch.pickles import PERSISTENT, Call, Global, read_pickle
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes
from milepost_core.format.tree import TENSOR, Item, Node, holds_tensors

_PICKLE = "data.pkl"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGES = {
    "torch.storage:UntypedStorage": "uint8",
    "torch:BoolStorage": "bool",
    "torch:ByteStorage": "uint8",
    "torch:CharStorage": "int8",
    "torch:ShortStorage": "int16",
    "torch:IntStorage": "int32",
    "torch:LongStorage": "int64",
    "torch:HalfStorage": "float16",
    "torch:BFloat16Storage": "bfloat16",
    "torch:FloatStorage": "float32",
    "torch:DoubleStorage": "float64",
    "torch:ComplexFloatStorage": "complex64",
    "torch:ComplexDoubleStorage": "complex128",
    "torch:QInt8Storage": "int8",
    "torch:QUInt8Storage": "uint8",
    "torch:QInt32Storage": "int32",
    "torch:QUInt4x2Storage": "uint8",
    "torch:QUInt2x4Storage": "uint8",
}
_PACKED = ("torch:QUInt4x2Storage", "torch:QUInt2x4Storage")
_DTYPES = {
    f"torch:{name}": name
    for name in (
        *_STORAGES.values(),
        *("uint16", "uint32", "uint64", "complex32", "bcomplex32", "float4_e2m1fn_x2"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
    )
}
_DEVICE = re.compile("cpu|cuda|mps|xpu|xla|hpu|meta")
_REBUILD = "torch._utils:_rebuild_"


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def folder_of(archive: Archive) -> str | None:
    """The folder that holds everything in a torch archive, slash included; None for another zip."""
    folder = next(iter(archive.members), "").partition("/")[0] + "/"
    return folder if folder + _PICKLE in archive.members else None


def parse(archive: Archive, folder: str, table: Table) -> Contents:
    if folder + "constants.pkl" in archive.members:
        return Contents(note="a TorchScript archive, whose tensors Milepost does not list")
    return table.contents("torch", _value(archive, folder, table))


def parse_distcp(file: Source, spill: Spill) -> Contents:
    """One rank's file of torch.distributed.checkpoint: an archive for each value, found from the end."""
    table, values, end = Table(file.size), list[Item](), file.size
    while end:
        if not archive_ends_at(file, end):
            raise Malformed("it is cut short, or holds something other than torch's archives")
        archive = Archive(file.part(0, end), spill)
        start = min((member.header_offset for member in archive.members.values()), default=end)
        if not 0 <= start < end or (folder := folder_of(archive)) is None:
            raise Malformed("it holds something other than torch's archives")
        if len(values) == MAX_TENSORS:
            raise Malformed(f"it holds more than {MAX_TENSORS:,} values")
        values.append(_value(archive, folder, table))
        end = start
    return table.contents("torch-distcp", Node("list", None, values[::-1]))


def _value(archive: Archive, folder: str, table: Table) -> Item:
    order = (
        archive.open(folder + "byteorder").head(8) if folder + "byteorder" in archive.members else b"little"
    )
    if order not in (b"little", b"big"):
        raise Malformed("its byte order is unknown")
    pickle = archive.open(folder + _PICKLE)
    if pickle.size > MAX_HEADER_BYTES:
        raise Malformed(f"its pickle is larger than {MAX_HEADER_BYTES >> 20} MiB")
    values = _TorchValues(table, archive, folder, big_endian=order == b"big")
    return values.item(read_pickle(pickle.head(pickle.size)))


class _TorchValues(PickledValues):
    def __init__(self, table: Table, archive: Archive, folder: str, *, big_endian: bool) -> None:
        super().__init__(table)
        self._archive = archive
        self._folder = folder
        self._big_endian = big_endian
        self._views: dict[Hashable, Node] = {}

    def named(self, name: str) -> Item:
        return Node("torch_dtype", _DTYPES[name]) if name in _DTYPES else super().named(name)

    def called(self, call: Call, depth: int) -> Item:
        match call.name, call.args:
            case name, args if name.startswith(_REBUILD) and len(args) <= 8:
                if (item := self._rebuilt(name.removeprefix(_REBUILD), args, depth)) is not None:
                    return item
            case "torch._tensor:_rebuild_from_type_v2", (Global(name), Global(cls), tuple(args), state):
                return self._with_state(self.item(Call(name, args), depth), cls, state, depth)
            case "torch:Size", (tuple(sizes),):
                self.table.values.spend(len(sizes))
                if all(type(size) is int and abs(size) < 2**63 for size in sizes):
                    return Node("torch_size", list(sizes))
            case "torch:device", (str(kind),) if _DEVICE.fullmatch(kind):
                return Node("torch_device", kind)
            case "torch:device", (str(kind), int(index)) if _DEVICE.fullmatch(kind) and 0 <= index < 128:
                return Node("torch_device", f"{kind}:{index:d}")
        if storage := _storage(call):
            return self._view(call, None, 0, (storage[2],), (1,), None)
        return super().called(call, depth)

    def _rebuilt(self, what: str, args: tuple[Any, ...], depth: int) -> Item:
        match what, args:
            case "tensor", (storage, start, shape, strides):
                return self._view(storage, None, start, shape, strides, None)
            case "tensor_v2", (storage, start, shape, strides, grad, _, *marks):
                return self._flagged(self._view(storage, None, start, shape, strides, *marks[:1]), grad)
            case "tensor_v3", (storage, start, shape, strides, grad, _, Global(name), *marks) if (
                name in _DTYPES
            ):
                return self._flagged(self._view(storage, _DTYPES[name], start, shape, strides, *marks), grad)
            case "parameter" | "parameter_with_state", (data, grad, _, *state):
                tensor = self._flagged(self.item(data, depth), grad, parameter=True)
                return self._with_state(tensor, "torch.nn:Parameter", state[0] if state else None, depth)
            case "device_tensor_from_cpu_tensor", (data, _, _, grad):
                return self._flagged(self.item(data, depth), grad)
            case "qtensor", (storage, start, shape, strides, quantizer, _, _):
                if (found := _storage(storage)) and found[0] not in _PACKED:
                    integers = self._view(storage, None, start, shape, strides)
                    parts = {"int_repr": integers, "quantizer": self.item(quantizer, depth)}
                    return self.described(_REBUILD + what, parts, None)
        return None

    def _with_state(self, tensor: Item, cls: str, state: Any, depth: int) -> Item:
        """Attributes set on a tensor are dropped, unless that would hide other tensors."""
        item = self.item(state, depth)
        return self.described(cls, {"data": tensor}, item) if holds_tensors(item) else tensor

    def _flagged(self, item: Item, requires_grad: Any, *, parameter: bool = False) -> Item:
        if not isinstance(item, Node) or item.kind != TENSOR or item.detail["framework"] != "torch":
            return item
        detail = {"index": item.detail["index"], "framework": "torch"}
        dtype = self.table.tensors[detail["index"]].dtype
        if parameter:
            detail["parameter"] = True
        if requires_grad is True and ("float" in dtype or "complex" in dtype):
            detail["requires_grad"] = True
        return Node(TENSOR, detail)

    def _view(
        self, storage: Any, dtype: str | None, start: Any, shape: Any, strides: Any, marks: Any = None
    ) -> Node:
        if (parts := _storage(storage)) is None:
            raise Malformed("a tensor's storage is of an unknown kind")
        kind, key, count = parts
        layout = (
            dtype or _STORAGES[kind],
            checked_shape(shape),
            checked_count(start),
            checked_counts(strides),
        )
        conjugate, negative = _is_marked(marks, "conj"), _is_marked(marks, "neg")
        # As text, since a file could choose numbers whose hashes collide.
        identity = (key, repr(layout), conjugate, negative)
        if identity not in self._views:
            member = self._archive.open(f"{self._folder}data/{key}")
            region = member.part(0, count * dtypes.itemsize(_STORAGES[kind]))
            found = views.strided(region, *layout, self.table.data)
            if self._big_endian:
                found = byte_order.byte_swapped(found)
            if conjugate:
                found = views.negated(found, imaginary_only=True)
            self._views[identity] = self.table.add(views.negated(found) if negative else found, "torch")
        return self._views[identity]


def _storage(value: Any) -> tuple[str, str, int] | None:
    """A storage's class, the name of its member, and its length in elements."""
    match value:
        case Call(name, (("storage", Global(kind), str(key), _, count),)):
            if name == PERSISTENT and kind in _STORAGES:
                return kind, key, checked_count(count)
    return None


def _is_marked(marks: Any, name: str) -> bool:
    pairs = (marks.assigned or [])[:16] if isinstance(marks, Call) else []
    return any(key == name and value is True for key, value in zip(pairs[::2], pairs[1::2], strict=True))
