"""Loading a torch module: into its own tensors where the keys fit, and otherwise by its own rules."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.deferred import Deferred, later
from milepost._state.forms import registry
from milepost._state.nodes import Refusal
from milepost._state.restore import module_keys, torch_state
from milepost._state.restore.build import call_user
from milepost._state.restore.mismatches import Mismatches, describe, shapes, warn_of
from milepost._state.restore.tensors import ABSENT, as_array
from milepost._state.restore.values import STATE, Values
from milepost.errors import DeserializeError
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import TENSOR, Item, Node, Path

# torch's own rules for these neither rename nor resize.
_STOCK = ("torch.nn.modules.", "torch.distributed.")
_COUNT = "num_batches_tracked"
# A state to give to the module, its `_metadata`, and whether it is whole.
_Try: TypeAlias = tuple[dict[Any, Any], Any, bool]


class ModuleLoad:
    """`current` is the module's state now, and `node` the stored one."""

    def __init__(
        self, module: Any, current: Mapping[Any, Any], node: Node, path: Path, values: Values
    ) -> None:
        self._module, self._current, self._path, self._values = module, current, path, values
        self._targets, self._mismatches = values.targets, values.mismatches
        self._stored = stored = values.entries(node, path, STATE)
        self._versions = values.attributes(node, path, STATE).get("_metadata")
        self._matches = module_keys.match(list(current), list(stored))
        # The keys of stored tensors whose shapes the module may or may not take.
        self._doubtful: dict[Any, str] = {}

    def plan(self) -> Deferred:
        current, stored, matches = self._current, self._stored, self._matches
        tied = tied_keys(current, matches)
        # torch lets a checkpoint from before batch norms counted their batches do without the count.
        optional = {k for k in current if k not in matches and str(k).endswith(_COUNT) and not self._versions}
        missing = [key for key in current if key not in matches and key not in tied and key not in optional]
        used = set(matches.values())
        unused = [
            key for key, (_, item) in stored.items() if key not in used and not isinstance(item, Omitted)
        ]
        if (missing or unused) and self._has_rules_for(missing + unused):
            return self._plan_as_stored(tied)

        loaded = {}
        for key, name in matches.items():
            at, item = stored[name]
            if not isinstance(item, Omitted) and (value := self._plan_entry(key, item, at)) is not ABSENT:
                loaded[key] = value
        for key in missing:
            self._mismatches.missing((*self._path, str(key)))
        for key in unused:
            self._mismatches.unused(stored[key][0], "the module")
        weights = [key for key in current if not str(key).endswith(_COUNT)]
        self._mismatches.weights.wanted += len(weights)
        self._mismatches.weights.loaded += sum(tied.get(key, key) in loaded for key in weights)
        # What is tied to a loaded tensor, or optional, is given back to the module as it has it.
        kept = {key: current[key] for key in optional}

        def load(values: list[Any]) -> Any:
            state = dict(zip(loaded, values, strict=True))
            state |= kept | {key: state[twin] for key, twin in tied.items() if twin in state}
            state = {key: state[key] for key in current if key in state}
            versions = module_keys.versions(current, self._versions)
            tries: list[_Try] = [(state, versions, len(state) == len(current))]
            if self._doubtful and not self._mismatches.strict:
                tries.append(
                    ({k: each for k, each in state.items() if k not in self._doubtful}, versions, False)
                )
            if any(key != name for key, name in matches.items()) and _has_own_rules(self._module):
                # Its rules may count on the prefix that was taken off.
                as_stored = {matches[key]: each for key, each in state.items() if key in matches}
                tries.append((as_stored, self._versions, tries[0][2]))
            if len(self._load_first(tries)) < len(state):
                warn_of(self._path, list(self._doubtful.values()))
            return self._module

        return later(list(loaded.values()), load)

    def _plan_entry(self, key: Any, item: Item, path: Path) -> Any:
        torch, current = torch_tensors.imported(), self._current[key]
        if not isinstance(current, torch.Tensor) or torch_state.is_extra_state(key):
            # Extra state is the module's own business: its shapes may change from save to save.
            return self._new(item, path, current if is_partial(item) else ABSENT)
        if not isinstance(item, Node) or item.kind != TENSOR:
            if registry.form_of(item) or self._has_rules_for([key]):
                return self._new(item, path)
            self._mismatches.unusable(path, f"{describe(item)} in the checkpoint, a tensor in the template")
            return ABSENT
        stored = self._targets.stored(item, path)
        if torch.nn.parameter.is_lazy(current):
            torch_state.check_cast(stored, current, self._mismatches)
            return self._new(item, path)
        try:
            array = torch_tensors.wrap(current)
        except Refusal as refusal:
            if registry.open_array(current):
                return self._new(item, path)  # only torch knows how to copy into such a tensor
            self._mismatches.fatal(path, f"cannot load into this tensor: {refusal}")
            return ABSENT
        assert array is not None
        if (
            array.shape != stored.shape
            and not torch_tensors.is_sharded(current)
            and self._has_rules_for([key])
        ):
            self._doubtful[key] = f"{key!r}: {shapes(stored, array.shape)}"
            return self._new(item, path)
        if not self._mismatches.fits(stored, array):
            return ABSENT
        if not array.writable:
            return self._new(item, path)
        self._targets.fill(array, stored)
        return current

    def _new(self, item: Item, path: Path, current: Any = ABSENT) -> Any:
        return self._values.new(item, path, STATE, current)

    def _plan_as_stored(self, tied: dict[Any, Any]) -> Deferred:
        """The module gets new tensors: it may move them between keys, which its own would not survive."""
        own_keys = {name: key for key, name in self._matches.items()}
        loaded = {}
        for name, (at, item) in self._stored.items():
            if not isinstance(item, Omitted):
                is_sharded = torch_tensors.is_sharded(self._current.get(own_keys.get(name)))
                loaded[name] = (
                    self._plan_entry(own_keys[name], item, at) if is_sharded else self._new(item, at)
                )
        strict = self._mismatches.strict and len(loaded) == len(self._stored)
        self._mismatches.undecided += 1

        def load(values: list[Any]) -> Any:
            state = {name: each for name, each in zip(loaded, values, strict=True) if each is not ABSENT}
            unwrapped = {own_keys.get(name, name): each for name, each in state.items()}
            unwrapped |= {key: unwrapped[twin] for key, twin in tied.items() if twin in unwrapped}
            tries = [(unwrapped, self._versions, strict)]
            if unwrapped.keys() != state.keys():
                tries.append((state, self._versions, strict))
            if not strict and (fitting := self._fitting(unwrapped)).keys() != unwrapped.keys():
                tries.append((fitting, self._versions, False))
            gaps = _Gaps(self._module)
            try:
                self._load_first(tries, gaps.clear)
            finally:
                gaps.close()
            if len(loaded) == len(self._stored):
                gaps.report(self._path, self._mismatches)
            return self._module

        return later(list(loaded.values()), load)

    def _fitting(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """torch raises for a tensor of another shape even when it is not strict, where we skip it."""
        own = {key: getattr(as_array(each), "shape", None) for key, each in self._current.items()}
        return {k: each for k, each in state.items() if own.get(k) in (None, getattr(each, "shape", None))}

    def _load_first(self, tries: list[_Try], before: Callable[[], None] = lambda: None) -> dict[Any, Any]:
        """Returns the first of these states that the module takes."""
        load, errors = self._module.load_state_dict, []
        for entries, versions, strict in tries:
            state: Any = OrderedDict(entries)
            if isinstance(versions, dict):
                # An earlier load with assign=True leaves this behind, and it would replace the parameters.
                state._metadata = {
                    name: {**each, "assign_to_params_buffers": False}
                    for name, each in versions.items()
                    if isinstance(each, dict)
                }
            options = {} if strict or not _takes_strict(load) else {"strict": False}
            before()
            try:
                what = f"{type(self._module).__name__}.load_state_dict"
                call_user(what, self._path, load, state, **options)
            except DeserializeError as error:
                errors.append(error)
            else:
                return entries
        raise errors[0]

    def _has_rules_for(self, keys: list[Any]) -> bool:
        """Whether, for each of these keys, a module on the way to it has rules of its own for loading."""
        return _has_own_rules(self._module) or all(
            any(map(_has_hooks, _on_the_way(self._module, str(key)))) for key in keys
        )


class _Gaps:
    """Listens for the keys that torch finds missing or unexpected, whatever an override returns."""

    def __init__(self, module: Any) -> None:
        # Each call of torch's `load_state_dict` has one pair of lists, and its own module reports them last.
        self._calls: dict[int, tuple[Any, Any]] = {}
        self.clear = self._calls.clear
        # A scripted module has these too, though it refuses the method that adds to them.
        self._hooks = [each._load_state_dict_post_hooks for each in module.modules()]
        for hooks in self._hooks:
            hooks[self] = self._note

    def _note(self, module: Any, keys: Any) -> None:
        self._calls[id(keys.missing_keys)] = module, keys

    def close(self) -> None:
        for hooks in self._hooks:
            hooks.pop(self, None)

    def report(self, path: Path, mismatches: Mismatches) -> None:
        calls = self._calls.values()
        missing = [key for _, keys in calls for key in keys.missing_keys]
        unused = [key for _, keys in calls for key in keys.unexpected_keys]
        weights = {name for module, _ in calls for name, _ in module.named_parameters()}
        problems = [f"{key!r}: missing from the checkpoint" for key in missing]
        problems += [f"{key!r}: in the checkpoint, but not in the module" for key in unused]
        mismatches.decide(path, problems, took_weights=not weights or not weights <= set(missing))


def tied_keys(current: Mapping[Any, Any], present: Mapping[Any, Any]) -> dict[Any, Any]:
    """For each key that is not `present`, one that is and has the same tensor. Files hold a tie once."""
    if current.keys() <= present.keys():
        return {}
    arrays = {
        key: array for key, each in current.items() if (array := as_array(each)) and 0 not in array.shape
    }
    twins = {array.identity: key for key, array in arrays.items() if key in present and array.writable}
    return {
        k: twins[each.identity] for k, each in arrays.items() if k not in present and each.identity in twins
    }


def _on_the_way(module: Any, key: str) -> Iterator[Any]:
    yield module
    for name in key.split(".")[:-1]:
        if name not in module._modules or (module := module._modules[name]) is None:
            return
        yield module


def _has_own_rules(module: Any) -> bool:
    return _is_own(module.load_state_dict) or _has_hooks(module)


def _has_hooks(module: Any) -> bool:
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return any(_is_own(getattr(each, "hook", each)) for each in [type(module)._load_from_state_dict, *hooks])


def _is_own(function: Any) -> bool:
    return not str(getattr(function, "__module__", "")).startswith(_STOCK)


def _takes_strict(load: Callable[..., Any]) -> bool:
    parameters = inspect.signature(load).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
