"""Values that are stored as their parts: tensors that are not plain, generators and arrays of objects."""

import collections
import decimal
import fractions
import random
import uuid
import warnings
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

from milepost.errors import DeserializeError
from tests.state.memory import Saved, exact, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|deprecated|invariant checks)")


class Tagged(torch.Tensor):
    pass


def tagged():
    value = torch.randn(4, 4).as_subclass(Tagged)
    value.tag, value.affine = random.random(), torch.randn(2)
    return value


def thinned():
    return torch.randn(4, 4) * (torch.rand(4, 4) < 0.5)


TENSORS = {
    "coo": lambda: thinned().to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0, 1]], torch.randn(3, 4), (4, 4)),
    "parameter": lambda: nn.Parameter(thinned().to_sparse()),
    "csr": lambda: thinned().to_sparse_csr(),
    "bsc": lambda: thinned().to_sparse_bsc((2, 2)),
    "quantized": lambda: torch.quantize_per_tensor(thinned(), random.random(), 3, torch.qint8),
    "by channel": lambda: torch.quantize_per_channel(
        thinned(), torch.rand(4), torch.arange(4), 1, torch.quint8
    ),
    "subclass": tagged,
}


def described(tensor):
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return type(tensor), tensor.layout, tensor.dtype, coalesced, exact(dense), exact(vars(tensor))


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_that_is_not_plain_round_trips_and_loads_in_place(name):
    source, own = TENSORS[name](), TENSORS[name]()
    saved = Saved({"w": source})
    assert described(saved.load()["w"]) == described(source)
    assert saved.load(into={"w": own})["w"] is own
    assert described(own) == described(source)
    assert type(saved.load(device="numpy")["w"]) is dict
    with pytest.raises(DeserializeError, match="'w': a value of form"):
        saved.plan(into={"w": torch.zeros(4, 4)})


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_round_trips(layout):
    parts = [torch.randn(1, 2), torch.randn(3, 2)]
    loaded = round_trip(torch.nested.nested_tensor(parts, layout=layout))
    assert (loaded.layout, exact(list(loaded.unbind()))) == (layout, exact(parts))


def test_a_sparse_buffer_is_checked_and_selected_as_a_dense_one_is():
    def holding(tensor):
        model = nn.Module()
        model.register_buffer("graph", tensor.to_sparse())
        return model

    saved = Saved(holding(torch.eye(2) * 1e6))
    with pytest.raises(DeserializeError, match="float32 in the checkpoint, float16"):
        saved.plan(into=holding(torch.eye(2).half()))
    with pytest.warns(UserWarning, match="shape"):
        saved.load(into=holding(torch.eye(3)), strict=False)
    assert saved.load(keys="*.values")["graph"].is_sparse


def test_a_sparse_index_out_of_bounds_is_refused():
    saved = Saved(torch.eye(2).to_sparse())
    saved.data[0][0] = 9
    with pytest.raises(DeserializeError, match="malformed"):
        saved.load()


def assert_training_goes_on_alike(make, step):
    source, resumed = make(), make()
    step(**source)
    round_trip(source, into=resumed, resuming=True)
    for each in (source, resumed):
        step(**each)
    assert exact(list(resumed["model"].parameters())) == exact(list(source["model"].parameters()))
    return source, resumed


def test_a_sparse_buffer_and_a_sparse_embeddings_momentum_resume():
    def make():
        model = nn.Embedding(6, 2, sparse=True)
        model.register_buffer("graph", thinned().to_sparse())
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 1, 4])).square().sum().backward()
        optimizer.step()

    source, resumed = assert_training_goes_on_alike(make, step)
    assert described(resumed["model"].graph) == described(source["model"].graph)


@pytest.fixture(scope="module")
def torchao():
    with warnings.catch_warnings(action="ignore"):
        import torchao.optim
        import torchao.quantization
    return torchao


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_optimizers_resume(torchao, name):
    def make():
        model = nn.Linear(128, 64)
        return {"model": model, "optimizer": getattr(torchao.optim, name)(model.parameters())}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.linspace(0, 1, 128)).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()

    source, resumed = assert_training_goes_on_alike(make, step)
    round_trip(source, into=resumed)
    moments = [each["optimizer"].state_dict()["state"][0]["exp_avg"] for each in (source, resumed)]
    assert type(moments[1]) is type(moments[0]) is not torch.Tensor
    assert exact(vars(moments[1])) == exact(vars(moments[0]))


