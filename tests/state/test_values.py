import collections
import dataclasses
import datetime as dt
import enum
import pathlib
import random
import struct
import threading
import time
import types
from argparse import Namespace
from typing import NamedTuple

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from milepost._state.capture.snapshot import snapshot
from milepost.errors import UnsupportedRecord
from milepost_core.format.tree import MAX_DEPTH
from tests.state.memory import Saved, exact, round_trip


class Point(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Config:
    rate: float

    def __post_init__(self):
        self.rate *= 2
        self.derived = [self.rate]


class Stage(enum.Enum):
    FIT = "fit"
    ODD = object()


class Level(enum.IntEnum):
    ONE = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def subclass(base, *arguments):
    def refuse(self, *arguments):
        raise AssertionError("the subclass's own code ran")

    cls = type(f"My{base.__name__}", (base,), {})
    value = cls(*arguments)
    value.note = ("kept", 1)
    cls.__new__ = cls.__init__ = cls.__setitem__ = cls.__setattr__ = refuse
    return value


NAN = struct.unpack(">d", bytes.fromhex("fff4000000000123"))[0]
HASHABLE = [
    *(None, True, 1, 1.0, -0.0, NAN, float("inf"), 1e-320, complex(-0.0, NAN)),
    *(2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**128 + 1, -(7**9000)),
    *("", "7", "é", "\ud800", "\ud83d\ude00", b"", b"\xff", bytes(range(256)) * 20),
    *((), (1, (True,)), frozenset({1, "1"}), range(2, 2**70, 3), Point(1, 2.0), Frozen((1,))),
    *(Stage.FIT, Stage.ODD, Level.ONE, Access.READ, Access.READ | Access.WRITE, Access(0), Point, int),
    *(pathlib.Path("a/b"), pathlib.PurePosixPath("\udc80"), pathlib.PureWindowsPath("c:/a")),
    *(dt.date(2024, 2, 29), dt.timedelta(-1, 2, 3), dt.datetime(2024, 1, 2, 3, 4, 5, 6, fold=1)),
    *(
        dt.datetime(2024, 1, 2, tzinfo=dt.UTC),
        dt.datetime(1, 1, 2, tzinfo=dt.timezone(-dt.timedelta(hours=2), "X")),
    ),
    *(np.float64(0.1), np.float32(-0.0), np.uint64(2**64 - 1), np.bool_(True), np.datetime64("2024-01-02")),
    *(
        np.str_(""),
        np.str_("a\0"),
        np.bytes_(b"a\0"),
        np.dtype(">f4"),
        np.dtype([("a", "i1"), ("b", "f8", 2)]),
    ),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.__version__),
]
OTHERS = [
    *([], {}, set(), bytearray(b"a"), bytearray(5000), slice(1, None, "x"), {1, "1", (1,)}),
    *(collections.OrderedDict(b=1, a=2), collections.Counter({3: 1, 7: 2}), collections.deque([1, 2], 5)),
    *(collections.defaultdict(list, a=[1]), collections.defaultdict(None), Config(1.0)),
    *(Namespace(rate=1, path=pathlib.Path("x")), types.SimpleNamespace(a=Namespace())),
    *(random.Random(1).getstate(), np.random.RandomState(1).get_state(), np.random.PCG64(1).state),
]


def label(value):
    return type(value).__name__


@pytest.mark.parametrize("value", HASHABLE + OTHERS, ids=label)
def test_a_value_returns_as_it_was_at_any_depth(value):
    record = [value, {"a": (Point(value, [value]),)}]
    assert exact(round_trip(value)) == exact(value)
    assert exact(round_trip(record)) == exact(record)


@pytest.mark.parametrize("value", HASHABLE, ids=label)
def test_a_key_or_set_member_returns_as_it_was(value):
    record = [{value: np.ones(2)}, {value}]
    saved = Saved(record)
    assert exact(saved.load()) == exact(record)
    assert len(saved.names) == 1


