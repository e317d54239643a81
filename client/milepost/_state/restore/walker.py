"""The walk over a checkpoint's tree beside a template, whose values are kept and filled.

It changes nothing. Tensors are made without their contents, and all else that needs those is `Deferred`.
"""

import copy
import functools
import logging
from collections.abc import Mapping
from typing import Any

from milepost._state import containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.jax import pytrees
from milepost._state.backends.torch import loaders
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.classes import ClassFinder
from milepost._state.deferred import Deferred, later
from milepost._state.forms import registry
from milepost._state.forms.form import Parts
from milepost._state.nodes import Refusal, unmark_record, well_formed, where
from milepost._state.record import has_state_dict, is_derived, is_record, loads_state_dict
from milepost._state.restore import torch_state
from milepost._state.restore.build import call_user
from milepost._state.restore.contents import (
    current_state,
    is_data,
    is_same,
    is_scalar,
    shared_jax_parts,
    walk,
)
from milepost._state.restore.mismatches import Mismatches, describe
from milepost._state.restore.modules import ModuleLoad, tied_keys
from milepost._state.restore.refilling import refill, update
from milepost._state.restore.targets import Targets
from milepost._state.restore.tensors import ABSENT, as_array, is_weight
from milepost._state.restore.values import STATE, Scope, Values, from_item
from milepost._state.rng import RngState
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import Item, Node, Path, children

