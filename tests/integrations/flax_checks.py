"""Run by test_jax.py, beside jax_checks.py."""

import warnings

import jax
import numpy as np

from tests.state.memory import Saved

with warnings.catch_warnings(action="ignore"):
    import flax.core
    from flax import nnx


def model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    )


def test_the_state_of_an_nnx_model_loads_with_and_without_a_template():
    source, x = model(0), np.arange(8, dtype="f4").reshape(4, 2)
    source(x)
    saved = Saved(nnx.state(source))
    expected = source(x).tolist()
    for state in (saved.load(), saved.load(into=nnx.state(model(1)))):
        assert jax.tree.structure(state) == jax.tree.structure(nnx.state(source))
        nnx.update(other := model(2), state)
        assert other(x).tolist() == expected


def test_an_nnx_model_is_restored_in_place():
    source, own, x = model(0), model(1), np.arange(8, dtype="f4").reshape(4, 2)
    assert Saved({"model": source}).load(into={"model": own}, resuming=True)["model"] is own
    assert own(x).tolist() == source(x).tolist()


def test_a_frozen_dict_returns_as_one():
    frozen = flax.core.freeze({"b": {"w": 1}, "a": 2})
    loaded = Saved(frozen).load()
    assert (type(loaded), loaded) == (type(frozen), frozen)
