import collections
import dataclasses
from argparse import Namespace

import numpy as np
import pytest
import torch

from milepost._state.record import record
from milepost.errors import DeserializeError
from tests.state.memory import Saved, exact, round_trip

Pair = collections.namedtuple("Pair", "weight step")


@record
@dataclasses.dataclass
class Mutable:
    weight: object
    step: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: object
    step: int


@pytest.mark.parametrize("cls", [dict, Namespace, Mutable])
def test_a_mutable_template_is_restored_in_place(cls):
    weight = torch.zeros(2)
    template = cls(weight=weight, step=0)
    assert round_trip(cls(weight=torch.ones(2), step=7), into=template) is template
    assert exact(template) == exact(cls(weight=weight, step=7))
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("cls", [Pair, Frozen, lambda *values: values])
def test_an_immutable_template_is_rebuilt_around_its_tensors(cls):
    weight = np.zeros(2)
    template = cls(weight, 0)
    assert exact(round_trip(cls(np.ones(2), 7), into=template)) == exact(cls(np.ones(2), 7))
    assert exact(template) == exact(cls(np.ones(2), 0))


def test_only_the_templates_subtrees_are_fetched():
    saved = Saved({"a": np.ones(1), "b": {"c": np.ones(1)}, "d": np.ones(1)})
    template = {"a": np.zeros(1), "b": None}
    assert saved.fetched(into=template) == ["a", "b.c"]
    assert exact(saved.load(into=template)) == exact({"a": np.ones(1), "b": {"c": np.ones(1)}})


def test_containers_of_plain_values_take_what_was_saved_however_it_grew():
    saved = {
        "losses": [{"a": 1.0}, {"a": 0.5}],
        "seen": {1, 2},
        "counts": collections.Counter("ab"),
        "new": {"k": 1},
    }
    template = {"losses": [{"a": 9.0}], "seen": {5}, "counts": collections.Counter("z"), "new": {}}
    held = dict(template)
    round_trip(saved, into=template)
    assert exact(held) == exact(saved)


def test_every_mismatch_is_listed_and_nothing_changes():
    saved = Saved(
        {"fine": np.ones(1), "step": 7, "shape": np.ones(2), "lossy": np.ones(1), "kind": 1, "list": [1, 2]}
    )
    template = {"fine": np.zeros(1), "step": 0, "shape": np.zeros(3), "lossy": np.zeros(1, "f4")}
    template |= {"kind": np.zeros(1), "list": [None, None, np.zeros(1)], "missing": 0}
    before = exact(template)
    with pytest.raises(DeserializeError) as caught:
        saved.load(into=template)
    named = [line.split("'")[1] for line in str(caught.value).splitlines()[1:]]
    assert named == ["shape", "lossy", "kind", "list.2", "missing"]
    assert exact(template) == before


def test_planning_a_load_changes_nothing():
    template = {"w": np.zeros(1), "step": 0, "list": []}
    Saved({"w": np.ones(1), "step": 7, "list": [1]}).plan(into=template)
    assert exact(template) == exact({"w": np.zeros(1), "step": 0, "list": []})


def test_widening_is_allowed_across_frameworks():
    assert round_trip(torch.tensor([1.5], dtype=torch.bfloat16), into=np.zeros(1)).tolist() == [1.5]


def test_without_strict_it_casts_skips_what_is_missing_and_warns_of_other_shapes():
    template = {"cast": torch.zeros(1, dtype=torch.bfloat16), "missing": 3, "shape": np.zeros(3)}
    with pytest.warns(UserWarning, match="'shape'"):
        round_trip({"cast": torch.tensor([1.001]), "shape": np.ones(2)}, into=template, strict=False)
    assert (template["cast"].tolist(), template["missing"], template["shape"].tolist()) == ([1], 3, [0, 0, 0])


def test_a_tensor_that_cannot_be_written_is_replaced():
    template = {"a": np.broadcast_to(0.0, 2), "b": torch.zeros(1).expand(2)}
    saved = {"a": np.arange(2.0), "b": torch.arange(2.0)}
    assert exact(round_trip(saved, into=template)) == exact(saved)


def test_an_object_that_cannot_be_restored_is_not_silently_replaced():
    with pytest.raises(DeserializeError, match="'loader': cannot load into a DataLoader"):
        round_trip({"loader": 1}, into={"loader": torch.utils.data.DataLoader([1])}, strict=False)


def test_a_record_in_the_template_is_replaced_through_its_own_class():
    class Doubled:
        def into_item(self, settings):
            return 4

        @classmethod
        def from_item(cls, item, device):
            return item * 2

    assert round_trip({"a": Doubled()}, into={"a": Doubled()}) == {"a": 8}


def test_a_tied_template_takes_separate_tensors_only_if_they_are_equal():
    tied, values = torch.zeros(50), torch.arange(50.0)
    round_trip([values, values.clone()], into=[tied, tied.detach()])
    assert tied.tolist() == values.tolist()
    other = values.clone()
    other[23] = -1
    with pytest.raises(DeserializeError, match="ties '0' and '1'"):
        round_trip([values, other], into=[tied, tied.detach()])
    round_trip([other, values], into=[tied, tied], strict=False)
    assert tied.tolist() == other.tolist()


def test_a_tied_checkpoint_fills_separate_tensors_without_tying_them():
    first, second = round_trip([torch.ones(2)] * 2, into=[torch.zeros(2), torch.zeros(2)])
    first += 1
    assert (first.tolist(), second.tolist()) == ([2, 2], [1, 1])
