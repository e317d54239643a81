import gzip
import json
import os
from pathlib import Path

import ml_dtypes
import msgpack
import numpy as np
import pytest

from tests.files.makers import (
    Opened,
    burn_bpk,
    burn_json,
    burn_mpk,
    burn_parameter,
    burn_tensor,
)
from tests.state.memory import exact

WRITERS = {
    "burn-mpk": burn_mpk,
    "burn-mpk-gz": lambda *record: gzip.compress(burn_mpk(*record), 1),
    "burn-json": lambda *record: burn_json(*record, indent=1),
}
FLOATS = {"f32": "f4", "f64": "f8", "half::binary16::f16": "f2", "half::bfloat::bf16": ml_dtypes.bfloat16}


def model(weight, wrap):
    return {
        "linear1": {"weight": wrap(weight), "bias": None, "stride": [None, None]},
        "layers": [{"value": {"mask": wrap(np.array([True, False]))}}, {"value": [1, 2]}, {"value": []}],
        "counts": wrap(np.array([-1, 70_000], "i4")),
        "scalars": [0.5, -40, 2**64 - 1, "é", True],
    }


@pytest.mark.parametrize("float_type", FLOATS)
@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("form", WRITERS)
def test_a_record_loads_with_its_parameters_as_arrays(form, older, float_type):
    rows = 7000 if float_type in ("f32", "half::binary16::f16") and older else 7
    weight = np.random.default_rng(0).normal(size=(rows, 5)).astype(FLOATS[float_type])
    item = model(weight, lambda array: burn_parameter(array, older=older, as_json=form == "burn-json"))
    opened = Opened(WRITERS[form](item, float_type))
    assert (opened.format, opened.note) == (form, None)
    assert (opened["linear1.weight"].offset is not None) == (form == "burn-mpk" and not older)
    assert exact(opened.load()) == exact(model(weight, lambda array: array))


def test_optimizer_state_keeps_its_order_from_epoch_to_epoch():
    state = {
        key: {"moment": burn_tensor(np.ones(2, "f4")), "time": 3} for key in ("v" * 13, "0" * 13, "a" * 13)
    }
    first, second = Opened(burn_mpk(state)), Opened(burn_mpk(dict(reversed(state.items()))))
    assert first.tree == second.tree
    assert next(iter(first.indexes)) == "0000000000000.moment"


@pytest.mark.parametrize("item", [None, 0.25])
def test_a_schedulers_record_may_hold_no_tensor(item):
    opened = Opened(burn_mpk(item))
    assert (opened.format, opened.load()) == ("burn-mpk", item)


def test_json_nulls_are_nans():
    loaded = Opened(burn_json({"value": [None, 1.5, 1e300], "shape": [3]})).load()
    np.testing.assert_array_equal(loaded, np.array([np.nan, 1.5, np.inf], "f4"), strict=True)


def test_dtypes_that_are_maps():
    item = {
        "mask": {"bytes": b"\1\0", "shape": [2], "dtype": {"Bool": "Native"}},
        "packed": {"bytes": b"abcdef", "shape": [2], "dtype": {"QFloat": {"value": "Q8S"}}},
    }
    opened = Opened(burn_mpk(item))
    assert (opened["mask"].dtype, opened["packed.bytes"].shape) == ("bool", (6,))
    assert "quantised" in opened.note


@pytest.mark.parametrize("indefinite", [False, True])
@pytest.mark.parametrize("alignment", [1, 256])
def test_burnpack_is_read_in_place_in_both_alignments(alignment, indefinite):
    arrays = {"a.bias": np.zeros(100, "f4"), "a.weight": np.arange(6, dtype="f2").reshape(2, 3)}
    opened = Opened(burn_bpk(arrays, alignment, indefinite_containers=indefinite))
    assert opened.format == "burn-bpk" and all(found.offset for found in opened.tensors)
    assert exact(opened.load()) == exact(arrays)


@pytest.mark.parametrize(
    "first", [np.zeros(100, "f4"), np.zeros(64, "f4"), np.full(64, 0.1, "f4")], ids=range(3)
)
@pytest.mark.parametrize("alignment", [1, 256])
def test_a_newline_does_not_hide_a_burnpacks_alignment(alignment, first):
    arrays = {"a": first, "b": np.arange(6, dtype="f2")}
    assert exact(Opened(burn_bpk(arrays, alignment) + b"\r\n").load()) == exact(arrays)


def test_a_burnpack_that_could_be_read_two_ways_is_not_read():
    data = burn_bpk({"a": np.zeros(100, "f4"), "b": np.ones(3, "f4")}, 1) + b"x" * 300
    assert "hide where its tensors begin" in Opened(data).note


def test_a_burnpack_cut_anywhere_is_not_taken_for_the_other_alignment():
    data = burn_bpk({"a": np.zeros(3, "f4"), "b": np.ones(100, "f4")})
    assert {Opened(data[:length]).format for length in range(len(data))} == {None}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (burn_mpk({"bytes": b"abc", "shape": [1], "dtype": "F32"}), "do not match its shape"),
        (burn_mpk({"bytes": [256], "shape": [1], "dtype": "U8"}), "are not bytes"),
        (burn_mpk({"value": [1.0, "a"], "shape": [2]}), "not all numbers"),
        (burn_mpk({"value": [1.0], "shape": [1]}, "f7"), "no known float type"),
        (burn_mpk(None)[:-1], "cut short"),
        (burn_json(None)[:-1], "damaged or cut short"),
        (burn_mpk({"a": 1, "b": 2}).replace(b"item\x82", b"item\x81"), "ends early"),
        (gzip.compress(burn_mpk("x" * 100))[:-8] + bytes(8), "compressed data is damaged"),
        (b"NRUB\2\0\0\0\0\0", "its version is 2"),
    ],
    ids=range(9),
)
def test_damage_is_named(data, cause):
    note = Opened(data).note
    assert note.startswith("looks like burn-") and cause in note


# Files that Burn itself wrote are not in this repository. BURN_SAMPLES names a folder that has them.
if os.environ.get("BURN_SAMPLES"):
    BURN_SAMPLES = Path(os.environ["BURN_SAMPLES"])

    def test_burns_own_mpk():
        data = (BURN_SAMPLES / "burn-lstm.mpk").read_bytes()
        opened = Opened(data)
        assert len(opened.tensors) == 42 and all(found.offset for found in opened.tensors)
        written = msgpack.unpackb(data)["item"]["stacked_lstm"]["layers"][0]["weight_ih"]["weight"]["param"]
        array = opened.load()["stacked_lstm"]["layers"][0]["weight_ih"]["weight"]
        assert burn_tensor(array) == written

    def test_burns_own_json():
        data = (BURN_SAMPLES / "burn-model1.json").read_bytes()
        opened = Opened(data)
        written = json.loads(data)["item"]["linear1"]["weight"]["param"]["value"]
        assert len(opened.tensors) == 12
        assert exact(opened.load()["linear1"]["weight"]) == exact(np.array(written, "f4").reshape(288, 10))

    def test_burns_own_bpk():
        opened = Opened((BURN_SAMPLES / "burn-mnist.bpk").read_bytes())
        assert len(opened.tensors) == 18
        assert opened["conv1.conv.weight"].shape == (64, 1, 3, 3)
        loaded = opened.load()
        assert (loaded["conv1.norm.running_var"] > 0).all() and abs(loaded["conv1.norm.gamma"] - 1).max() < 1
