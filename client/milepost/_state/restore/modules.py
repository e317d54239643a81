"""Loading a torch module: into its own tensors where the keys fit, and otherwise by its own rules."""

from collections.abc import Iterator, Mapping
from typing import Any

from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.deferred import Deferred, later
from milepost._state.forms import registry
from milepost._state.forms.tensors import TensorForm, misfit
from milepost._state.nodes import Refusal, well_formed
from milepost._state.restore import module_keys, own_rules, torch_state
from milepost._state.restore.mismatches import describe, warn_of
from milepost._state.restore.own_rules import Offer
from milepost._state.restore.tensors import ABSENT, as_array
from milepost._state.restore.values import STATE, Values
from milepost_core.format.selection import Omitted, is_partial
from milepost_core.format.tree import TENSOR, Item, Node, Path

_COUNT = "num_batches_tracked"


class ModuleLoad:
    """`current` is the module's state now, and `node` the stored one.

    Where the module has rules of its own, it gets new tensors. It may move them between keys, drop them, or
    clear its own first, and each of these would go wrong if the bytes were in its own already.
    """

    def __init__(
        self, module: Any, current: Mapping[Any, Any], node: Node, path: Path, values: Values
    ) -> None:
        self._module, self._current, self._path, self._values = module, current, path, values
        self._mismatches = values.mismatches
        self._stored = values.entries(node, path, STATE)
        self._versions = values.attributes(node, path, STATE).get("_metadata")
        self._matches = module_keys.match(list(current), list(self._stored))
        self._tied = tied_keys(current, self._matches)
        # torch lets a checkpoint from before batch norms counted their batches do without the count.
        counts = [] if self._versions else [key for key in current if str(key).endswith(_COUNT)]
        self._optional = {key: current[key] for key in counts if key not in self._matches}
        self._is_governed = False

    def plan(self) -> Deferred:
        current, matches, module = self._current, self._matches, self._module
        selected = {name: each for name, each in self._stored.items() if not isinstance(each[1], Omitted)}
        missing = [k for k in current if k not in matches and k not in self._tied and k not in self._optional]
        used = set(matches.values())
        unused = [name for name in selected if name not in used]
        # The module may rename these, so it is for the module to judge them.
        defers = bool(missing or unused) and all(own_rules.govern(module, key) for key in missing + unused)
        planned = {
            key: self._plan_entry(key, *selected[name]) for key, name in matches.items() if name in selected
        }
        loaded = {key: value for key, value in planned.items() if value is not ABSENT}
        if defers:
            loaded |= {name: self._values.new(selected[name][1], selected[name][0], STATE) for name in unused}
            self._mismatches.undecided += 1
        else:
            self._note(missing, unused, loaded)
        is_selected = len(selected) == len(self._stored)

        def load(values: list[Any]) -> Any:
            state = self._completed(dict(zip(loaded, values, strict=True)))
            strict = self._mismatches.strict and is_selected if defers else len(state) == len(current)
            offer = Offer(
                state, self._versions if defers else module_keys.versions(current, self._versions), strict
            )
            if not (defers or self._is_governed):
                own_rules.load(module, offer, self._path)
                return module
            outcome = own_rules.load_first(module, list(self._offers(offer)), self._path)
            # Of the parameters that it was not offered, the user has been told already.
            left = [name for name in outcome.left if name in state or (defers and is_selected)]
            problems = [f"{name!r}: the module has left it as it was" for name in left]
            problems += [f"{name!r}: in the checkpoint, but not in the module" for name in outcome.unused]
            if defers:
                self._mismatches.decide(self._path, problems, outcome.took_weights)
            else:
                warn_of(self._path, problems)
            return module

        return later(list(loaded.values()), load)

    def _note(self, missing: list[Any], unused: list[Any], loaded: dict[Any, Any]) -> None:
        for key in missing:
            self._mismatches.missing((*self._path, str(key)))
        for name in unused:
            self._mismatches.unused(self._stored[name][0], "the module")
        weights = [key for key in self._current if not str(key).endswith(_COUNT)]
        self._mismatches.weights.wanted += len(weights)
        self._mismatches.weights.loaded += sum(self._tied.get(key, key) in loaded for key in weights)

    def _completed(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """With what is tied to a loaded tensor, or optional, and in the module's order."""
        state |= self._optional | {key: state[twin] for key, twin in self._tied.items() if twin in state}
        return {key: state[key] for key in self._current if key in state} | state

    def _offers(self, first: Offer) -> Iterator[Offer]:
        yield first
        if own_rules.govern_all(self._module) and any(key != name for key, name in self._matches.items()):
            # Its rules may count on the wrapper's prefix, which was taken off.
            named = {self._matches.get(key, key): each for key, each in first.entries.items()}
            yield Offer(
                {name: named[name] for name in self._stored if name in named}, self._versions, first.strict
            )
        if not self._mismatches.strict:
            # torch raises for a tensor of another shape even when it is not strict.
            own = {key: getattr(as_array(each), "shape", None) for key, each in self._current.items()}
            entries = first.entries.items()
            fitting = {
                key: each for key, each in entries if own.get(key) in (None, getattr(each, "shape", None))
            }
            if len(fitting) < len(entries):
                yield Offer(fitting, first.versions, False)

    def _plan_entry(self, key: Any, path: Path, item: Item) -> Any:
        torch, current = torch_tensors.imported(), self._current[key]
        if not isinstance(current, torch.Tensor) or torch_state.is_extra_state(key):
            # Extra state is the module's own business: its shapes may change from save to save.
            return self._values.new(item, path, STATE, current if is_partial(item) else ABSENT)
        # A shard is always written in place, as torch's own distributed load does it.
        is_governed = own_rules.govern(self._module, key) and not torch_tensors.is_sharded(current)
        self._is_governed |= is_governed
        if not isinstance(item, Node) or item.kind != TENSOR:
            if not is_governed and (problem := self._misfit(item, current, path)):
                self._mismatches.unusable(path, problem)
                return ABSENT
            return self._values.new(item, path, STATE)
        stored = self._values.targets.stored(item, path)
        try:
            array = torch_tensors.wrap(current)
        except Refusal as refusal:
            if not (torch.nn.parameter.is_lazy(current) or registry.open_array(current)):
                self._mismatches.fatal(path, f"cannot load into this tensor: {refusal}")
                return ABSENT
            torch_state.check_cast(stored, current, self._mismatches)
            return self._values.new(item, path, STATE)  # only torch knows how to copy into such a tensor
        assert array is not None
        may_resize = is_governed and array.shape != stored.shape
        if not may_resize and not self._mismatches.fits(stored, array):
            return ABSENT
        if is_governed or not array.writable:
            return self._values.new(item, path, STATE)
        self._values.targets.fill(array, stored)
        return current

    def _misfit(self, item: Item, current: Any, path: Path) -> str | None:
        """For a stored value that is no dense tensor."""
        if not isinstance(item, Node) or not isinstance(registry.form_of(item), TensorForm):
            return f"{describe(item)} in the checkpoint, a tensor in the template"
        static = self._values.static(item, path, STATE)
        with well_formed(item, path):
            return misfit(current, static)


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
