"""From an inert pickle to the item tree: Python's and NumPy's own values, and descriptions of all others."""

from typing import Any

import msgpack
import numpy as np

from milepost_core.files.parsers import arrays
from milepost_core.files.parsers.limits import check_depth
from milepost_core.files.parsers.pytorch.keys import are_distinct_keys
from milepost_core.files.parsers.pytorch.pickles import Call, Global
from milepost_core.files.parsers.table import Table, dict_node
from milepost_core.files.source import Source
from milepost_core.format import dtypes
from milepost_core.format.dtypes import layout_of
from milepost_core.format.tree import Item, Node, holds_tensors

_DICTS = {"builtins:dict": "dict", "collections:OrderedDict": "ordered_dict"}
_NAMESPACES = {"argparse:Namespace": "namespace", "types:SimpleNamespace": "simple_namespace"}
_FACTORIES = {
    *(f"builtins:{name}" for name in ("bool", "int", "float", "complex", "str", "bytes")),
    *(f"builtins:{name}" for name in ("list", "tuple", "set", "frozenset", "dict")),
    *("collections:OrderedDict", "collections:Counter"),
}
_PATHS = {
    f"{module}:{pure}{system}Path"
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for system in ("Posix", "Windows")
}
_SCALARS = {f"numpy.{core}.multiarray:scalar" for core in ("core", "_core")}
_ARRAYS = {f"numpy.{core}.multiarray:_reconstruct" for core in ("core", "_core")}
_BUFFERS = {f"numpy.{core}.numeric:_frombuffer" for core in ("core", "_core")}


