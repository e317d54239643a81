"""Makes new values from a checkpoint's tree. Within an object's state, they are checked against its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from milepost._state import containers, leaves
from milepost._state.backends.frameworks import FRAMEWORKS
from milepost._state.backends.jax import pytrees
from milepost._state.classes import ClassFinder
from milepost._state.deferred import Deferred, later, resolve
from milepost._state.forms import registry
from milepost._state.forms.tensors import TensorForm
from milepost._state.nodes import BOXED, malformed, unembed, unmark_record, well_formed, where
from milepost._state.record import loads_state_dict
from milepost._state.restore import module_keys, torch_state
from milepost._state.restore.build import Builder, call_user
from milepost._state.restore.mismatches import Mismatches
from milepost._state.restore.targets import Targets
from milepost._state.restore.tensors import ABSENT, TensorPlanner, as_array
from milepost.errors import DeserializeError
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import BLOB, TENSOR, Item, Node, Path, children, holds_tensors


class Scope(NamedTuple):
    device: Any
    # The value goes to a `load_state_dict`, which may keep and change its tensors, and places them itself.
    in_state: bool = False
    # Bytes may stream into the object's own tensors. That holds within a module's or an optimizer's state;
    # any other object may clear its tensors before it reads those that it is given.
    in_place: bool = False


STATE = Scope(None, in_state=True)


class Values:
    """`into_stateful` plans the load of an object that is met within another's state."""

    def __init__(
        self,
        targets: Targets,
        classes: ClassFinder,
        mismatches: Mismatches,
        convert_records: bool,
        into_stateful: Callable[[Item, Any, Path], Any],
    ) -> None:
        self.targets, self.mismatches, self.convert_records = targets, mismatches, convert_records
        self.builder, self.tensors = Builder(classes), TensorPlanner(targets, mismatches)
        self._into_stateful = into_stateful

    def new(self, item: Item, path: Path, scope: Scope, current: Any = ABSENT) -> Any:
        if isinstance(item, Omitted):
            if scope.in_state and current is ABSENT:
                self.mismatches.fatal(path, "keys leave this out, but its object needs it and has none yet")
            return current if scope.in_state else None
        if current is not ABSENT and loads_state_dict(type(current)) and unmark_record(item, path)[0] is None:
            # A state_dict() that holds another object, as wrappers of schedulers do, wants an object back.
            return self._into_stateful(item, current, path)
        return self._new_node(item, path, scope, current) if isinstance(item, Node) else item

    def _new_node(self, node: Node, path: Path, scope: Scope, current: Any) -> Any:
        name, inner = unmark_record(node, path)
        if name is not None and isinstance(inner, Node):
            # from_item is promised a whole item.
            cls = (
                self.builder.record_class(name, node)
                if self.convert_records and not is_partial(node)
                else None
            )
            value = self._new_node(inner, path, scope, ABSENT if node.kind == TENSOR else current)
            return value if cls is None else from_item(cls, value, path, scope.device)
        if node.kind == TENSOR and scope.in_state:
            return self.tensors.for_state(node, as_array(current), path, scope.in_place)
        if node.kind == TENSOR:
            return self.targets.fresh(node, path, scope.device, tie=True)
        if node.kind == BLOB:
            return self.targets.blob(node, path)
        if node.kind in containers.BASES:
            return self._new_composite(node, path, scope, current)
        with well_formed(node, path):
            return self._new_leaf(node, path, scope)

    def _new_composite(self, node: Node, path: Path, scope: Scope, current: Any) -> Any:
        """A container, or a value that was stored as one. Part of such a value loads as its container."""
        if form := registry.form_of(node):
            children = self.new(registry.bare(node), path, scope)
            if is_partial(node):
                return children
            native = not isinstance(form, TensorForm) or self.targets.is_native("torch", scope.device)
            static = self.static(node, path, scope)
            return self.builder.of_form(form, node, path, children, static, native)
        if type(node.detail) is dict and "form" in node.detail:
            raise DeserializeError(f"unknown form of value at {where(path)}; a newer Milepost may know it")
        if (cls := self.builder.pytree_class(node)) is not None and not is_partial(node):
            keys = tuple(self.entries(node, path, scope))
            static = self.static(node, path, scope) if "static" in node.detail else keys
            if pytrees.can_close(cls, static, keys):
                children = self._new_container(node._replace(detail=None), path, scope, current)
                close = functools.partial(pytrees.close_node, cls, static)
                return later(
                    [children], lambda parts: call_user(f"unflattening a {cls.__name__}", path, close, *parts)
                )
        return self._new_container(node, path, scope, current)

    def _new_container(self, node: Node, path: Path, scope: Scope, current: Any) -> Any:
        is_mapping = node.kind in containers.MAPPINGS
        if node.values is None or type(node.detail or {}) is not dict or (node.keys is None) == is_mapping:
            raise malformed(node, path)
        if node.kind in containers.SETS:
            members = [self._key(each, path, scope) for each in node.values]
            return self.builder.container(node, path, None, members, self.attributes(node, path, scope))
        entries, inside = self.entries(node, path, scope), {}
        if scope.in_state:
            inside = dict(current) if isinstance(current, Mapping) else containers.entries(current)
            if isinstance(current, Mapping) and is_mapping and not scope.in_place:
                for key in inside.keys() - module_keys.match(list(inside), list(entries)).keys():
                    if as_array(inside[key]) is not None:
                        self.mismatches.missing((*path, str(key)))
            if torch_state.is_module_state(current) or torch_state.is_optimizer_state(current):
                scope = scope._replace(in_place=True)
        elif node.kind in containers.DICTS:
            entries = {key: entry for key, entry in entries.items() if not isinstance(entry[1], Omitted)}
        values = [self.new(item, at, scope, inside.get(key, ABSENT)) for key, (at, item) in entries.items()]
        keys = list(entries) if is_mapping else None
        return self.builder.container(node, path, keys, values, self.attributes(node, path, scope))

    def _new_leaf(self, node: Node, path: Path, scope: Scope) -> Any:
        kind, detail = node.kind, node.detail
        if kind in leaves.KINDS:
            return leaves.from_leaf(node)
        if kind == BOXED:
            return self.new(unembed(detail["item"]), path, scope)
        if kind == "class":
            found = self.builder.classes.find(detail, lambda cls: True)
            return detail if found is None else found
        if kind == "enum" and (cls := self.builder.enum_class(detail["class"], detail["name"])) is not None:
            return cls.__members__[detail["name"]]
        if kind in ("enum", "flag"):
            value = self._inline(unembed(detail["value"]), path, scope)
            return self.builder.flag(detail["class"], value) if kind == "flag" else value
        if kind == "subclass":
            plain = self._inline(unembed(detail["item"]), path, scope)
            return self.builder.scalar_subclass(detail["class"], plain, self.attributes(node, path, scope))
        if (framework := kind.partition("_")[0]) in FRAMEWORKS:
            return FRAMEWORKS[framework].from_leaf(node, self.targets.is_native(framework, scope.device))
        raise DeserializeError(
            f"unknown kind of value {kind!r} at {where(path)}; a newer Milepost may know it"
        )

    # Keys and attributes hold no tensors, and so need not wait for them.

    def entries(self, node: Node, path: Path, scope: Scope) -> dict[Any, tuple[Path, Item]]:
        """A container's items by key or position, each with its path."""
        found = {}
        for label, item in children(node):
            key = self._key(label, path, scope) if isinstance(label, Node) else label
            if key in found:
                raise DeserializeError(f"two keys at {where(path)} load as {key!r}; is their class imported?")
            found[key] = ((*path, label), item)
        return found

    def static(self, node: Node, path: Path, scope: Scope) -> Any:
        return self._inline(unembed(node.detail.get("static")), path, scope)

    def attributes(self, node: Node, path: Path, scope: Scope) -> dict[str, Any]:
        if type(node.detail) is not dict or "attributes" not in node.detail:
            return {}
        found = self._inline(unembed(node.detail["attributes"]), path, scope)
        if type(found) is not dict or not all(type(name) is str for name in found):
            raise malformed(node, path)
        return found

    def _key(self, item: Item, path: Path, scope: Scope) -> Any:
        key = self._inline(item, path, scope)
        try:
            hash(key)
        except TypeError:
            missing = ", ".join(self.builder.classes.missing) or "none"
            raise DeserializeError(
                f"a key or set member at {where(path)} is not hashable (classes not found: {missing})"
            ) from None
        return key

    def _inline(self, item: Item, path: Path, scope: Scope) -> Any:
        if holds_tensors(item):
            raise DeserializeError(f"the checkpoint holds a tensor as a key or set member at {where(path)}")
        return resolve(self.new(item, path, scope))


def from_item(cls: Any, value: Any, path: Path, device: Any) -> Deferred:
    what = f"{cls.__name__}.from_item"
    return later([value], lambda parts: call_user(what, path, cls.from_item, parts[0], device))
