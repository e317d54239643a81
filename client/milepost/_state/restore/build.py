"""Makes one value from its node and from parts that have been made already."""

import collections
from collections.abc import Callable, Mapping
from enum import Enum, Flag
from types import SimpleNamespace
from typing import Any

from milepost._state import containers
from milepost._state.backends.jax import pytrees
from milepost._state.classes import ClassFinder
from milepost._state.deferred import later, when_ready
from milepost._state.forms.form import Form, Parts
from milepost._state.instances import assign, can_hold, is_rebuildable
from milepost._state.nodes import well_formed, where
from milepost._state.record import fits_fields, is_derived, is_record
from milepost.errors import DeserializeError
from milepost_core.format.tree import Node, Path


def call_user(what: str, path: Path, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Warning:
        raise
    except Exception as error:
        raise DeserializeError(f"{what} failed at {where(path)}: {type(error).__name__}: {error}") from error


class Builder:
    def __init__(self, classes: ClassFinder) -> None:
        self.classes = classes
        self._tuples: dict[tuple[str, ...], type] = {}

    def record_class(self, name: str, node: Node) -> type | None:
        return self.classes.find(
            name, lambda cls: is_record(cls) and (not is_derived(cls) or fits_fields(cls, node.keys or []))
        )

    def enum_class(self, name: str, member: str) -> Any:
        return self.classes.find(name, lambda cls: issubclass(cls, Enum) and member in cls.__members__)

    def flag(self, name: str, bits: Any) -> Any:
        cls = self.classes.find(name, lambda cls: _has_flags(cls, bits))
        return bits if cls is None else cls(bits)

    def scalar_subclass(self, name: str, plain: Any, extra: dict[str, Any]) -> Any:
        base: Any = type(plain)
        if base not in (int, float, complex, str, bytes):
            raise TypeError("not a scalar")
        if (cls := self.classes.find(name, lambda cls: _rebuilds(cls, base, list(extra)))) is None:
            return plain
        assign(value := base.__new__(cls, plain), extra)
        return value

    def container(
        self, node: Node, path: Path, keys: list[Any] | None, values: list[Any], extra: dict[str, Any]
    ) -> Any:
        """It is deferred if any of its values is."""
        detail = node.detail or {}
        with well_formed(node, path):
            kind, cls = self._class(node.kind, detail, keys or [], list(extra))

        def make(values: list[Any]) -> Any:
            with well_formed(node, path):
                value = containers.put_together(kind, cls, containers.Parts(detail, keys, values))
                if extra and can_hold(cls, list(extra)):
                    assign(value, extra)
                if cls is not containers.BASES[kind] and kind in containers.DICTS:
                    containers.mirror(value, detail.get("mirrored", []))
            return value

        return when_ready(values, make)

    def of_form(self, form: Form, node: Node, path: Path, children: Any, static: Any, native: bool) -> Any:
        """It is always deferred, since a form may look at its children's values."""
        with well_formed(node, path):
            cls = self.classes.find(node.detail["class"], form.fits) if native else None

        def make(values: list[Any]) -> Any:
            with well_formed(node, path):
                parts = Parts(values[0], static)
                return form.stand_in(parts) if cls is None else form.put_together(cls, parts)

        return later([children], make)

    def pytree_class(self, node: Node) -> type | None:
        """The class of a node that JAX took apart, if it is at hand and its static data is known."""
        match node.kind, node.detail:
            case "dict", {"class": str(name)}:
                cls = self.classes.peek(name, pytrees.is_custom_class)
                return cls if cls and ("static" in node.detail or issubclass(cls, Mapping)) else None
        return None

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


def _rebuilds(cls: type, base: type, names: list[str]) -> bool:
    return is_rebuildable(cls, base) and not issubclass(cls, Enum) and can_hold(cls, names)


def _has_flags(cls: type, bits: Any) -> bool:
    if not issubclass(cls, Flag) or type(bits) is not int:
        return False
    try:
        return bool(cls(bits).value == bits)
    except (TypeError, ValueError):
        return False
