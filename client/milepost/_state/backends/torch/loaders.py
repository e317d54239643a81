"""Makes a resumed torchdata loader draw exactly the random numbers that an unbroken one would."""

from typing import Any

from milepost._state.backends.torch import tensors as torch_tensors

_GENERATOR = "loader_generator"


def is_data_loader(value: object) -> bool:
    """Asking one of these for its state starts an iterator, which draws a seed."""
    return any(cls.__module__.startswith(("torchdata.", "torch.utils.data.")) for cls in type(value).__mro__)


def state_of(owner: Any) -> Any:
    """`state_dict()`; for a loader, with the generator that it was given, which it leaves out."""
    state = owner.state_dict()
    if _is_stateful_loader(owner) and owner.generator is not None:
        return {**state, _GENERATOR: owner.generator.get_state().numpy()}
    return state


def load(owner: Any, state: Any) -> None:
    if not _is_stateful_loader(owner):
        owner.load_state_dict(state)
        return
    generator = state.pop(_GENERATOR, None)
    owner.load_state_dict(state)
    # The unbroken run's iterator had started before the save. Starting this one now puts its extra
    # draw before the generators are restored, and not after.
    owner.state_dict()
    if generator is not None and owner.generator is not None:
        owner.generator.set_state(torch_tensors.imported().from_numpy(generator))


def _is_stateful_loader(value: object) -> bool:
    return any(cls.__name__ == "StatefulDataLoader" for cls in type(value).__mro__) and is_data_loader(value)
