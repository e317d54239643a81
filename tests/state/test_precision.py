import ml_dtypes
import numpy as np
import pytest
import torch

from milepost._state.capture.snapshot import snapshot
from milepost._state.casts import is_lossless
from milepost._state.precision import (
    DoublePrecisionSettings,
    FullPrecisionSettings,
    HalfPrecisionSettings,
    PrecisionSettings,
    as_settings,
)
from milepost.errors import InvalidRequest, UnsupportedRecord
from tests.state.memory import Saved, exact


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn], ids=str
)
def test_floats_are_stored_in_the_named_type_and_cast_back(dtype):
    weight = torch.linspace(1, 3, 60).view(6, 10).t()
    saved = Saved({"w": weight, "tied": weight}, PrecisionSettings(dtype))
    assert [f"torch.{each.dtype}" for each in saved.tensors] == [str(dtype)]
    assert exact(saved.load()["tied"]) == exact(weight.to(dtype).float())
    template = {"w": torch.zeros(10, 6, dtype=torch.float64)}
    assert exact(saved.load(into=template)["w"]) == exact(weight.to(dtype).double())


def test_integers_complex_numbers_and_scalars_never_change():
    record = [torch.tensor([2**40 + 1]), np.array([0.1j]), 0.1, np.float64(0.1), torch.tensor(70001.0)]
    assert exact(Saved(record, HalfPrecisionSettings()).load()) == exact(record)


def test_infinities_and_nans_are_not_overflow():
    values = np.array([np.inf, -np.inf, np.nan, -0.0], np.float32)
    assert exact(Saved(values, HalfPrecisionSettings()).load()) == exact(values)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.float32([1, 70000]), "float16"),
        (np.float32([1000]), "float8_e4m3fn"),
        (np.float32([np.inf]), "float8_e4m3fn"),
        (np.float16([65504]), "bfloat16"),
        (np.array([1e30], ml_dtypes.bfloat16), "float8_e5m2"),
    ],
)
def test_overflow_is_an_error_that_names_the_tensor(values, dtype):
    with pytest.raises(UnsupportedRecord, match=rf"'a\.b'.*overflows {dtype}"):
        snapshot({"a": {"b": values}}, PrecisionSettings(dtype))


def test_over_one_in_a_hundred_non_zero_values_becoming_zero_is_an_error():
    moments = torch.cat([torch.zeros(1000), torch.ones(100)])
    moments[-1] = 1e-10
    assert snapshot(moments, HalfPrecisionSettings()).nbytes == 2200
    moments[-2] = 1e-10
    with pytest.raises(UnsupportedRecord, match=r"'exp_avg_sq': 2\.0% of its non-zero"):
        snapshot({"exp_avg_sq": moments}, HalfPrecisionSettings())


def test_settings_may_be_none_a_class_or_an_instance():
    assert as_settings(None) == FullPrecisionSettings()
    assert as_settings(DoublePrecisionSettings) == PrecisionSettings(np.float64)
    assert as_settings(PrecisionSettings(np.dtype("f2"))) == HalfPrecisionSettings()
    assert PrecisionSettings(ml_dtypes.bfloat16).float_dtype == "bfloat16"


@pytest.mark.parametrize("settings", ["half", PrecisionSettings, int])
def test_other_settings_are_refused(settings):
    with pytest.raises(InvalidRequest, match="settings"):
        as_settings(settings)


@pytest.mark.parametrize("dtype", ["f16", torch.int8, np.complex64, "float4_e2m1fn", 3, object()])
def test_only_a_float_type_whose_overflow_shows_is_a_precision(dtype):
    with pytest.raises(InvalidRequest, match="float_dtype"):
        PrecisionSettings(dtype)


def test_only_true_widening_is_lossless():
    widening = [("bfloat16", "float32"), ("int32", "float64"), ("bool", "int8"), ("float8_e5m2", "bfloat16")]
    narrowing = [("float16", "bfloat16"), ("bfloat16", "float16"), ("int64", "float64"), ("int8", "uint64")]
    assert all(is_lossless(*pair) for pair in widening)
    assert not any(is_lossless(*pair) for pair in narrowing + [pair[::-1] for pair in widening])