class PickledValues:
    """A value is paid for each time it is reached: the memo lets a short pickle name very many."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._enclosing: set[int] = set()

    def item(self, value: Any, depth: int = 0) -> Item:
        self.table.values.spend()
        if isinstance(value, bytes):
            return self.table.byte_string(Source.of_bytes(value))
        if isinstance(value, Global):
            return self.named(value.name)
        if not isinstance(value, tuple | Call):
            return self.table.scalar(value)
        check_depth(depth)
        if isinstance(value, tuple):
            return Node("tuple", None, self._items(value, depth + 1))
        if id(value) in self._enclosing:
            return self.table.scalar(f"<the enclosing {value.name}>")
        self._enclosing.add(id(value))
        item = self.called(value, depth + 1)
        self._enclosing.remove(id(value))
        return item

    def named(self, name: str) -> Item:
        return self.table.scalar(name)

    def called(self, call: Call, depth: int) -> Item:
        """`depth` is that of the values which the result holds."""
        for attempt in (self._mapping, self._sequence, self._leaf, self._numpy):
            if (item := attempt(call, depth)) is not None:
                return item
        parts: dict[str, Item] = {}
        if call.args:
            parts["args"] = self.item(call.args, depth)
        if call.appended:
            parts["items"] = Node("list", None, self._items(call.appended, depth + 1))
        if call.assigned:
            parts["entries"] = self._dict("dict", None, call.assigned, depth + 1)
        return self.described(call.name, parts, self.item(call.state, depth))

    def described(self, name: str, parts: dict[str, Item], state: Item) -> Node:
        """An object as a dict. Its attributes become entries where they can, so that names stay short."""
        entries = {"__class__": self.table.scalar(name), **parts}
        attributes = _by_name(state)
        if attributes is not None and entries.keys().isdisjoint(attributes):
            return dict_node(entries | attributes)
        return dict_node(entries if state is None else entries | {"__state__": state})

    def _items(self, values: Any, depth: int) -> list[Item]:
        return [self.item(value, depth) for value in values or ()]

    def _dict(self, kind: str, detail: Any, assigned: list[Any] | None, depth: int) -> Node:
        items = self._items(assigned, depth)
        keys, values = items[::2], items[1::2]
        if are_distinct_keys(keys):
            return Node(kind, detail, values, keys)
        pairs: list[Item] = [Node("tuple", None, list(pair)) for pair in zip(keys, values, strict=True)]
        return Node("list", None, pairs)

    def _mapping(self, call: Call, depth: int) -> Item:
        match call:
            case Call(name, (), None) if name in _DICTS:
                node = self._dict(_DICTS[name], None, call.assigned, depth)
            case Call("collections:Counter", (Call("builtins:dict", (), None, assigned),), None, None):
                node = self._dict("counter", None, assigned, depth)
            case Call("collections:defaultdict", () | (Global(),) as args, None):
                known = args and args[0].name in _FACTORIES
                factory = args[0].name.partition(":")[2] if args and known else None
                node = self._dict("defaultdict", {"factory": factory}, call.assigned, depth)
            case Call(name, (), None, None) if name in _NAMESPACES:
                state = self.item(call.state, depth)
                if (attributes := {} if state is None else _by_name(state)) is None:
                    return self.described(name, {}, state)
                return dict_node(attributes)._replace(kind=_NAMESPACES[name])
            case _:
                return None
        if (state := self.item(call.state, depth)) is None:
            return node
        if node.kind != "ordered_dict" or _by_name(state) is None or holds_tensors(state):
            return self.described(call.name, {"entries": node}, state)
        return node._replace(detail={"attributes": msgpack.unpackb(msgpack.packb(state))})

    def _sequence(self, call: Call, depth: int) -> Item:
        match call:
            case Call("builtins:list", (), values, None, None):
                return Node("list", None, self._items(values, depth))
            case Call("builtins:set" | "builtins:frozenset", (), values, None, None) | Call(
                "builtins:set" | "builtins:frozenset", (Call("builtins:list", (), values),), None
            ):
                members = self._items(values, depth)
                if not are_distinct_keys(members):
                    return Node("list", None, members)
                return Node(call.name.partition(":")[2], None, sorted(members, key=msgpack.packb))
            case Call("collections:deque", (), values, None, None):
                return Node("deque", {"maxlen": None}, self._items(values, depth))
            case Call("collections:deque", ((), int(limit)), values, None, None) if 0 <= limit < 2**63:
                return Node("deque", {"maxlen": int(limit)}, self._items(values, depth))
            case Call("builtins:range", (int(), int(), int(step))) if step:
                return Node("range", None, self._items(call.args, depth))
            case Call("builtins:slice", (int() | None, int() | None, int() | None)):
                return Node("slice", None, self._items(call.args, depth))
        return None

    def _leaf(self, call: Call, depth: int) -> Item:
        match call:
            case Call("builtins:complex", (float(real), float(imaginary))):
                return Node("complex", [real, imaginary])
            case Call("builtins:bytearray", ()):
                return Node("bytearray", b"")
            case Call("builtins:bytearray", (inner,)) if (data := self._bytes(inner)) is not None:
                return self.table.byte_string(Source.of_bytes(data), "bytearray")
            case Call(name, parts) if name in _PATHS:
                self.table.values.spend(len(parts))
                if all(type(part) is str and type(self.table.scalar(part)) is str for part in parts):
                    windows, pure = "Windows" in name, "Pure" in name
                    return Node("path", {"name": _joined(parts, windows), "windows": windows, "pure": pure})
        data = self._bytes(call)
        return None if data is None else self.table.byte_string(Source.of_bytes(data))

    def _bytes(self, value: Any) -> bytes | None:
        """Protocol 2, which torch.save uses, has no opcode for bytes."""
        match value:
            case bytes():
                return value
            case Call("builtins:bytes", ()):
                return b""
            case str():  # Python 2 wrote bytes, which happen to be UTF-8
                self.table.data.spend(len(value))
                return value.encode(errors="surrogatepass")
            case Call("_codecs:encode", (str(text), "latin1")):
                self.table.data.spend(len(text))
                try:
                    return text.encode("latin1")
                except UnicodeEncodeError:
                    return None
        return None

    def _numpy(self, call: Call, depth: int) -> Item:
        match call:
            case Call("numpy:dtype") if (dtype := _dtype(call)) is not None:
                return Node("numpy_dtype", layout_of(dtype))
            case Call(name, (spelled, content)) if name in _SCALARS:
                dtype, data = _dtype(spelled), self._bytes(content)
                if (
                    dtype
                    and dtype.isnative
                    and data
                    and len(data) == dtype.itemsize
                    and dtype.kind in "biufc"
                ):
                    with np.errstate(all="ignore"):
                        printed = str(np.frombuffer(data, dtype)[0])
                    return Node(
                        "numpy_scalar", {"dtype": dtypes.name_of(dtype), "data": data, "name": printed}
                    )
            case Call(name, _, None, None, (1, shape, spelled, bool(fortran), content)) if name in _ARRAYS:
                return self._array(content, spelled, shape, fortran)
            case Call(name, (content, spelled, shape, "C" | "F" as order)) if name in _BUFFERS:
                if isinstance(content, Call) and content.name == "builtins:bytearray" and content.args:
                    content = content.args[0]
                return self._array(content, spelled, shape, order == "F")
        return None

    def _array(self, content: Any, spelled: Any, shape: Any, fortran: bool) -> Item:
        if (dtype := _dtype(spelled)) is None or (data := self._bytes(content)) is None:
            return None
        return arrays.add_array(self.table, Source.of_bytes(data), dtype, shape, fortran)


def _by_name(item: Item) -> dict[str, Item] | None:
    if not isinstance(item, Node) or item.kind != "dict":
        return None
    names = [key for key in item.keys or () if isinstance(key, str)]
    values = item.values or []
    return dict(zip(names, values, strict=True)) if len(names) == len(values) else None


def _joined(parts: tuple[str, ...], windows: bool) -> str:
    separator = "\\" if windows else "/"
    head = [part if part.endswith(separator) else part + separator for part in parts[:-1]]
    return "".join([*head, *parts[-1:]]) or "."


def _dtype(value: Any) -> np.dtype[Any] | None:
    match value:
        case Call("numpy:dtype", (str(code), _, _), _, _, (3, "<" | ">" | "|" as order, None, None, *_)):
            return arrays.simple_dtype(order + code[:40])
    return None
