"""From an item tree to new objects."""

import collections
from collections.abc import Callable
from enum import Enum, Flag
from types import SimpleNamespace
from typing import Any, TypeAlias

from milepost._state import containers, leaves
from milepost._state.backends.frameworks import FRAMEWORKS
from milepost._state.classes import ClassFinder
from milepost._state.deferred import Pending, later, resolve, when_ready
from milepost._state.instances import assign, can_hold, is_rebuildable
from milepost._state.nodes import BOXED, MALFORMED, malformed, unembed, unmark_record, where
from milepost._state.record import fits_fields, is_derived, is_record
from milepost._state.restore.targets import Targets
from milepost.errors import DeserializeError, RecorderError
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import BLOB, TENSOR, Item, Node, Path, children, holds_tensors

# (key or position, item, path) -> the value there, maybe pending.
Child: TypeAlias = Callable[[Any, Item, Path], Any]


def call_user(what: str, path: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Warning:
        raise
    except Exception as error:
        raise DeserializeError(f"{what} failed at {where(path)}: {type(error).__name__}: {error}") from error


class Builder:
    """Makes each value at once if it can, else as a Pending one. Tensors are made with no contents yet."""

    def __init__(self, targets: Targets, classes: ClassFinder, device: Any, convert_records: bool) -> None:
        self.targets = targets
        self.classes = classes
        self.device = device
        self.convert_records = convert_records
        self.tie = True
        self._tuples: dict[tuple[str, ...], type] = {}

    def build(self, item: Item, path: Path, child: Child | None = None) -> Any:
        """`child`, if given, makes the values that a container holds."""
        if not isinstance(item, Node):
            return item
        if isinstance(item, Omitted):
            return None
        name, inner = unmark_record(item, path)
        if name is None:
            return self._plain(item, path, child)
        # from_item is promised a whole item.
        wanted = self.convert_records and not is_partial(item)
        cls = self.classes.find(name, lambda cls: _takes(cls, item)) if wanted else None
        value = self.build(inner, path, child)
        return value if cls is None else self.from_item(cls, value, path)

    def from_item(self, cls: Any, value: Any, path: Path) -> Pending:
        what, device = f"{cls.__name__}.from_item", self.device
        return later([value], lambda parts: call_user(what, path, cls.from_item, parts[0], device))

    def entries(self, node: Node, path: Path) -> dict[Any, tuple[Path, Item]]:
        """A container's items by key or position, each with its path."""
        found = {}
        for label, item in children(node):
            key = self._key(label, path) if isinstance(label, Node) else label
            if key in found:
                raise DeserializeError(f"two keys at {where(path)} load as {key!r}; is their class imported?")
            found[key] = ((*path, label), item)
        return found

    def attributes(self, node: Node, path: Path) -> dict[str, Any]:
        if type(node.detail) is not dict or "attributes" not in node.detail:
            return {}
        found = self.inline(unembed(node.detail["attributes"]), path)
        if type(found) is not dict or not all(type(name) is str for name in found):
            raise malformed(node, path)
        return found

    def inline(self, item: Item, path: Path) -> Any:
        """A value that holds no tensors, and so need not wait for them."""
        if holds_tensors(item):
            raise DeserializeError(f"the checkpoint holds a tensor as a key or set member at {where(path)}")
        return resolve(self.build(item, path))

    def _key(self, item: Item, path: Path) -> Any:
        key = self.inline(item, path)
        try:
            hash(key)
        except TypeError:
            missing = ", ".join(self.classes.missing) or "none"
            raise DeserializeError(
                f"a key or set member at {where(path)} is not hashable (classes not found: {missing})"
            ) from None
        return key

    def _plain(self, node: Node, path: Path, child: Child | None) -> Any:
        if node.kind == TENSOR:
            return self.targets.fresh(node, path, self.device, tie=self.tie)
        if node.kind == BLOB:
            return self.targets.blob(node, path)
        if node.kind in containers.BASES:
            return self._container(node, path, child)
        try:
            return self._leaf(node, path)
        except MALFORMED as error:
            if isinstance(error, RecorderError):
                raise
            raise malformed(node, path) from error

    def _leaf(self, node: Node, path: Path) -> Any:
        kind, detail = node.kind, node.detail
        if kind in leaves.KINDS:
            return leaves.from_leaf(node)
        if kind == BOXED:
            return self.build(unembed(detail["item"]), path)
        if kind == "class":
            found = self.classes.find(detail, lambda cls: True)
            return detail if found is None else found
        if kind in ("enum", "flag"):
            return self._enum(node, path)
        if kind == "subclass":
            plain, extra = self.inline(unembed(detail["item"]), path), self.attributes(node, path)
            base: Any = type(plain)
            if base not in (int, float, complex, str, bytes):
                raise malformed(node, path)
            cls = self.classes.find(detail["class"], lambda cls: _rebuilds(cls, base, list(extra)))
            if cls is None:
                return plain
            assign(value := base.__new__(cls, plain), extra)
            return value
        if (framework := kind.partition("_")[0]) in FRAMEWORKS:
            return FRAMEWORKS[framework].from_leaf(node, self.targets.is_native(framework, self.device))
        raise DeserializeError(
            f"unknown kind of value {kind!r} at {where(path)}; a newer Milepost may know it"
        )

    def _enum(self, node: Node, path: Path) -> Any:
        name, stored = node.detail["name"], unembed(node.detail["value"])
        cls: Any
        if node.kind == "enum":
            cls = self.classes.find(
                node.detail["class"], lambda c: issubclass(c, Enum) and name in c.__members__
            )
            return self.inline(stored, path) if cls is None else cls.__members__[name]
        bits = self.inline(stored, path)
        cls = self.classes.find(node.detail["class"], lambda cls: _has_flags(cls, bits))
        return bits if cls is None else cls(bits)

    def _container(self, node: Node, path: Path, child: Child | None) -> Any:
        kind, detail = node.kind, node.detail or {}
        if (
            node.values is None
            or type(detail) is not dict
            or (node.keys is None) == (kind in containers.MAPPINGS)
        ):
            raise malformed(node, path)
        if kind in containers.SETS:
            keys, values = None, [self._key(each, path) for each in node.values]
        else:
            entries = self.entries(node, path)
            if kind in containers.DICTS and child is None:
                entries = {key: entry for key, entry in entries.items() if not isinstance(entry[1], Omitted)}
            keys = None if node.keys is None else list(entries)
            values = [
                self.build(item, at) if child is None else child(key, item, at)
                for key, (at, item) in entries.items()
            ]
        extra = self.attributes(node, path)

        def make(values: list[Any]) -> Any:
            try:
                value = containers.put_together(kind, cls, containers.Parts(detail, keys, values))
                if extra and can_hold(cls, list(extra)):
                    assign(value, extra)
            except MALFORMED as error:
                raise malformed(node, path) from error
            return value

        try:
            kind, cls = self._class(kind, detail, keys or [], list(extra))
        except MALFORMED as error:
            raise malformed(node, path) from error
        return when_ready(values, make)

    def _class(
        self, kind: str, detail: dict[str, Any], keys: list[Any], extra: list[str]
    ) -> tuple[str, type]:
        """The class to build, or its stand-in, with the kind to build it as."""
        base = containers.BASES[kind]
        if kind not in containers.DICTS and not all(type(key) is str for key in keys):
            raise TypeError("a field's name must be a string")
        if "class" not in detail and kind not in ("namedtuple", "dataclass"):
            return kind, base

        def fits(cls: type) -> bool:
            if not _rebuilds(cls, base, keys if kind in containers.OBJECTS else extra):
                return False
            if kind == "dataclass":
                fields = containers.dataclass_fields(cls)
                return fields is not None and set(fields) == set(detail["fields"])
            return kind != "namedtuple" or containers.tuple_fields(cls) == keys

        if (cls := self.classes.find(detail["class"], fits)) is not None:
            return kind, cls
        if kind == "namedtuple":
            return kind, self._stand_in_tuple(detail["class"], keys)
        return ("simple_namespace", SimpleNamespace) if kind == "dataclass" else (kind, base)

    def _stand_in_tuple(self, stored_name: str, fields: list[str]) -> type:
        key = (stored_name, *fields)
        if key not in self._tuples:
            make: Any = collections.namedtuple
            cls = self._tuples[key] = make("StandIn", fields, rename=True)
            cls.__name__ = cls.__qualname__ = stored_name.replace(":", ".").rpartition(".")[2]
        return self._tuples[key]


def _takes(cls: type, node: Node) -> bool:
    return is_record(cls) and (not is_derived(cls) or fits_fields(cls, node.keys or []))


def _rebuilds(cls: type, base: type, names: list[str]) -> bool:
    return is_rebuildable(cls, base) and not issubclass(cls, Enum) and can_hold(cls, names)


def _has_flags(cls: type, bits: Any) -> bool:
    if not issubclass(cls, Flag) or type(bits) is not int:
        return False
    try:
        return bool(cls(bits).value == bits)
    except (TypeError, ValueError):
        return False
