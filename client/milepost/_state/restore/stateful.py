"""Planning a load into an object with load_state_dict."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from milepost._state import casts, containers
from milepost._state.backends import frameworks
from milepost._state.backends.live import LiveArray, SplitArray
from milepost._state.backends.torch import loaders
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.deferred import Pending, later
from milepost._state.nodes import Refusal, unmark_record
from milepost._state.record import has_state_dict, loads_state_dict
from milepost._state.restore import torch_state
from milepost._state.restore.build import Builder, call_user
from milepost._state.restore.mismatches import Mismatches, describe, same_type, shapes
from milepost._state.rng import RngState
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import TENSOR, Item, Node, Path

_ABSENT = object()


class StatefulPlanner:
    def __init__(
        self, builder: Builder, mismatches: Mismatches, offer_classes: Callable[[Any], None]
    ) -> None:
        # Loads that wait for all the others, any of which may draw random numbers.
        self.last: list[Pending] = []
        self._builder = builder
        self._targets = builder.targets
        self._mismatches = mismatches
        self._offer_classes = offer_classes
        self._parameters: dict[int, Any] = {}

    def plan(self, item: Item, owner: Any, path: Path) -> Any:
        torch = torch_tensors.imported()
        with self._private_tensors():
            if isinstance(owner, RngState):
                return self._generators(item, owner, path)
            can_ask = has_state_dict(type(owner)) and not loaders.is_data_loader(owner)
            current = (
                call_user(f"{type(owner).__name__}.state_dict", path, owner.state_dict) if can_ask else None
            )
            self._offer_classes(current)
            is_module = torch is not None and isinstance(owner, torch.nn.Module)
            if isinstance(current, Mapping) and not (isinstance(item, Node) and item.keys is not None):
                wanted = type(owner).__name__
                self._mismatches.unusable(
                    path, f"{describe(item)} in the checkpoint, a {wanted} in the template"
                )
                return owner
            if is_module and isinstance(current, Mapping) and isinstance(item, Node):
                return self._module(item, owner, current, path)
            if torch is not None and isinstance(owner, torch.optim.Optimizer):
                owners = torch_state.check_optimizer(owner, item, path, self._targets, self._mismatches)
                if owners is None:
                    return owner
                self._parameters |= owners
            return _load(owner, self._beside(item, current if can_ask else _ABSENT, path), path)

    @contextlib.contextmanager
    def _private_tensors(self) -> Iterator[None]:
        """An object may keep and change the tensors that it is given, and places them itself."""
        builder = self._builder
        before = builder.device, builder.tie
        builder.device, builder.tie = None, False
        try:
            yield
        finally:
            builder.device, builder.tie = before

    def _generators(self, item: Item, owner: RngState, path: Path) -> RngState:
        if is_partial(item):
            self._mismatches.fatal(path, "keys select only part of this RngState; name all of it or none")
        elif problem := owner._mismatch(state := self._builder.build(item, path)):
            self._mismatches.unusable(path, problem)
        else:
            self.last.append(_load(owner, state, path))
        return owner

    def _beside(self, item: Item, current: Any, path: Path, in_place: bool = False) -> Any:
        """The stored value, checked against the current one.

        Bytes stream into the current tensors only within a module's or an optimizer's state. Any other
        object may clear its own tensors before it reads those that it is given.
        """
        if isinstance(item, Omitted):
            if current is _ABSENT:
                self._mismatches.fatal(path, "keys leave this out, but its object needs it and has none yet")
            return current
        if loads_state_dict(type(current)) and unmark_record(item, path)[0] is None:
            # A state_dict() that holds another object, as wrappers of schedulers do, wants an object back.
            return self.plan(item, current, path)
        if not isinstance(item, Node):
            return item
        if item.kind == TENSOR and unmark_record(item, path)[0] is None:
            return self._tensor(item, _array(current), path, in_place)
        inside = dict(current) if isinstance(current, Mapping) else containers.entries(current)
        if isinstance(current, Mapping) and item.keys is not None and not in_place:
            stored = torch_state.match_keys(list(inside), list(self._builder.entries(item, path)))
            for key in inside.keys() - stored.keys():
                if _array(inside[key]) is not None:
                    self._mismatches.if_strict((*path, str(key)), "missing from the checkpoint")
        in_place = in_place or torch_state.is_module_state(current) or torch_state.is_optimizer_state(current)
        return self._builder.build(
            item, path, lambda key, child, at: self._beside(child, inside.get(key, _ABSENT), at, in_place)
        )

    def _tensor(self, node: Node, array: LiveArray | None, path: Path, in_place: bool) -> Any:
        stored = self._targets.stored(node, path)
        parameter: Any = self._parameters.get(id(node))
        if array is None and torch_tensors.is_sharded(parameter):
            # A fresh optimizer has no state to show how it is sharded, but its parameters do.
            dtype = torch_tensors.dtype_named(stored.dtype)
            array = _array(torch_tensors.imported().zeros_like(parameter, dtype=dtype))
        if array is None:
            return self._targets.fresh(node, path, getattr(parameter, "device", None), tie=False)
        if isinstance(array, SplitArray):  # always in place, as torch's own distributed load does it
            if self._mismatches.fits(stored, array):
                self._targets.fill(array, stored)
            return array.value
        if in_place and array.shape == stored.shape and same_type(stored, array) and array.writable:
            self._targets.fill(array, stored)
            return array.value
        if 0 not in array.shape and array.shape != stored.shape:
            self._mismatches.if_strict(path, shapes(stored, array.shape))
        elif (
            0 not in array.shape
            and not same_type(stored, array)
            and not casts.is_lossless(stored.dtype, array.dtype)
        ):
            self._mismatches.if_strict(
                path, f"{stored.dtype} in the checkpoint, {array.dtype} in the template"
            )
        return self._targets.fresh(node, path, array.device, tie=False)

    def _module(self, node: Node, module: Any, current: Mapping[Any, Any], path: Path) -> Pending:
        stored = self._builder.entries(node, path)
        matches = torch_state.match_keys(list(current), list(stored))
        loaded = {}
        for key, value in current.items():
            if key not in matches:
                self._mismatches.if_strict((*path, str(key)), "missing from the checkpoint")
                continue
            at, item = stored.pop(matches[key])
            if (
                not isinstance(item, Omitted)
                and (part := self._entry(item, module, key, value, at)) is not _ABSENT
            ):
                loaded[key] = part
        for at, item in stored.values():
            if not isinstance(item, Omitted):
                self._mismatches.if_strict(at, "in the checkpoint, but not in the module")
        versions = torch_state.module_versions(current, self._builder.attributes(node, path).get("_metadata"))

        def make(values: list[Any]) -> Any:
            state: Any = OrderedDict(zip(loaded, values, strict=True))
            state._metadata = versions
            return state

        options = {} if len(loaded) == len(current) else {"strict": False}
        return _load(module, later(list(loaded.values()), make), path, **options)

    def _entry(self, item: Item, module: Any, key: Any, current: Any, path: Path) -> Any:
        torch = torch_tensors.imported()
        if not isinstance(current, torch.Tensor) or torch_state.is_extra_state(key):
            # Extra state is the module's own business: its shapes may change from save to save.
            return self._beside(item, current if is_partial(item) else _ABSENT, path)
        if not isinstance(item, Node) or item.kind != TENSOR:
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a tensor in the template")
            return _ABSENT
        stored = self._targets.stored(item, path)
        if torch.nn.parameter.is_lazy(current):
            torch_state.check_cast(stored, current, self._mismatches)
            return self._targets.fresh(item, path, None, tie=False)
        try:
            array = torch_tensors.wrap(current)
        except Refusal as refusal:
            self._mismatches.fatal(path, f"cannot load into this tensor: {refusal}")
            return _ABSENT
        assert array is not None
        if array.shape != stored.shape and torch_state.resizes_on_load(module, key, current):
            return self._targets.fresh(item, path, None, tie=False)
        if not self._mismatches.fits(stored, array):
            return _ABSENT
        if not array.writable:
            return self._targets.fresh(item, path, None, tie=False)
        self._targets.fill(array, stored)
        return current


def _array(value: object) -> LiveArray | None:
    try:
        return frameworks.wrap_template(value)
    except Refusal:
        return None


def _load(owner: Any, state: Any, path: Path, **options: bool) -> Pending:
    def load(parts: list[Any]) -> Any:
        what = f"{type(owner).__name__}.load_state_dict"
        call_user(what, path, lambda: loaders.load(owner, parts[0], **options))
        return owner

    return later([state], load)
