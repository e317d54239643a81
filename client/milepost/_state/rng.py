"""The random generators as one object that a record can hold."""

import random
import warnings
from typing import Any

import numpy as np

from milepost._distributed import ranks
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.forms.generators import generator_kind, set_state, state_of
from milepost.errors import DeserializeError, InvalidRequest
from milepost_core.format.tree import Item, Node


class RngState:
    """Python's, NumPy's and torch's global generators, and any others given.

    It holds no state of its own: the generators are read when it is saved and set when it is loaded.
    """

    def __init__(self, *extra_generators: Any) -> None:
        for generator in extra_generators:
            if generator_kind(generator) is None or isinstance(generator, random.SystemRandom):
                raise InvalidRequest(
                    "RngState takes random.Random, NumPy's Generator, RandomState or BitGenerator, "
                    f"and torch.Generator, not {type(generator).__name__}"
                )
        self._extras = extra_generators

    def state_dict(self) -> dict[str, Any]:
        """The state of every generator, as plain values and arrays."""
        state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if (torch := torch_tensors.imported()) is not None:
            # As arrays, which stay on the CPU whatever device a load names.
            state["torch"] = torch.get_rng_state().numpy()
            if torch.cuda.is_initialized():
                state["cuda"] = [each.numpy() for each in torch.cuda.get_rng_state_all()]
            if torch.backends.mps.is_available():
                state["mps"] = torch.mps.get_rng_state().numpy()
        if ranks.in_group():
            state["rank"], state["world_size"] = ranks.world().place
        state["extras"] = [{"kind": generator_kind(each), "state": state_of(each)} for each in self._extras]
        return state

    def gather(self) -> dict[str, Any]:
        """The generators of all ranks, for one of them to save in place of this object. All must call it.

        Loaded into an RngState, it gives each rank its own back.
        """
        first, *others = ranks.world().together(self.state_dict)
        return {**first, "other_ranks": others}

    def _mismatch(self, state: Any) -> str | None:
        """Why this object could not load a state, judging by its structure alone."""
        match state:
            case {"python": _, "numpy": _, "extras": list(extras)} if all(type(e) is dict for e in extras):
                saved, given = [each.get("kind") for each in extras], list(map(generator_kind, self._extras))
                return None if saved == given else f"saved with the extra generators {saved}, not {given}"
        return "not the state of an RngState"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators. Raises `DeserializeError` if the state was saved with other extra ones."""
        if problem := self._mismatch(state):
            raise DeserializeError(f"cannot restore the generators: {problem}")
        rank = ranks.rank()
        state = next((each for each in state.get("other_ranks", []) if each["rank"] == rank), state)
        if state.get("rank", 0) != rank:
            warnings.warn(
                f"the generators' state was saved by rank {state.get('rank', 0)} of "
                f"{state.get('world_size', 1)} and this is rank {rank}: they are left as they are. "
                "RngState.gather() and milepost.integrations.dcp keep those of every rank that saves",
                stacklevel=2,
            )
            return
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            _set_torch(state["torch"], state.get("cuda", []), state.get("mps"))
        for generator, saved in zip(self._extras, state["extras"], strict=True):
            set_state(generator, saved["state"])


def is_rng_state(item: Item) -> bool:
    return isinstance(item, Node) and all(key in (item.keys or ()) for key in ("python", "numpy", "extras"))


def _set_torch(cpu: Any, cuda: list[Any], mps: Any) -> None:
    if (torch := torch_tensors.imported()) is None:
        warnings.warn("torch's generator is not restored, since torch has not been imported", stacklevel=3)
        return
    torch.set_rng_state(torch.as_tensor(cpu))
    if mps is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(torch.as_tensor(mps))
    if cuda and torch.cuda.is_available():
        # Before CUDA starts, torch would queue these and then run any queued seeding over them.
        torch.cuda.init()
        for index, state in enumerate(cuda[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.as_tensor(state), index)
