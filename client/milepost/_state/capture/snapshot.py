"""From live objects to an item tree and a table of tensors."""

import random
from collections.abc import Mapping
from enum import Enum, Flag
from typing import Any

import msgpack

from milepost._state import classes, containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.jax import pytrees
from milepost._state.backends.torch import loaders
from milepost._state.capture.table import TensorTable
from milepost._state.forms import registry
from milepost._state.forms.generators import generator_kind
from milepost._state.instances import attributes, is_rebuildable
from milepost._state.nodes import Refusal, mark_record, where
from milepost._state.precision import PrecisionSettings, as_settings
from milepost._state.record import has_state_dict, is_derived, is_record
from milepost.errors import UnsupportedRecord
from milepost_core.engine.tensors import Snapshot
from milepost_core.format.tree import MAX_DEPTH, MAX_INLINE_BYTES, Item, Node, Path, embed

# How to get the plain value out of a subclass's instance, whatever it overrides.
_PLAIN: dict[type, Any] = {
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}


def snapshot(record: object, settings: PrecisionSettings | None, *, convert_records: bool = True) -> Snapshot:
    """Copy everything but the tensors' data, or raise UnsupportedRecord naming what cannot be stored."""
    walk = _Walk(as_settings(settings), convert_records)
    tree, table = walk.item(record, (), inline=False), walk.table
    return Snapshot(tree, table.sources, None, table.split, table.elsewhere)