hashables = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.binary()
    | st.text(st.characters(codec=None))
    | st.sampled_from(Access),
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3) | st.builds(Frozen, inner)
    ),
    max_leaves=4,
)
tensors = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
values = st.recursive(
    hashables | tensors | tensors.map(np.transpose) | st.sets(hashables, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(hashables, inner, max_size=3)
        | st.dictionaries(hashables, inner, max_size=3).map(collections.OrderedDict)
        | st.builds(Point, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(values)
def test_any_nested_value_returns_as_it_was(value):
    assert exact(round_trip(value)) == exact(value)


def test_keys_that_read_the_same_do_not_collide():
    record = {7: np.zeros(1), "7": np.ones(1), "a.b": np.full(1, 2), "a": {"b": np.full(1, 3)}}
    saved = Saved(record)
    assert saved.names == ["7", "7#2", "a.b", "a.b#2"]
    assert exact(saved.load()) == exact(record)


def test_optimizer_and_scheduler_state_keep_their_key_types_and_order():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 3, 3])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    objects = [model, optimizer, scheduler]
    assert exact(round_trip(objects)) == exact([each.state_dict() for each in objects])


@pytest.mark.parametrize(
    ("base", "content"),
    [
        *((base, {"a": 1}) for base in (dict, collections.OrderedDict, collections.Counter)),
        *((base, [1, 2]) for base in (list, tuple, set, frozenset, collections.deque, bytes)),
        *((str, "\ud800"), (int, 2**70), (float, -0.0), (complex, 1j), (collections.defaultdict, int)),
    ],
)
def test_a_subclass_keeps_its_type_and_attributes_without_its_code_running(base, content):
    value = subclass(base, content)
    assert exact(round_trip(value)) == exact(value)


def test_a_set_is_stored_the_same_whatever_its_order():
    first, second = set(range(0, 24, 8)), set(range(16, -8, -8))
    assert list(first) != list(second)
    assert snapshot(first, None).tree == snapshot(second, None).tree


def test_later_changes_to_lists_and_bytes_do_not_reach_the_snapshot():
    record = {"list": [1], "short": bytearray(2), "long": bytearray(5000)}
    taken = snapshot(record, None)
    packed = msgpack.packb(taken.tree)
    for each in record.values():
        each[0] = 9
    taken.tensors[0].read(0, memoryview(blob := bytearray(5000)))
    assert msgpack.packb(taken.tree) == packed
    assert not any(blob)


def test_long_bytes_are_stored_outside_the_tree_but_not_listed_as_tensors():
    saved = Saved({"short": bytes(4096), "long": bytes(4097)})
    assert [each.nbytes for each in saved.tensors] == [4097]
    assert saved.names == []


def test_fields_name_their_tensors():
    one = np.ones(1)
    assert Saved(Namespace(a=Point(Frozen(one), [one]))).names == ["a.x.value", "a.y.0"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_the_deepest_tree_that_is_accepted_loads():
    assert round_trip(nested(MAX_DEPTH)) == nested(MAX_DEPTH)
    with pytest.raises(UnsupportedRecord, match="nested more than"):
        snapshot(nested(MAX_DEPTH + 1), None)


def test_a_cycle_is_refused_but_a_repeated_value_is_not():
    shared = [1]
    assert round_trip([shared, shared]) == [[1], [1]]
    shared.append({"back": shared})
    with pytest.raises(UnsupportedRecord, match=r"'1\.back': it contains itself"):
        snapshot(shared, None)


def holding_a_tensor():
    value = collections.OrderedDict()
    value.hidden = torch.ones(1)
    return value


@pytest.mark.parametrize(
    "value",
    [
        *(object(), lambda: 0, ValueError(), time.gmtime(0), collections.defaultdict(lambda: 0)),
        *({torch.ones(1): 1}, {torch.nn.ReLU()}, holding_a_tensor(), threading.Event()),
    ],
    ids=label,
)
def test_what_only_pickle_could_save_is_refused_with_its_path_and_a_way_out(value):
    with pytest.raises(UnsupportedRecord, match=r"cannot store 'outer\.0.* a Record"):
        snapshot({"outer": [value]}, None)


def test_a_generator_of_ones_own_class_is_pointed_to_rng_state():
    with pytest.raises(UnsupportedRecord, match="RngState"):
        snapshot(type("Own", (random.Random,), {})(), None)
