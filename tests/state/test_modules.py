"""Modules load as torch would load them, and a load that leaves something out says so."""

import pytest
import torch
from torch import nn

from milepost.errors import DeserializeError
from tests.state.memory import Saved, exact, round_trip


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def same(one, other):
    return exact(list(one.state_dict().values())) == exact(list(other.state_dict().values()))


def prefixed(prefix, module):
    return {prefix + key: each for key, each in module.state_dict().items()}


def test_a_lax_load_counts_what_it_leaves():
    saved, model = Saved({"model": prefixed("backbone.", nn.Linear(2, 2))}), nn.Linear(2, 2)
    counts = r"0 of 2 weights are loaded.* 2 are missing from the checkpoint, 2 are only in the checkpoint"
    with pytest.warns(UserWarning, match=counts):
        saved.load(into={"model": model}, strict=False)


@pytest.mark.parametrize(
    "template",
    [
        lambda: {"model": network(), "step": 0},
        lambda: {"net": network(), "step": 0},
        lambda: {"model": network().state_dict(), "seen": torch.zeros(2, dtype=torch.int64)},
        lambda: {"model": Renaming("encoder.")},
        lambda: {"model": Renaming("encoder.", returns=False)},
    ],
)
def test_a_lax_resume_that_matches_no_weight_raises(template):
    saved = Saved({"model": prefixed("backbone.", network()), "step": 3, "seen": torch.tensor([1, 2])})
    with pytest.raises(DeserializeError, match="no weight of the checkpoint matches"):
        saved.load(into=template(), strict=False, resuming=True)


def test_a_lax_resume_with_a_new_head_goes_on():
    source, template = (
        {"body": network(), "head": nn.Linear(3, 2)},
        {"body": network(), "head": nn.Linear(3, 5)},
    )
    with pytest.warns(UserWarning, match="6 of 8 weights are loaded"):
        round_trip(source, into=template, strict=False, resuming=True)
    assert same(template["body"], source["body"])


class Renaming(nn.Sequential):
    def __init__(self, prefix, returns=True):
        super().__init__(*network())
        self.prefix, self.returns = prefix, returns

    def load_state_dict(self, state, strict=True):
        result = super().load_state_dict({k.removeprefix(self.prefix): v for k, v in state.items()}, strict)
        return result if self.returns else None


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_strips_a_prefix_itself(strict):
    source = network()
    model = round_trip(
        prefixed("backbone.", source), into=Renaming("backbone."), strict=strict, resuming=True
    )
    assert same(model, source)


def test_a_module_that_counts_on_the_prefix_of_ddp_gets_it():
    class Cutting(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({key[len("module.") :]: each for key, each in state.items()})

    source = nn.Linear(2, 2)
    assert same(round_trip(prefixed("module.", source), into=Cutting(2, 2)), source)


def test_a_module_that_moves_tensors_between_keys_gets_copies():
    def shift(module, state, prefix, *_):
        moved = {f"{int(key[0]) + 1}{key[1:]}": state.pop(key) for key in list(state)}
        state.update(moved)

    source = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(shift)
    assert same(round_trip(source, into=model), source)


def test_the_old_weight_norm_loads_into_the_new():
    with pytest.warns(FutureWarning):
        source = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    assert torch.equal(round_trip(source, into=model)[0].weight, source[0].weight)


class Queue(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("queue", torch.randn(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.queue = torch.empty_like(state[prefix + "queue"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_resizes_a_buffer_while_the_rest_streams_in_place():
    source, model = (nn.Sequential(nn.Linear(2, 2), Queue(size)) for size in (5, 2))
    restore = Saved(source).plan(into=model)
    restore.sinks[0](0, memoryview(bytes(16)))
    assert model[0].weight.count_nonzero() == 0
    assert same(round_trip(source, into=model), source)


def test_a_misfit_beyond_a_modules_own_rules_is_still_found_before_anything_changes():
    source, model = (nn.Sequential(nn.BatchNorm1d(width), Queue(2)) for width in (2, 3))
    with pytest.raises(DeserializeError, match=r"'0\.weight': shape"):
        Saved(source).plan(into=model)


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_a_module_with_rules_of_its_own_still_skips_another_shape_when_lax(prefix):
    source, model = network(), Renaming("backbone.")
    model[0] = nn.Linear(5, 3)
    with pytest.raises(DeserializeError, match="size mismatch"):
        round_trip(source, into=model)
    with pytest.warns(UserWarning, match=r"not loaded:\n  '0\.weight'"):
        round_trip(
            {**source.state_dict(), **({"backbone.x": torch.ones(1)} if prefix else {})},
            into=model,
            strict=False,
        )
    assert torch.equal(model[0].bias, source[0].bias)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "module._orig_mod."])
def test_wrappers_make_no_difference(prefix):
    source = network()
    assert same(round_trip(prefixed(prefix, source), into=network()), source)
    assert same(round_trip(source, into=nn.DataParallel(network())), source)


def test_a_child_that_is_called_module_is_not_mixed_up_with_the_wrapper():
    def make():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    source = make()
    assert same(round_trip(nn.DataParallel(source), into=make()), source)
    assert same(round_trip(source, into=nn.DataParallel(make())), source)


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)})
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize("kept", ["embed.weight", "head.weight"])
def test_a_tie_may_be_stored_once(kept):
    source, model, plain = tied(), tied(), tied().state_dict()
    saved = Saved({kept: source.state_dict()[kept]})
    assert same(saved.load(into=model), source)
    assert model["head"].weight is model["embed"].weight
    assert exact(saved.load(into=plain)) == exact(source.state_dict())


def test_a_batch_norm_from_a_file_needs_no_count():
    source = network()
    state = {key: each for key, each in source.state_dict().items() if "num_batches" not in key}
    assert same(round_trip(state, into=network()), source)


class Merging(nn.Linear):
    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        return super().load_state_dict(own | {key: each for key, each in state.items() if key in own})


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_that_takes_nothing_without_a_word_does_not_resume(strict):
    saved = Saved(prefixed("backbone.", nn.Linear(2, 2)))
    with pytest.raises(DeserializeError, match="no weight of the checkpoint matches"):
        saved.load(into=Merging(2, 2), strict=strict, resuming=True)
    with pytest.warns(UserWarning, match="2 entries at the root are not loaded"):
        saved.load(into=Merging(2, 2), strict=strict)


def test_a_module_that_has_the_weights_already_resumes():
    model = Renaming("backbone.")
    assert round_trip(prefixed("backbone.", model), into=model, resuming=True) is model


@pytest.mark.filterwarnings("ignore:1 entries at the root are not loaded")
@pytest.mark.parametrize(
    "rule",
    [
        lambda module, state, *_: module.reset_parameters(),
        lambda module, state, *_: state.update(bias=module.bias.clone()),
        lambda module, state, *_: state.update(weight=state["weight"].T),
        lambda module, state, *_: state.update(weight=(state["weight"] + module.weight) / 2),
    ],
)
def test_a_modules_own_rules_give_what_they_give_with_torch_also_when_the_keys_fit(rule):
    source, ours, theirs = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    theirs.load_state_dict(ours.state_dict())
    for each in (ours, theirs):
        each.register_load_state_dict_pre_hook(rule)
    theirs.load_state_dict(source.state_dict())
    assert same(round_trip(source, into=ours), theirs)
