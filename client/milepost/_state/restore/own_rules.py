"""Modules that load by rules of their own: telling them from others, and finding out what they took."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.restore.build import call_user
from milepost.errors import DeserializeError
from milepost_core.format.tree import Path

# torch's own rules for these neither rename nor resize.
_STOCK = ("torch.nn.modules.", "torch.distributed.")
_SAMPLED = 64


class Offer(NamedTuple):
    """A state to give to a module."""

    entries: dict[Any, Any]
    versions: Any
    strict: bool


class Outcome(NamedTuple):
    # The names of the parameters that are as they were, and of the stored keys that torch did not expect.
    left: list[str]
    unused: list[str]
    took_weights: bool


def govern_all(module: Any) -> bool:
    return _is_own(module.load_state_dict) or _has_hooks(module)


def govern(module: Any, key: Any) -> bool:
    """Whether a module on the way to this key overrides its loading, or has a hook."""
    return _is_own(module.load_state_dict) or any(map(_has_hooks, _on_the_way(module, str(key))))


def load(module: Any, offer: Offer, path: Path) -> Any:
    state: Any = OrderedDict(offer.entries)
    if isinstance(offer.versions, dict):
        # An earlier load with assign=True leaves this behind, and it would replace the parameters.
        versions = {name: each for name, each in offer.versions.items() if isinstance(each, dict)}
        state._metadata = {
            name: each | {"assign_to_params_buffers": False} for name, each in versions.items()
        }
    options = {} if offer.strict or not _takes_strict(module.load_state_dict) else {"strict": False}
    return call_user(
        f"{type(module).__name__}.load_state_dict", path, module.load_state_dict, state, **options
    )


def load_first(module: Any, offers: Sequence[Offer], path: Path) -> Outcome:
    """Makes the offers in turn, until the module takes weights from one.

    An override may drop keys without a word, so the parameters themselves are sampled before and after.
    """
    before, errors, outcomes = _samples(module), [], []
    stored = {_rounded(sample) for sample in map(_sample, offers[0].entries.values()) if sample is not None}
    for offer in offers:
        try:
            result = load(module, offer, path)
        except DeserializeError as error:
            errors.append(error)
            continue
        after = _samples(module)
        same = {name: each for name, each in after.items() if name in before and each.equal(before[name])}
        left = [name for name, each in same.items() if _rounded(each) not in stored]
        # Zeros and ones are stored for many a model, so that it has them too proves nothing.
        had_them = any(each.unique().numel() > 1 for name, each in same.items() if name not in left)
        took_weights = not left or had_them or len(same) < len(after)
        outcomes.append(Outcome(left, list(getattr(result, "unexpected_keys", ())), took_weights))
        if took_weights:
            return outcomes[-1]
    if outcomes:
        return outcomes[0]
    raise errors[0]


def _samples(module: Any) -> dict[str, Any]:
    found = {name: _sample(each) for name, each in module.named_parameters()}
    return {name: each for name, each in found.items() if each is not None}


def _sample(value: Any) -> Any:
    """Some elements from all over a dense tensor of floats. None for any other value."""
    torch = torch_tensors.imported()
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta or value.is_nested:
        return None
    if value.layout is not torch.strided or not value.is_floating_point() or not value.numel():
        return None
    some = value.detach().reshape(-1)[:: -(-value.numel() // _SAMPLED)]
    return some.cpu().double().nan_to_num()


def _rounded(sample: Any) -> tuple[float, ...]:
    return tuple(sample.bfloat16().tolist())


def _on_the_way(module: Any, key: str) -> Iterator[Any]:
    yield module
    for name in key.split(".")[:-1]:
        if name not in module._modules or (module := module._modules[name]) is None:
            return
        yield module


def _has_hooks(module: Any) -> bool:
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return any(_is_own(getattr(each, "hook", each)) for each in [type(module)._load_from_state_dict, *hooks])


def _is_own(function: Any) -> bool:
    return not str(getattr(function, "__module__", "")).startswith(_STOCK)


def _takes_strict(method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