class _Walk:
    """Where `inline` is set the value is a key, a set member or part of a detail, and holds no tensors."""

    def __init__(self, settings: PrecisionSettings, convert_records: bool) -> None:
        self.table = TensorTable(settings.float_dtype)
        self._settings = settings
        self._convert_records = convert_records
        self._ancestors: set[int] = set()

    def item(self, value: Any, path: Path, inline: bool) -> Item:
        if leaves.is_primitive(value):
            primitive: Item = value
            return primitive
        try:
            if id(value) in self._ancestors:
                raise Refusal(
                    "it contains itself", "Break the cycle, or make the object that holds it a Record"
                )
            if len(self._ancestors) > MAX_DEPTH:
                raise Refusal(f"it is nested more than {MAX_DEPTH} deep", "Flatten it, or make it a Record")
            self._ancestors.add(id(value))
            try:
                return self._convert(value, path, inline)
            finally:
                self._ancestors.remove(id(value))
        except Refusal as refusal:
            raise UnsupportedRecord(f"cannot store {where(path)}: {refusal}") from None
        except UnsupportedRecord as error:
            if not hasattr(type(value), "to_dict") or "to_dict()" in str(error):
                raise
            raise UnsupportedRecord(f"{error}. Or store to_dict() of {where(path)} in its place") from None

    def _convert(self, value: Any, path: Path, inline: bool) -> Item:
        cls = type(value)
        try:
            array = frameworks.wrap(value)
        except Refusal:
            if (formed := registry.open_array(value)) is None:
                raise
            return self._formed(cls, formed, path, inline)
        if array is not None:
            if inline:
                raise Refusal("a tensor cannot be a key, a set member or a container's attribute")
            return self.table.add_tensor(array)
        if cls in (bytes, bytearray) and len(value) > MAX_INLINE_BYTES and not inline:
            return self.table.add_blob(value)
        if cls is bytes:
            return bytes(value)
        if (leaf := leaves.to_leaf(value) or frameworks.to_leaf(value)) is not None:
            return leaf
        if isinstance(value, type):
            return Node("class", classes.remember(value))
        if is_record(cls) and (self._convert_records or not is_derived(cls)):
            self._require_conversion(f"{cls.__name__} is a Record", "into_item(settings)")
            return mark_record(
                self.item(value.into_item(self._settings), path, inline), classes.remember(cls)
            )
        if has_state_dict(cls):
            self._require_conversion(f"{cls.__name__} is an object with state_dict()", "state_dict()")
            if inline:
                raise Refusal("an object with state cannot be a key, a set member or a container's attribute")
            self.table.note_frozen(value)
            return self.item(loaders.state_of(value), path, inline)
        if isinstance(value, Enum):
            return self._enum(value, path)
        if kind := containers.kind_of(value):
            return self._container(kind, value, path, inline)
        if opened := pytrees.open_node(value):
            return self._pytree(cls, opened, path, inline)
        for base, plain in _PLAIN.items():
            if isinstance(value, base):
                item = embed(self.item(plain(value), path, inline=True))
                detail = {"item": item, **self._identity(value, base, path)}
                return Node("subclass", detail if isinstance(item, list) else {**detail, "name": str(item)})
        if formed := registry.open_value(value):
            return self._formed(cls, formed, path, inline)
        if generator_kind(value) and not isinstance(value, random.SystemRandom):
            raise Refusal("it is a random generator", "Store RngState(generator)")
        raise Refusal(f"only pickle could save a {cls.__module__}.{cls.__qualname__}")

    def _require_conversion(self, what: str, method: str) -> None:
        if not self._convert_records:
            raise Refusal(
                f"{what}, and save_item takes only plain items", f"Use record(), or pass its {method}"
            )

    def _container(self, kind: str, value: Any, path: Path, inline: bool) -> Node:
        detail, keys, values = containers.take_apart(kind, value)
        base = containers.BASES[kind]
        detail |= self._identity(value, base, path, with_attributes=kind not in containers.OBJECTS)
        if kind == "dataclass" and (
            code := [
                name for name in pytrees.static_fields(value) if not self._can_store(attributes(value)[name])
            ]
        ):
            # Such as the functions in a Flax TrainState, which a template will supply.
            kept = {name: each for name, each in attributes(value).items() if name not in code}
            keys, values = list(kept), list(kept.values())
            detail |= {"fields": [name for name in detail["fields"] if name not in code], "left_out": code}
        if kind in containers.SETS:
            members = [self.item(each, path, inline=True) for each in values]
            return Node(kind, detail or None, sorted(members, key=msgpack.packb))
        if kind in containers.OBJECTS and not all(type(key) is str for key in keys or ()):
            raise Refusal("it has an attribute whose name is not a string")
        names = keys and [self.item(key, path, inline=True) for key in keys]
        labelled = enumerate(values) if names is None else zip(names, values, strict=True)
        items = [self.item(each, (*path, label), inline) for label, each in labelled]
        return Node(kind, detail or None, items, names)

    def _pytree(self, cls: type, opened: pytrees.Opened, path: Path, inline: bool) -> Node:
        node = self._container("dict", opened.children, path, inline)
        detail = {"class": classes.remember(cls)}
        is_implied = (
            opened.is_mapping and issubclass(cls, Mapping) and opened.static == tuple(opened.children)
        )
        if not is_implied and self._can_store(opened.static, inline=True):
            detail["static"] = embed(self.item(opened.static, path, inline=True))
        return node._replace(detail=detail)

    def _formed(self, cls: type, opened: registry.Opened, path: Path, inline: bool) -> Node:
        children, static = opened.parts
        node = self._container(containers.kind_of(children) or "", children, path, inline)
        detail = {"class": classes.remember(cls), "form": opened.form.name}
        detail["static"] = embed(self.item(static, path, inline=True))
        return node._replace(detail=(node.detail or {}) | detail)

    def _can_store(self, value: object, inline: bool = False) -> bool:
        trial = _Walk(as_settings(None), self._convert_records)
        trial._ancestors = self._ancestors
        try:
            trial.item(value, (), inline)
        except UnsupportedRecord:
            return False
        return True

    def _identity(
        self, value: object, base: type, path: Path, with_attributes: bool = True
    ) -> dict[str, Any]:
        """What an instance has beyond its built-in value: its class and its attributes."""
        cls = type(value)
        detail: dict[str, Any] = {}
        if cls is not base:
            if not is_rebuildable(cls, base):
                raise Refusal(f"a {cls.__module__}.{cls.__qualname__} cannot be rebuilt without its own code")
            detail["class"] = classes.remember(cls)
        found = attributes(value) if with_attributes and (cls is not base or cls.__dictoffset__) else {}
        if cls is not base and isinstance(value, dict) and (names := containers.mirrored(value)):
            detail["mirrored"] = names
            for name in names if isinstance(names, list) else list(found):
                del found[name]
        if found:
            detail["attributes"] = embed(self.item(found, path, inline=True))
        return detail

    def _enum(self, member: Enum, path: Path) -> Node:
        detail = {"class": classes.remember(type(member)), "name": member.name or str(member.value)}
        try:
            value = embed(self.item(member.value, path, inline=True))
        except UnsupportedRecord:
            value = member.name  # only ever a stand-in, as the name is what finds the member
        if not isinstance(member, Flag) and type(member).__members__.get(member.name) is not member:
            raise Refusal(f"it is not one of the declared members of {type(member).__name__}")
        return Node("flag" if isinstance(member, Flag) else "enum", {**detail, "value": value})
