"""Planning a load into a template. Nothing changes until the returned Pending value is resolved."""

import logging
from typing import Any

from milepost._state import containers, leaves
from milepost._state.backends import frameworks
from milepost._state.backends.jax import arrays as jax_arrays
from milepost._state.backends.jax import pytrees
from milepost._state.backends.jax.arrays import JaxArray
from milepost._state.backends.live import LiveArray
from milepost._state.deferred import later
from milepost._state.nodes import Refusal, unembed, unmark_record, where
from milepost._state.record import has_state_dict, is_derived, is_record, loads_state_dict
from milepost._state.restore import torch_state
from milepost._state.restore.build import Builder, call_user
from milepost._state.restore.contents import is_data, is_scalar, shared_jax_parts, walk
from milepost._state.restore.mismatches import Mismatches, describe
from milepost._state.restore.refilling import refill, update
from milepost._state.restore.stateful import StatefulPlanner
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import TENSOR, Item, Node, Path

_log = logging.getLogger("milepost")


class TemplatePlanner:
    def __init__(self, builder: Builder, mismatches: Mismatches, resuming: bool) -> None:
        self._resuming = resuming
        self._builder = builder
        self._mismatches = mismatches
        # The containers to copy, and not to change, by their ids.
        self._borrowed: dict[int, object] = {}
        self.stateful = StatefulPlanner(builder, mismatches, self._offer_classes)

    def plan(self, tree: Item, template: Any) -> Any:
        self._offer_classes(template)
        self._borrowed = shared_jax_parts(template)
        return self._merge(tree, template, ())

    def _offer_classes(self, template: Any) -> None:
        for cls in {each if isinstance(each, type) else type(each) for each in walk(template)}:
            self._builder.classes.offer(cls)

    def _merge(self, item: Item, template: Any, path: Path) -> Any:
        cls = type(template)
        if isinstance(item, Omitted):
            return template
        try:
            array = frameworks.wrap_template(template)
        except Refusal as refusal:
            self._mismatches.fatal(path, f"cannot load into this tensor: {refusal}")
            return template
        if isinstance(array, JaxArray):
            return self._jax_array(item, array, path)
        if array is not None:
            return self._tensor(item, array, path)
        if is_record(cls) and not is_derived(cls) and not isinstance(template, type):
            is_marked = unmark_record(item, path)[0] is not None
            if is_marked or not loads_state_dict(cls):
                return self._record(item, template, path)
        if loads_state_dict(cls) and not (is_derived(cls) and unmark_record(item, path)[0]):
            return self.stateful.plan(item, template, path)
        if not has_state_dict(cls) and (opened := pytrees.open_custom(template)):
            return self._pytree(item, opened, template, path)
        kind = containers.kind_of(template)
        if (has_state_dict(cls) and not is_derived(cls)) or (kind is None and not is_scalar(template)):
            self._mismatches.fatal(
                path, f"cannot load into a {cls.__name__}: it is no Record and has no load_state_dict"
            )
            return template
        if kind is None:
            return self._builder.build(item, path)
        if is_data(kind, template) and not (template and is_partial(item)):
            value = self._builder.build(item, path)
            if id(template) in self._borrowed:
                return value
            return later([value], lambda parts: refill(template, parts[0]))
        return self._container(item, kind, template, path)

    def _tensor(self, item: Item, array: LiveArray, path: Path) -> Any:
        if not isinstance(item, Node) or item.kind != TENSOR:
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a tensor in the template")
            return array.value
        stored = self._builder.targets.stored(item, path)
        if not self._mismatches.fits(stored, array):
            return array.value
        if array.writable:
            self._builder.targets.fill(array, stored)
            return array.value
        framework = frameworks.FRAMEWORKS[array.detail["framework"]]
        replacement = framework.allocate(array.dtype, array.shape, array.detail, array.device)
        self._builder.targets.fill(replacement, stored)
        return framework.present(replacement, array.detail)

    def _jax_array(self, item: Item, array: JaxArray, path: Path) -> Any:
        # A weak type is that of a Python number, and gives way to whatever training has made of it.
        weak = "weak_type" in array.detail
        if weak and not array.shape and type(item) in (int, float):
            return item
        if not isinstance(item, Node) or item.kind != TENSOR:
            return self._tensor(item, array, path)
        stored = self._builder.targets.stored(item, path)
        if problem := jax_arrays.misfit(array, stored.dtype, stored.detail):
            self._mismatches.fatal(path, problem)
            return array.value
        if stored.detail.get("framework") == "jax" and (weak or stored.dtype == array.dtype):
            array.dtype, array.detail = stored.dtype, stored.detail
        return self._tensor(item, array, path)

    def _pytree(self, item: Item, opened: pytrees.Opened, template: Any, path: Path) -> Any:
        name = type(template).__name__
        if not isinstance(item, Node) or item.kind not in containers.DICTS or item.keys is None:
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a {name} in the template")
            return template
        if type(item.detail) is dict and "static" in item.detail:
            self._offer_classes(opened.static)
            if (static := self._builder.inline(unembed(item.detail["static"]), path)) != opened.static:
                self._mismatches.if_strict(
                    path, f"static data {static!r} in the checkpoint, {opened.static!r} in the template"
                )
        if self._resuming or not opened.is_mapping:
            for key, (at, _) in self._builder.entries(item, path).items():
                if key not in opened.children:
                    self._mismatches.if_strict(at, f"in the checkpoint, but not in the {name}")
        # The node may hand out its own dicts, as a FrozenDict does.
        self._borrowed |= {id(each): each for each in walk(opened.children)}

        def rebuild(parts: list[Any]) -> Any:
            children = [parts[0][key] for key in opened.children]
            return call_user(f"unflattening a {name}", path, opened.structure.unflatten, children)

        return later([self._container(item, "dict", opened.children, path)], rebuild)

    def _record(self, item: Item, template: Any, path: Path) -> Any:
        if is_partial(item):
            self._mismatches.fatal(path, "keys select only part of this Record; name all of it or none")
            return template
        value = self._builder.build(unmark_record(item, path)[1], path)
        return (
            self._builder.from_item(type(template), value, path) if self._builder.convert_records else value
        )

    def _container(self, item: Item, kind: str, template: Any, path: Path) -> Any:
        by_name = kind in containers.MAPPINGS
        if (
            not isinstance(item, Node)
            or item.values is None
            or item.kind not in containers.BASES
            or (item.keys is not None) != by_name
        ):
            wanted = type(template).__name__
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a {wanted} in the template")
            return template
        stored, current = self._builder.entries(item, path), containers.entries(template)
        if (not by_name or kind == "namedtuple") and len(stored) > len(current):
            self._mismatches.if_strict(
                path, f"{len(stored)} items in the checkpoint, {len(current)} in the template"
            )
        # A dataclass's other attributes, such as cached properties, may come and go.
        required = containers.dataclass_fields(type(template)) if kind == "dataclass" else None
        left_out = item.detail.get("left_out", ()) if type(item.detail) is dict else ()
        keys, parts = [], []
        for key, value in current.items():
            if key in stored:
                at, child = stored[key]
                keys.append(key)
                parts.append(self._merge(child, value, at))
            elif (required is None or key in required) and key not in left_out:
                label = key if leaves.is_primitive(key) else repr(key)
                self._mismatches.if_strict((*path, label), "missing from the checkpoint")
        if self._resuming and isinstance(template, dict):
            if torch_state.is_optimizer_state(template):
                _log.warning(
                    "milepost: %s is a copy of an optimizer's state; resume the optimizer itself", where(path)
                )
            # What a dict within the state has gained must not be lost; the next save would make that final.
            for key in [key for key in stored if key not in current] if path else []:
                at, child = stored[key]
                keys.append(key)
                parts.append(self._builder.build(child, at))
        borrowed = id(template) in self._borrowed
        return later(
            parts,
            lambda values: update(kind, template, current, dict(zip(keys, values, strict=True)), borrowed),
        )
