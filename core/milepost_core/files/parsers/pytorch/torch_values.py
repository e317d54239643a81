"""torch's own values in a pickle: tensors over their storages, modules, dtypes, sizes and devices."""

import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from milepost_core.files.parsers import byte_order, views
from milepost_core.files.parsers.limits import Allowance, checked_count, checked_counts, checked_shape
from milepost_core.files.parsers.pytorch.modules import Module
from milepost_core.files.parsers.pytorch.pickled_values import PickledValues
from milepost_core.files.parsers.pytorch.pickles import PERSISTENT, Call, Global
from milepost_core.files.parsers.table import Table, dict_node
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes
from milepost_core.format.tree import SPARSE_PARTS, TENSOR, Item, Node, children, embed, holds_tensors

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
_SPARSE = {f"torch.{layout}": names for layout, names in SPARSE_PARTS.items()}
_DEVICE = re.compile("cpu|cuda|mps|xpu|xla|hpu|meta")
_REBUILD = "torch._utils:_rebuild_"


class Storage(NamedTuple):
    kind: str
    key: str
    # In elements: its length, and where the view of it that the pickle names begins.
    length: int
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.length * dtypes.itemsize(_STORAGES[self.kind])


def storage_of(value: Any) -> Storage | None:
    match value:
        case Call(name, (("storage", Global(kind), str(key), _, length, *view),)):
            if name == PERSISTENT and kind in _STORAGES:
                start = view[0][1] if view and type(view[0]) is tuple and len(view[0]) == 3 else 0
                return Storage(kind, key, checked_count(length), checked_count(start))
    return None


class TorchValues(PickledValues):
    """`region_of` gives a storage's bytes by its key, and `module_of` opens an object that is a module."""

    def __init__(
        self,
        table: Table,
        region_of: Callable[[str], Source],
        module_of: Callable[[Call, Allowance], Module | None],
        *,
        big_endian: bool = False,
    ) -> None:
        super().__init__(table)
        self._region_of = region_of
        self._module_of = module_of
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
            case "torch.nn.parameter:Parameter", (data, *grad):  # from before PyTorch 1.0
                return self._flagged(self.item(data, depth), grad[0] if grad else True, parameter=True)
            case "torch:Size", (tuple(sizes),):
                self.table.values.spend(len(sizes))
                if all(type(size) is int and abs(size) < 2**63 for size in sizes):
                    return Node("torch_size", list(sizes))
            case "torch:device", (str(kind),) if _DEVICE.fullmatch(kind):
                return Node("torch_device", kind)
            case "torch:device", (str(kind), int(index)) if _DEVICE.fullmatch(kind) and 0 <= index < 128:
                return Node("torch_device", f"{kind}:{index:d}")
        if storage := storage_of(call):
            return self._view(call, None, 0, (max(storage.length - storage.start, 0),), (1,), None)
        if module := self._module_of(call, self.table.values):
            return self._state_dict(module, depth)
        return super().called(call, depth)

    def _state_dict(self, module: Module, depth: int) -> Node:
        entries: dict[str, Item] = {}
        for name, value in module.tensors.items():
            if value is not None:
                entries[name] = self._flagged(self.item(value, depth), False)
        for name, value in module.children.items():
            child = self.item(value, depth)
            if isinstance(child, Node) and child.kind == "ordered_dict":
                self.table.text.spend(len(name) * len(child.values or ()))
                entries |= {f"{name}.{key!s}": inner for key, inner in children(child)}
            elif holds_tensors(child):  # it is pickled in a way of its own, and stays a description
                entries[name] = child
        self.table.values.spend(len(entries))
        return Node("ordered_dict", None, list(entries.values()), list(map(self.table.scalar, entries)))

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
            case "sparse_tensor", (Call(_, (str(layout),)), tuple(data)) if layout in _SPARSE:
                return self._sparse(layout, data, depth)
            case "qtensor", (storage, start, shape, strides, quantizer, _, _):
                if (found := storage_of(storage)) and found.kind not in _PACKED:
                    integers = self._view(storage, None, start, shape, strides)
                    parts = {"int_repr": integers, "quantizer": self.item(quantizer, depth)}
                    return self.described(_REBUILD + what, parts, None)
        return None

    def _sparse(self, layout: str, data: tuple[Any, ...], depth: int) -> Item:
        """In the form that a record gives it."""
        names = _SPARSE[layout]
        if not len(names) < len(data) <= len(names) + 2:
            return None
        *parts, size = (self.item(each, depth) for each in data[: len(names) + 1])
        values = parts[-1]
        if not (
            isinstance(size, Node)
            and size.kind == "torch_size"
            and isinstance(values, Node)
            and values.kind == TENSOR
        ):
            return None
        static: dict[str, Item] = {
            "shape": Node("tuple", None, size.detail),
            "dtype": Node("torch_dtype", self.table.tensors[values.detail["index"]].dtype),
            "requires_grad": False,
            "layout": layout.removeprefix("torch."),
            "coalesced": data[-1] is True,
        }
        embedded = embed(dict_node(static))
        return Node(
            "dict", {"class": "torch:Tensor", "form": "sparse_tensor", "static": embedded}, parts, list(names)
        )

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
        if (stored := storage_of(storage)) is None:
            raise Malformed("a tensor's storage is of an unknown kind")
        layout = (
            dtype or _STORAGES[stored.kind],
            checked_shape(shape),
            stored.start + checked_count(start),
            checked_counts(strides),
        )
        conjugate, negative = _is_marked(marks, "conj"), _is_marked(marks, "neg")
        # As text, since a file could choose numbers whose hashes collide.
        identity = (stored.key, repr(layout), conjugate, negative)
        if identity not in self._views:
            region = self._region_of(stored.key).part(0, stored.nbytes)
            found = views.strided(region, *layout, self.table.data)
            if self._big_endian:
                found = byte_order.byte_swapped(found)
            if conjugate:
                found = views.negated(found, imaginary_only=True)
            self._views[identity] = self.table.add(views.negated(found) if negative else found, "torch")
        return self._views[identity]


def _is_marked(marks: Any, name: str) -> bool:
    pairs = (marks.assigned or [])[:16] if isinstance(marks, Call) else []
    return any(key == name and value is True for key, value in zip(pairs[::2], pairs[1::2], strict=True))
