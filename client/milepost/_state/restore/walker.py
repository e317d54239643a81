"""The one walk over a checkpoint's tree, beside a template where there is one.

It changes nothing. Tensors are made without their contents, and all else that needs those is `Deferred`.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from milepost._state import containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.frameworks import FRAMEWORKS
from milepost._state.backends.jax import pytrees
from milepost._state.backends.torch import loaders
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.classes import ClassFinder
from milepost._state.deferred import Deferred, later, resolve
from milepost._state.forms import registry
from milepost._state.forms.form import Parts
from milepost._state.forms.tensors import TensorForm
from milepost._state.nodes import BOXED, Refusal, malformed, unembed, unmark_record, well_formed, where
from milepost._state.record import has_state_dict, is_derived, is_record, loads_state_dict
from milepost._state.restore import module_keys, torch_state
from milepost._state.restore.build import Builder, call_user
from milepost._state.restore.contents import is_data, is_same, is_scalar, shared_jax_parts, walk
from milepost._state.restore.mismatches import Mismatches, describe
from milepost._state.restore.modules import ModuleLoad, tied_keys
from milepost._state.restore.refilling import refill, update
from milepost._state.restore.targets import Targets
from milepost._state.restore.tensors import ABSENT, TensorPlanner, as_array, is_weight
from milepost._state.rng import RngState
from milepost.errors import DeserializeError
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import BLOB, TENSOR, Item, Node, Path, children, holds_tensors

_log = logging.getLogger("milepost")


class _Scope(NamedTuple):
    device: Any
    # The value goes to a `load_state_dict`, which may keep and change its tensors, and places them itself.
    in_state: bool = False
    # Bytes may stream into the object's own tensors. That holds within a module's or an optimizer's state;
    # any other object may clear its tensors before it reads those that it is given.
    in_place: bool = False


_STATE = _Scope(None, in_state=True)


class Walker:
    def __init__(
        self,
        targets: Targets,
        classes: ClassFinder,
        mismatches: Mismatches,
        device: Any,
        convert_records: bool,
        resuming: bool,
    ) -> None:
        self._targets, self._mismatches, self._top = targets, mismatches, _Scope(device)
        self._convert_records, self._resuming = convert_records, resuming
        self._builder, self._tensors = Builder(classes), TensorPlanner(targets, mismatches)
        # The containers to copy, and not to change, by their ids.
        self._borrowed: dict[int, object] = {}
        # Loads that wait for all the others, any of which may draw random numbers.
        self.last: list[Deferred] = []

    def plan(self, tree: Item, template: Any) -> Any:
        self._offer_classes(template)
        self._borrowed = shared_jax_parts(template)
        return self._into(tree, template, ())

    # Where the template has a value, it is kept and filled.

    def _into(self, item: Item, template: Any, path: Path) -> Any:
        cls = type(template)
        if isinstance(item, Omitted):
            return template
        try:
            array = frameworks.wrap_template(template)
        except Refusal as refusal:
            if formed := registry.open_array(template):
                return self._into_formed(item, formed, template, path)
            self._mismatches.fatal(path, f"cannot load into this tensor: {refusal}")
            return template
        if array is not None:
            return self._tensors.for_template(item, array, path)
        is_marked = unmark_record(item, path)[0] is not None
        if (
            is_record(cls)
            and not is_derived(cls)
            and not isinstance(template, type)
            and (is_marked or not loads_state_dict(cls))
        ):
            return self._into_record(item, template, path)
        if loads_state_dict(cls) and not (is_derived(cls) and is_marked):
            return self._into_stateful(item, template, path)
        if not has_state_dict(cls) and (opened := pytrees.open_custom(template)):
            return self._into_pytree(item, opened, template, path)
        kind = containers.kind_of(template)
        is_other = kind is None and not is_scalar(template)
        if is_other and not has_state_dict(cls) and (formed := registry.open_value(template)):
            return self._into_formed(item, formed, template, path)
        if is_other or (has_state_dict(cls) and not is_derived(cls)):
            self._mismatches.fatal(
                path, f"cannot load into a {cls.__name__}: it is no Record and has no load_state_dict"
            )
            return template
        if kind is not None and (form := registry.form_of(item)) and form.is_structure:
            item = registry.bare(item)
        count = len(item.values or ()) if isinstance(item, Node) else 0
        if kind is not None and (not is_data(kind, template, count) or (template and is_partial(item))):
            return self._into_container(item, kind, template, path)
        if kind == "deque" and template.maxlen is not None and count > template.maxlen:
            self._mismatches.unusable(
                path, f"{count} items in the checkpoint, room for {template.maxlen} in the deque"
            )
            return template
        value = self._new(item, path, self._top)
        if (kind is None and cls is not bytearray) or id(template) in self._borrowed:
            return value
        return later([value], lambda parts: refill(template, parts[0]))

    def _into_record(self, item: Item, template: Any, path: Path) -> Any:
        if is_partial(item):
            self._mismatches.fatal(path, "keys select only part of this Record; name all of it or none")
            return template
        value = self._new(unmark_record(item, path)[1], path, self._top)
        return _from_item(type(template), value, path, self._top.device) if self._convert_records else value

    def _into_pytree(self, item: Item, opened: pytrees.Opened, template: Any, path: Path) -> Any:
        name = type(template).__name__
        if not isinstance(item, Node) or item.kind not in containers.DICTS or item.keys is None:
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a {name} in the template")
            return template
        if type(item.detail) is dict and "static" in item.detail and not opened.is_mapping:
            self._offer_classes(opened.static)
            if not is_same(static := self._static(item, "static", path, self._top), opened.static):
                self._mismatches.if_strict(
                    path, f"static data {static!r} in the checkpoint, {opened.static!r} in the template"
                )
        if self._resuming or not opened.is_mapping:
            for key, (at, _) in self._entries(item, path, self._top).items():
                if key not in opened.children:
                    self._mismatches.unused(at, f"the {name}")
        # The node may hand out its own dicts, as a FrozenDict does.
        self._borrowed |= {id(each): each for each in walk(opened.children)}

        def rebuild(parts: list[Any]) -> Any:
            children = [parts[0][key] for key in opened.children]
            return call_user(f"unflattening a {name}", path, opened.structure.unflatten, children)

        return later([self._into_container(item, "dict", opened.children, path)], rebuild)

    def _into_container(self, item: Item, kind: str, template: Any, path: Path) -> Any:
        by_name = kind in containers.MAPPINGS
        if (
            not isinstance(item, Node)
            or item.values is None
            or item.kind not in containers.BASES
            or (item.keys is not None) != by_name
        ):
            wanted = type(template).__name__
            self._count_as_wanted(template)
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a {wanted} in the template")
            return template
        stored, current = self._entries(item, path, self._top), containers.entries(template)
        if (not by_name or kind == "namedtuple") and len(stored) > len(current):
            self._mismatches.if_strict(
                path, f"{len(stored)} items in the checkpoint, {len(current)} in the template"
            )
        # A dataclass's other attributes, such as cached properties, may come and go.
        required = containers.dataclass_fields(type(template)) if kind == "dataclass" else None
        left_out = item.detail.get("left_out", ()) if type(item.detail) is dict else ()
        keys, parts, tied = [], [], tied_keys(current, stored)
        for key, value in current.items():
            if key in stored:
                at, child = stored[key]
                keys.append(key)
                parts.append(self._into(child, value, at))
            elif (required is None or key in required) and key not in left_out and key not in tied:
                self._mismatches.missing((*path, key if leaves.is_primitive(key) else repr(key)))
                self._count_as_wanted(value)
        if self._resuming and isinstance(template, dict):
            if torch_state.is_optimizer_state(template):
                _log.warning(
                    "milepost: %s is a copy of an optimizer's state; resume the optimizer itself", where(path)
                )
            # What a dict within the state has gained must not be lost; the next save would make that final.
            for key in [key for key in stored if key not in current] if path else []:
                at, child = stored[key]
                keys.append(key)
                parts.append(self._new(child, at, self._top))
        borrowed = id(template) in self._borrowed
        return later(
            parts,
            lambda values: update(kind, template, current, dict(zip(keys, values, strict=True)), borrowed),
        )

    def _count_as_wanted(self, template: Any) -> None:
        """For a part of the template that is left as it is."""
        for each in walk(template):
            self._mismatches.tensors.wanted += is_weight(as_array(each))
            if torch_state.is_module(each):
                self._mismatches.weights.wanted += len(list(each.parameters()))

    def _into_stateful(self, item: Item, owner: Any, path: Path) -> Any:
        if isinstance(owner, RngState):
            if is_partial(item):
                self._mismatches.fatal(path, "keys select only part of this RngState; name all of it or none")
            elif problem := owner._mismatch(state := self._new(item, path, _STATE)):
                self._mismatches.unusable(path, problem)
            else:
                self.last.append(_load(owner, state, path))
            return owner
        torch, name = torch_tensors.imported(), type(owner).__name__
        can_ask = has_state_dict(type(owner)) and not loaders.is_data_loader(owner)
        current = call_user(f"{name}.state_dict", path, owner.state_dict) if can_ask else ABSENT
        self._offer_classes(current)
        if isinstance(current, Mapping):
            if not (isinstance(item, Node) and item.keys is not None):
                self._count_as_wanted(owner)
                self._mismatches.unusable(
                    path, f"{describe(item)} in the checkpoint, a {name} in the template"
                )
                return owner
            if torch_state.is_module(owner):
                return self._into_module(item, owner, current, path)
        if torch is not None and isinstance(owner, torch.optim.Optimizer):
            owners = torch_state.check_optimizer(owner, item, path, self._targets, self._mismatches)
            if owners is None:
                return owner
            self._tensors.parameters |= owners
        return _load(owner, self._new(item, path, _STATE, current), path)

    def _into_module(self, node: Node, module: Any, current: Mapping[Any, Any], path: Path) -> Deferred:
        def new(item: Item, at: Path, own: Any) -> Any:
            return self._new(item, at, _STATE, own)

        stored, versions = (
            self._entries(node, path, _STATE),
            self._attributes(node, path, _STATE).get("_metadata"),
        )
        return ModuleLoad(
            module, current, stored, versions, path, self._targets, self._mismatches, new
        ).plan()

    def _into_formed(self, item: Item, opened: registry.Opened, template: Any, path: Path) -> Any:
        form, (children, static) = opened
        problem: str | None = (
            f"{describe(item)} in the checkpoint, a {type(template).__name__} in the template"
        )
        is_alike = isinstance(item, Node) and registry.form_of(item) is form
        if isinstance(item, Node) and is_alike:
            static = self._static(item, "static", path, self._top)
            with well_formed(item, path):
                problem = form.misfit(template, static)
                children = children if problem else form.children_like(template, static, children)
        if (
            form.is_structure
            and isinstance(item, Node)
            and item.values is not None
            and not (is_alike and problem)
        ):
            loaded = self._into(registry.bare(item), children, path)
        elif not problem and not is_partial(item):
            loaded = self._new(registry.bare(item), path, _Scope(torch_tensors.device_of(template)))
        else:
            self._mismatches.unusable(path, problem or "keys select only part of it")
            return template
        what = f"restoring a {type(template).__name__}"
        return later(
            [loaded], lambda done: call_user(what, path, form.refill, template, Parts(done[0], static))
        )

    # Elsewhere a new value is made. Within an object's state, it is checked against the `current` one.

    def _new(self, item: Item, path: Path, scope: _Scope, current: Any = ABSENT) -> Any:
        if isinstance(item, Omitted):
            if scope.in_state and current is ABSENT:
                self._mismatches.fatal(path, "keys leave this out, but its object needs it and has none yet")
            return current if scope.in_state else None
        if current is not ABSENT and loads_state_dict(type(current)) and unmark_record(item, path)[0] is None:
            # A state_dict() that holds another object, as wrappers of schedulers do, wants an object back.
            return self._into_stateful(item, current, path)
        return self._new_node(item, path, scope, current) if isinstance(item, Node) else item

    def _new_node(self, node: Node, path: Path, scope: _Scope, current: Any) -> Any:
        name, inner = unmark_record(node, path)
        if name is not None and isinstance(inner, Node):
            # from_item is promised a whole item.
            cls = (
                self._builder.record_class(name, node)
                if self._convert_records and not is_partial(node)
                else None
            )
            value = self._new_node(inner, path, scope, ABSENT if node.kind == TENSOR else current)
            return value if cls is None else _from_item(cls, value, path, scope.device)
        if node.kind == TENSOR and scope.in_state:
            return self._tensors.for_state(node, as_array(current), path, scope.in_place)
        if node.kind == TENSOR:
            return self._targets.fresh(node, path, scope.device, tie=True)
        if node.kind == BLOB:
            return self._targets.blob(node, path)
        if node.kind in containers.BASES:
            return self._new_composite(node, path, scope, current)
        with well_formed(node, path):
            return self._new_leaf(node, path, scope)

    def _new_composite(self, node: Node, path: Path, scope: _Scope, current: Any) -> Any:
        """A container, or a value that was stored as one. Part of such a value loads as its container."""
        if form := registry.form_of(node):
            children = self._new(registry.bare(node), path, scope)
            if is_partial(node):
                return children
            native = not isinstance(form, TensorForm) or self._targets.is_native("torch", scope.device)
            static = self._static(node, "static", path, scope)
            return self._builder.of_form(form, node, path, children, static, native)
        if type(node.detail) is dict and "form" in node.detail:
            raise DeserializeError(f"unknown form of value at {where(path)}; a newer Milepost may know it")
        if (cls := self._builder.pytree_class(node)) is None or is_partial(node):
            return self._new_container(node, path, scope, current)
        children = self._new_container(node._replace(detail=None), path, scope, current)
        has_static = "static" in node.detail
        static = (
            self._static(node, "static", path, scope)
            if has_static
            else tuple(self._entries(node, path, scope))
        )
        what = f"rebuilding a {cls.__name__} without a template"

        return later(
            [children], lambda parts: call_user(what, path, pytrees.close_node, cls, static, parts[0])
        )

    def _new_container(self, node: Node, path: Path, scope: _Scope, current: Any) -> Any:
        is_mapping = node.kind in containers.MAPPINGS
        if node.values is None or type(node.detail or {}) is not dict or (node.keys is None) == is_mapping:
            raise malformed(node, path)
        if node.kind in containers.SETS:
            members = [self._key(each, path, scope) for each in node.values]
            return self._builder.container(node, path, None, members, self._attributes(node, path, scope))
        entries, inside = self._entries(node, path, scope), {}
        if scope.in_state:
            inside = dict(current) if isinstance(current, Mapping) else containers.entries(current)
            if isinstance(current, Mapping) and is_mapping and not scope.in_place:
                for key in inside.keys() - module_keys.match(list(inside), list(entries)).keys():
                    if as_array(inside[key]) is not None:
                        self._mismatches.missing((*path, str(key)))
            if torch_state.is_module_state(current) or torch_state.is_optimizer_state(current):
                scope = scope._replace(in_place=True)
        elif node.kind in containers.DICTS:
            entries = {key: entry for key, entry in entries.items() if not isinstance(entry[1], Omitted)}
        values = [self._new(item, at, scope, inside.get(key, ABSENT)) for key, (at, item) in entries.items()]
        keys = list(entries) if is_mapping else None
        return self._builder.container(node, path, keys, values, self._attributes(node, path, scope))

    def _new_leaf(self, node: Node, path: Path, scope: _Scope) -> Any:
        kind, detail = node.kind, node.detail
        if kind in leaves.KINDS:
            return leaves.from_leaf(node)
        if kind == BOXED:
            return self._new(unembed(detail["item"]), path, scope)
        if kind == "class":
            found = self._builder.classes.find(detail, lambda cls: True)
            return detail if found is None else found
        if kind == "enum" and (cls := self._builder.enum_class(detail["class"], detail["name"])) is not None:
            return cls.__members__[detail["name"]]
        if kind in ("enum", "flag"):
            value = self._inline(unembed(detail["value"]), path, scope)
            return self._builder.flag(detail["class"], value) if kind == "flag" else value
        if kind == "subclass":
            plain = self._inline(unembed(detail["item"]), path, scope)
            return self._builder.scalar_subclass(detail["class"], plain, self._attributes(node, path, scope))
        if (framework := kind.partition("_")[0]) in FRAMEWORKS:
            return FRAMEWORKS[framework].from_leaf(node, self._targets.is_native(framework, scope.device))
        raise DeserializeError(
            f"unknown kind of value {kind!r} at {where(path)}; a newer Milepost may know it"
        )

    # Keys and attributes hold no tensors, and so need not wait for them.

    def _entries(self, node: Node, path: Path, scope: _Scope) -> dict[Any, tuple[Path, Item]]:
        """A container's items by key or position, each with its path."""
        found = {}
        for label, item in children(node):
            key = self._key(label, path, scope) if isinstance(label, Node) else label
            if key in found:
                raise DeserializeError(f"two keys at {where(path)} load as {key!r}; is their class imported?")
            found[key] = ((*path, label), item)
        return found

    def _static(self, node: Node, name: str, path: Path, scope: _Scope) -> Any:
        return self._inline(unembed(node.detail.get(name)), path, scope)

    def _attributes(self, node: Node, path: Path, scope: _Scope) -> dict[str, Any]:
        if type(node.detail) is not dict or "attributes" not in node.detail:
            return {}
        found = self._inline(unembed(node.detail["attributes"]), path, scope)
        if type(found) is not dict or not all(type(name) is str for name in found):
            raise malformed(node, path)
        return found

    def _key(self, item: Item, path: Path, scope: _Scope) -> Any:
        key = self._inline(item, path, scope)
        try:
            hash(key)
        except TypeError:
            missing = ", ".join(self._builder.classes.missing) or "none"
            raise DeserializeError(
                f"a key or set member at {where(path)} is not hashable (classes not found: {missing})"
            ) from None
        return key

    def _inline(self, item: Item, path: Path, scope: _Scope) -> Any:
        if holds_tensors(item):
            raise DeserializeError(f"the checkpoint holds a tensor as a key or set member at {where(path)}")
        return resolve(self._new(item, path, scope))

    def _offer_classes(self, template: Any) -> None:
        for cls in {each if isinstance(each, type) else type(each) for each in walk(template)}:
            self._builder.classes.offer(cls)


def _from_item(cls: Any, value: Any, path: Path, device: Any) -> Deferred:
    what = f"{cls.__name__}.from_item"
    return later([value], lambda parts: call_user(what, path, cls.from_item, parts[0], device))


def _load(owner: Any, state: Any, path: Path) -> Deferred:
    def load(parts: list[Any]) -> Any:
        what = f"{type(owner).__name__}.load_state_dict"
        call_user(what, path, loaders.load, owner, parts[0])
        return owner

    return later([state], load)