@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchaos_weights_load(torchao, name):
    source, model, other = (nn.Sequential(nn.Linear(32, 8)) for _ in range(3))
    for each in (source, model):
        torchao.quantization.quantize_(each, getattr(torchao.quantization, name)())
    saved, x = Saved(source), torch.randn(20, 32)
    other.load_state_dict(saved.load(), assign=True)
    assert exact(saved.load(into=model)(x)) == exact(other(x)) == exact(source(x))


def test_a_model_that_torch_has_quantized_loads():
    source, model = (torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2))) for _ in range(2))
    x = torch.randn(3, 4)
    assert exact(round_trip(source, into=model)(x)) == exact(source(x))


GENERATORS = [
    (np.random.default_rng, lambda each: (each.random(), each.spawn(1)[0].random())),
    (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda each: each.normal()),
    (np.random.RandomState, lambda each: each.normal()),
    (np.random.SFC64, lambda each: each.random_raw()),
    (random.Random, lambda each: each.gauss()),
    (lambda seed: torch.Generator().manual_seed(seed), lambda each: torch.rand(1, generator=each).item()),
]


@pytest.mark.parametrize(("make", "draw"), GENERATORS)
def test_a_generator_goes_on_where_it_was(make, draw):
    source, own = make(1), make(2)
    draw(source)
    saved = Saved({"rng": source})
    assert saved.load(into={"rng": own})["rng"] is own
    assert draw(saved.load(device="numpy")["rng"]) == draw(own) == draw(source)


def test_a_generator_of_another_kind_is_refused():
    with pytest.raises(DeserializeError, match=r"numpy\.PCG64 in the checkpoint"):
        round_trip([np.random.default_rng()], into=[random.Random()])


@pytest.mark.parametrize(
    "make",
    [
        lambda word: np.array([["cat", word], [None, 1.5]], object).T,
        lambda word: np.array([[word, 2], [3]], object),
        lambda word: np.array(word, object),
        lambda word: np.array(["cat", word], "T"),
        lambda word: np.ma.masked_array([len(word), 2], [word == "dog", False], fill_value=7),
    ],
)
def test_an_array_of_objects_round_trips_and_loads_in_place(make):
    source, own = make("dog"), make("other")
    assert round_trip([source], into=[own])[0] is own
    for loaded in (round_trip(source), own):
        assert (repr(loaded), np.asarray(loaded).tolist()) == (repr(source), np.asarray(source).tolist())


def test_the_standard_librarys_numbers_and_ids_round_trip():
    values = [decimal.Decimal("1.10"), decimal.Decimal("-NaN"), fractions.Fraction(-1, 3), uuid.uuid4()]
    assert repr(round_trip(values, into=[None] * 4)) == repr(values)


def transitions(count, maxlen):
    return collections.deque([(np.full(2, at), np.ones(1)) for at in range(count)], maxlen)


@pytest.mark.parametrize("held", [0, 2, 3, 7])
def test_a_deque_takes_what_was_stored_and_keeps_its_own_maxlen(held):
    own = transitions(held, 50)
    round_trip({"replay": transitions(3, 5)}, into={"replay": own}, resuming=True)
    assert exact(own) == exact(transitions(3, 50))


def test_a_deque_that_would_drop_items_is_refused():
    with pytest.raises(DeserializeError, match="3 items in the checkpoint, room for 2"):
        round_trip({"replay": transitions(3, 5)}, into={"replay": transitions(0, 2)})
    with pytest.raises(DeserializeError, match="room for 2"):
        round_trip([transitions(3, 5)], into=[transitions(0, 2)])


def test_containers_within_containers_are_filled_in_place_too():
    first, second, twice = transitions(0, 50), [], []
    template = {"buffers": [first, (second, 0), twice, twice]}
    round_trip({"buffers": [transitions(3, 5), ([1], 2), [3], [4], [5]]}, into=template)
    assert exact([first, second]) == exact([transitions(3, 50), [1]])
    assert template["buffers"][1:] == [([1], 2), [3], [4], [5]]


@pytest.mark.parametrize(
    ("stored", "own", "expected"),
    [
        ((1, 2), [], [1, 2]),
        ([1, 2], collections.deque(), collections.deque([1, 2])),
        (frozenset({1}), set(), {1}),
        (b"ab", bytearray(), bytearray(b"ab")),
        (Namespace(a=1), Namespace(), Namespace(a=1)),
        (collections.UserList([1]), collections.UserList(), collections.UserList([1])),
    ],
)
def test_an_empty_container_is_filled_whatever_kind_was_stored(stored, own, expected):
    round_trip({"it": stored}, into={"it": own})
    assert exact(own) == exact(expected)
