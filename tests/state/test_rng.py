import random

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

from milepost._state.precision import HalfPrecisionSettings
from milepost._state.rng import RngState
from milepost.errors import DeserializeError, InvalidRequest
from tests.state.memory import Saved, exact


def draw():
    return random.gauss(), np.random.normal(), torch.randn(1).item()


def test_every_generator_goes_on_from_where_it_was_saved():
    python, legacy, modern = random.Random(), np.random.RandomState(), np.random.default_rng()
    bits, own = np.random.Philox(), torch.Generator()
    state = RngState(python, legacy, modern, bits, own)

    def draw_all():
        extras = python.gauss(), legacy.normal(), modern.random(), bits.random_raw()
        return draw(), extras, torch.rand(1, generator=own).item()

    draw_all()
    saved = Saved(state, HalfPrecisionSettings())
    expected = draw_all()
    saved.load(into=state)
    assert draw_all() == expected


def test_generators_are_restored_after_objects_that_draw_while_loading():
    class Drawing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            draw()

    state = {"rng": RngState(), "other": Drawing()}
    saved = Saved(state)
    expected = draw()
    saved.load(into=state)
    assert draw() == expected


def test_other_extra_generators_are_a_mismatch_before_anything_changes():
    with pytest.raises(DeserializeError, match="extra generators"):
        Saved(RngState(np.random.default_rng())).plan(into=RngState(random.Random()))
    with pytest.raises(InvalidRequest, match="not int"):
        RngState(7)


def test_one_rank_does_not_take_anothers_state(monkeypatch):
    def become(rank):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)

    become(0)
    saved = Saved(RngState())
    draw()
    become(1)
    before = exact(RngState().state_dict())
    with pytest.warns(UserWarning, match="saved by rank 0 of 2 and this is rank 1"):
        saved.load(into=RngState())
    assert exact(RngState().state_dict()) == before


def job(seed, shuffling):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.arange(24.0).view(12, 2)
    options = {"sampler": RandomSampler(data)} if "sampler" in shuffling else {"shuffle": True}
    options["generator"] = torch.Generator().manual_seed(seed) if "generator" in shuffling else None
    loader = StatefulDataLoader(data, 3, num_workers=int("worker" in shuffling), **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "rng": RngState(),
    }


def train(state, steps, losses):
    while True:
        for batch in state["loader"]:
            state["optimizer"].zero_grad()
            loss = state["model"](batch).square().mean()
            loss.backward()
            state["optimizer"].step()
            state["scheduler"].step()
            losses.append(loss.item())
            if len(losses) == steps:
                return losses


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("shuffling", ["plain", "generator", "sampler", "sampler and generator", "worker"])
@pytest.mark.parametrize("stop", [2, 4, 6])
def test_a_resumed_run_equals_the_unbroken_one_in_mid_epoch_and_at_its_end(stop, shuffling):
    unbroken = job(0, shuffling)
    expected = train(unbroken, 14, [])
    first = job(0, shuffling)
    losses = train(first, stop, [])
    saved, second = Saved(first), job(1, shuffling)
    saved.load(into=second)
    assert train(second, 14, losses) == expected
    assert exact(second["model"].state_dict()) == exact(unbroken["model"].state_dict())
