import collections

import pytest
import torch
from torch import nn

from milepost.errors import DeserializeError
from tests.state.memory import Saved, exact, round_trip


def network(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))


def trained(make=torch.optim.AdamW, width=3):
    model = network(width)
    optimizer = make(model.parameters(), lr=0.1)

    def closure():
        loss = model(torch.randn(4, 2)).pow(3).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return {"model": model, "optimizer": optimizer}


def states(objects):
    return exact({name: each.state_dict() for name, each in objects.items()})


def addresses(objects):
    moments = [each for state in objects["optimizer"].state.values() for each in state.values()]
    return [each.data_ptr() for each in [*objects["model"].state_dict().values(), *moments]]


def test_a_model_and_a_warm_optimizer_are_filled_where_they_are():
    source, template = trained(), trained()
    before = addresses(template)
    round_trip(source, into=template)
    assert states(template) == states(source)
    assert addresses(template) == before


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "NAdam", "RMSprop", "LBFGS", "SGD"])
def test_a_fresh_optimizer_loads(name):
    make, model = getattr(torch.optim, name), network()
    source, template = trained(make), {"model": model, "optimizer": make(model.parameters())}
    round_trip(source, into=template, device="numpy")
    assert states(template) == states(source)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_an_optimizer_refuses_the_state_of_other_parameters(name):
    make = getattr(torch.optim, name)
    saved = Saved(trained(make)["optimizer"])
    with pytest.raises(DeserializeError, match=r"'state\.0'.*for a parameter of \(5, 2\)"):
        saved.plan(into=make(network(5).parameters()))
    with pytest.raises(DeserializeError, match=r"groups of \[4\] parameters in the checkpoint, \[2\]"):
        saved.plan(into=make(nn.Linear(2, 3).parameters()))
    with pytest.raises(DeserializeError, match="lose information"):
        saved.plan(into=make(network().bfloat16().parameters()))


def test_tied_state_is_untied_for_a_fresh_optimizer():
    source = trained()["optimizer"].state_dict()
    source["state"][1]["exp_avg"] = source["state"][2]["exp_avg"]
    state = round_trip(source, into=torch.optim.AdamW(network().parameters())).state_dict()["state"]
    assert state[1]["exp_avg"].tolist() == state[2]["exp_avg"].tolist()
    assert state[1]["exp_avg"].data_ptr() != state[2]["exp_avg"].data_ptr()


def test_a_modules_missing_and_unexpected_keys_are_errors_unless_not_strict():
    source = nn.ModuleDict({"kept": nn.Linear(2, 2), "old": nn.Linear(2, 2)})
    model = nn.ModuleDict({"kept": nn.Linear(2, 2), "new": nn.Linear(2, 2)})
    with pytest.raises(
        DeserializeError, match=r"(?s)'new\.weight': missing.*'old\.weight': in the checkpoint"
    ):
        round_trip(source, into=model)
    with pytest.warns(UserWarning, match="2 of 4 weights are loaded"):
        round_trip(source, into=model, strict=False)
    assert exact(model["kept"].state_dict()) == exact(source["kept"].state_dict())


def compiled(module):
    """The shape that torch.compile gives a module, without the seconds that importing it takes."""
    return nn.Sequential(collections.OrderedDict(_orig_mod=module))


@pytest.mark.parametrize("wrap_source", [True, False])
def test_compiled_and_plain_modules_load_each_other(wrap_source):
    source, model = trained()["model"], network()
    round_trip(compiled(source) if wrap_source else source, into=model if wrap_source else compiled(model))
    assert exact(model.state_dict()) == exact(source.state_dict())


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint():
    source = nn.Linear(4, 2)
    assert round_trip(source, into=nn.LazyLinear(2)).weight.tolist() == source.weight.tolist()


def test_a_module_without_memory_is_refused():
    with pytest.raises(DeserializeError, match="to_empty"):
        round_trip(nn.Linear(2, 2), into=nn.Linear(2, 2, device="meta"), strict=False)


def test_a_module_sees_its_extra_state_and_the_version_that_was_saved():
    class Extra(nn.Module):
        def __init__(self, extra):
            super().__init__()
            self.extra = extra

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.saw = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    source = Extra({"seen": torch.ones(5), "data": bytes(5000)})
    source._version = 9
    model = round_trip(compiled(source), into=Extra({"seen": torch.zeros(1)}))
    assert (exact(model.extra), model.saw) == (exact(source.extra), 9)


def test_an_observer_resizes_its_own_buffers():
    source, template = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    source(torch.randn(3, 2))
    assert exact(round_trip(source, into=template).state_dict()) == exact(source.state_dict())


class Copying:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return {
            key: each.clone() if isinstance(each, torch.Tensor) else each for key, each in self.state.items()
        }

    def load_state_dict(self, state):
        self.state = state


def test_other_objects_may_have_other_keys_empty_buffers_and_copies():
    source = Copying(same=torch.ones(2), grown=torch.ones(3), new=1)
    template = Copying(same=torch.zeros(2), grown=torch.zeros(0), old=1)
    assert exact(round_trip(source, into=template).state) == exact(source.state)


def test_another_shape_in_such_an_object_is_an_error_unless_not_strict():
    saved, template = Saved(Copying(w=torch.ones(3))), Copying(w=torch.zeros(2))
    with pytest.raises(DeserializeError, match=r"'w': shape \(3,\)"):
        saved.plan(into=template)
    assert saved.load(into=template, strict=False).state["w"].tolist() == [1, 1, 1]


def test_an_object_inside_a_state_dict_is_restored_and_not_replaced_by_a_dict():
    inner = Copying(step=0)
    outer = round_trip(Copying(inner=Copying(step=7)), into=Copying(inner=inner))
    assert outer.state["inner"] is inner
    assert inner.state == {"step": 7}


def test_a_failing_load_state_dict_is_reported_with_its_path():
    class Failing(Copying):
        def load_state_dict(self, state):
            raise KeyError("epoch")

    with pytest.raises(DeserializeError, match=r"Failing\.load_state_dict failed at 'a': KeyError"):
        round_trip({"a": Copying()}, into={"a": Failing()})


class Meter:
    def __init__(self, **totals):
        self.totals = totals

    def state_dict(self):
        return dict(self.totals)

    def load_state_dict(self, state):
        for name, total in self.totals.items():
            total.zero_()
            total += state[name]


def test_an_object_that_clears_itself_before_loading_still_gets_its_values():
    meter = Saved(Meter(a=torch.full([3], 5.0))).load(into=Meter(a=torch.ones(3)))
    assert meter.totals["a"].tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    "totals", [{"a": torch.ones(3).bfloat16()}, {"a": torch.ones(3), "b": torch.ones(1)}]
)
def test_an_object_with_a_narrower_or_an_extra_tensor_is_refused_before_it_changes(totals):
    with pytest.raises(DeserializeError, match=r"bfloat16|missing"):
        Saved(Meter(a=torch.full([3], 5.0))).load(into=Meter(**totals))
    assert totals["a"].tolist() == [1, 1, 1]


def test_the_state_of_another_kind_of_optimizer_is_refused():
    parameters = [torch.ones(1, requires_grad=True)]
    with pytest.raises(DeserializeError, match="another kind of optimizer"):
        Saved(torch.optim.AdamW(parameters)).load(into=torch.optim.SGD(parameters))


def test_a_glob_over_a_whole_optimizer_restores_its_settings_too():
    saved, fresh = (torch.optim.SGD([torch.ones(1, requires_grad=True)], lr) for lr in (0.5, 0.1))
    Saved({"o": saved}).load(into={"o": fresh}, keys="o.*")
    assert fresh.param_groups[0]["lr"] == 0.5