_log = logging.getLogger("milepost")
# An object that a file has pickled reads as a dict of its attributes, with its class under this key.
_PICKLED = "__class__"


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
        self._targets, self._mismatches, self._top = targets, mismatches, Scope(device)
        self._convert_records, self._resuming = convert_records, resuming
        self._values = Values(targets, classes, mismatches, convert_records, self._into_stateful)
        # The containers to copy, and not to change, by their ids.
        self._borrowed: dict[int, object] = {}
        # The template's objects that have a form, each with what it gets, by their ids.
        self._filled: dict[int, tuple[object, Item]] = {}
        # Loads that wait for all the others, any of which may draw random numbers.
        self.last: list[Deferred] = []

    def plan(self, tree: Item, template: Any) -> Any:
        """A walker plans one load."""
        self._offer_classes(template)
        self._borrowed = shared_jax_parts(template)
        try:
            return self._into(tree, template, ())
        finally:
            # The two refer to each other, which would keep the tensors until Python next collects cycles.
            del self._values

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
            return self._values.tensors.for_template(item, array, path)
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
            problem = f"{count} items in the checkpoint, room for {template.maxlen} in the deque"
            return self._leave(item, template, path, problem)
        value = self._values.new(item, path, self._top)
        if (kind is None and cls is not bytearray) or id(template) in self._borrowed:
            return value
        return later([value], lambda parts: refill(template, parts[0]))

    def _into_record(self, item: Item, template: Any, path: Path) -> Any:
        if is_partial(item):
            self._mismatches.fatal(path, "keys select only part of this Record; name all of it or none")
            return template
        value = self._values.new(unmark_record(item, path)[1], path, self._top)
        return from_item(type(template), value, path, self._top.device) if self._convert_records else value

    def _into_pytree(self, item: Item, opened: pytrees.Opened, template: Any, path: Path) -> Any:
        name = type(template).__name__
        if not isinstance(item, Node) or item.kind not in containers.DICTS or item.keys is None:
            return self._leave(item, template, path)
        if type(item.detail) is dict and "static" in item.detail and not opened.is_mapping:
            self._offer_classes(opened.static)
            if not is_same(static := self._values.static(item, path, self._top), opened.static):
                self._mismatches.if_strict(
                    path, f"static data {static!r} in the checkpoint, {opened.static!r} in the template"
                )
        if self._resuming or not opened.is_mapping:
            for key, (at, _) in self._values.entries(item, path, self._top).items():
                if key not in opened.children:
                    self._mismatches.unused(at, f"the {name}")
        # The node may hand out its own dicts, as a FrozenDict does.
        self._borrowed |= {id(each): each for each in walk(opened.children)}

        def rebuild(parts: list[Any]) -> Any:
            children = [parts[0][key] for key in opened.children]
            return call_user(f"unflattening a {name}", path, pytrees.refill, template, opened, children)

        return later([self._into_container(item, "dict", opened.children, path)], rebuild)

    def _into_container(
        self, item: Item, kind: str, template: Any, path: Path, is_whole: bool = False
    ) -> Any:
        """Unless it `is_whole`, the container at the root may name only some of what was saved."""
        by_name = kind in containers.MAPPINGS
        if (
            not isinstance(item, Node)
            or item.values is None
            or item.kind not in containers.BASES
            or (item.keys is not None) != by_name
        ):
            return self._leave(item, template, path)
        stored, current = self._values.entries(item, path, self._top), containers.entries(template)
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
        if self._resuming and kind in containers.MAPPINGS - {"namedtuple", "dataclass"}:
            if torch_state.is_optimizer_state(template):
                _log.warning(
                    "milepost: %s is a copy of an optimizer's state; resume the optimizer itself", where(path)
                )
            # What a dict within the state has gained must not be lost; the next save would make that final.
            for key in [key for key in stored if key not in current] if path or is_whole else []:
                at, child = stored[key]
                keys.append(key)
                parts.append(self._values.new(child, at, self._top))
        borrowed = id(template) in self._borrowed
        return later(
            parts,
            lambda values: update(kind, template, current, dict(zip(keys, values, strict=True)), borrowed),
        )

    def _leave(self, item: Item, template: Any, path: Path, problem: str | None = None) -> Any:
        """The checkpoint has something else in this place."""
        other = f"{describe(item)} in the checkpoint, a {type(template).__name__} in the template"
        self._mismatches.unusable(path, problem or other)
        self._count_as_wanted(template)
        return template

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
            elif problem := owner._mismatch(state := self._values.new(item, path, STATE)):
                self._mismatches.unusable(path, problem)
            else:
                self.last.append(_load(owner, state, path))
            return owner
        torch, name = torch_tensors.imported(), type(owner).__name__
        current = current_state(owner, path, ABSENT)
        self._offer_classes(current)
        if isinstance(current, Mapping):
            if not (isinstance(item, Node) and item.keys is not None):
                return self._leave(item, owner, path)
            if _PICKLED in item.keys and _PICKLED not in current:
                if isinstance(owner, torch.optim.Optimizer if torch else ()) or not all(
                    key in item.keys for key in current
                ):
                    problem = f"the file holds a pickled object here; leave the {name} out of the template"
                    return self._leave(item, owner, path, problem)
                kept = [(key, value) for key, value in children(item) if type(key) is str and key in current]
                item = Node("dict", None, [value for _, value in kept], [key for key, _ in kept])
            if torch_state.is_module(owner):
                return ModuleLoad(owner, current, item, path, self._values).plan()
        if torch is not None and isinstance(owner, torch.optim.Optimizer):
            owners = torch_state.check_optimizer(owner, item, path, self._targets, self._mismatches)
            if owners is None:
                return owner
            self._values.tensors.parameters |= owners
        return _load(owner, self._values.new(item, path, STATE, current), path)

    def _into_formed(self, item: Item, opened: registry.Opened, template: Any, path: Path) -> Any:
        form, (children, static) = opened
        is_alike = registry.form_of(item) is form
        if not isinstance(item, Node) or item.values is None or not (is_alike or form.is_structure):
            return self._leave(item, template, path)
        if is_alike:
            static = self._values.static(item, path, self._top)
            with well_formed(item, path):
                if problem := form.misfit(template, static):
                    return self._leave(item, template, path, problem)
                children = form.children_like(template, static, children)
        if id(template) in self._filled:  # one object cannot hold two values
            return (
                template if self._filled[id(template)][1] == item else self._values.new(item, path, self._top)
            )
        self._filled[id(template)] = template, item
        finish = functools.partial(form.refill, template)
        if form.is_frozen(type(template)):
            children, finish = copy.copy(children), functools.partial(form.put_together, type(template))
        if form.is_structure and children and isinstance(children, dict):
            loaded = self._into_container(registry.bare(item), "dict", children, path, is_whole=True)
        elif form.is_structure:
            loaded = self._into(registry.bare(item), children, path)
        else:
            loaded = self._values.new(registry.bare(item), path, Scope(torch_tensors.device_of(template)))
        what = f"restoring a {type(template).__name__}"
        return later([loaded], lambda done: call_user(what, path, finish, Parts(done[0], static)))

    def _offer_classes(self, template: Any) -> None:
        for cls in {each if isinstance(each, type) else type(each) for each in walk(template)}:
            self._values.builder.classes.offer(cls)


def _load(owner: Any, state: Any, path: Path) -> Deferred:
    def load(parts: list[Any]) -> Any:
        what = f"{type(owner).__name__}.load_state_dict"
        call_user(what, path, loaders.load, owner, parts[0])
        return owner

    return later([state], load)
