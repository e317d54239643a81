"""The random generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np

from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.forms.form import Form, Parts


def _bit_classes() -> dict[str, Any]:
    """Not a constant, since NumPy imports `random` only when it is asked for."""
    return {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class Generator(Form):
    name = "generator"

    def fits(self, cls: type) -> bool:
        torch = torch_tensors.imported()
        known = (random.Random, np.random.Generator, np.random.RandomState, *_bit_classes().values())
        return cls in known or (torch is not None and cls is torch.Generator)

    def take_apart(self, value: Any) -> Parts:
        children = {"state": state_of(value)}
        # The generators that it will spawn follow from these, and not from its state.
        if isinstance(seeds := getattr(_bits(value), "seed_seq", None), np.random.SeedSequence):
            children["seeds"] = seeds.state
        return Parts(children, generator_kind(value))

    def put_together(self, cls: Any, parts: Parts) -> Any:
        state, seeds = parts.children["state"], parts.children.get("seeds")
        if cls is random.Random:
            generator: Any = random.Random()
        elif parts.static.startswith("torch."):
            generator = torch_tensors.imported().Generator(parts.static.removeprefix("torch."))
        else:
            bits = _bit_classes()[state["bit_generator"]](seeds and np.random.SeedSequence(**seeds))
            generator = cls(bits) if cls in (np.random.Generator, np.random.RandomState) else bits
        set_state(generator, state)
        return generator

    def misfit(self, template: Any, static: Any) -> str | None:
        own = generator_kind(template)
        return (
            None if static == own else f"a generator of {static} in the checkpoint, of {own} in the template"
        )

    def refill(self, template: Any, parts: Parts) -> Any:
        set_state(template, parts.children["state"])
        own = getattr(_bits(template), "seed_seq", None)
        if isinstance(own, np.random.SeedSequence) and "seeds" in parts.children:
            np.random.SeedSequence.__init__(own, **parts.children["seeds"])
        return template


def generator_kind(value: object) -> str | None:
    """Generators of one kind can take each other's state. None for anything else."""
    if isinstance(value, random.Random):
        return "python"
    if isinstance(value, np.random.RandomState):
        return "numpy.RandomState"
    if isinstance(bits := _bits(value), np.random.BitGenerator):
        return f"numpy.{type(bits).__name__}"
    if (torch := torch_tensors.imported()) is not None and isinstance(value, torch.Generator):
        return f"torch.{value.device.type}"
    return None


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    else:
        generator.set_state(torch_tensors.imported().from_numpy(state))


def _bits(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator
