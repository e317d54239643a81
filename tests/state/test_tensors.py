import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from milepost._state.capture.snapshot import snapshot
from milepost._state.precision import HalfPrecisionSettings
from milepost._state.restore.plan import Restore
from milepost.errors import DeserializeError, InvalidRequest, UnsupportedRecord
from milepost_core.format import dtypes
from milepost_core.format.dtypes import TensorInfo
from tests.state.memory import Saved, exact, round_trip

TORCH_DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype) and "torch.q" not in str(each)},
    key=str,
)
ML_DTYPES = [
    each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)
]
NUMPY_DTYPES = [*"?bhilBHILefdFD", "U3", "S3", "V3", "M8[ns]", "m8[25s]"]


def patterns(width, is_bool):
    """Bytes for 256 elements: random, with -0.0 and NaNs with payloads among them."""
    data = np.random.default_rng(0).integers(0, 2 if is_bool else 256, (256, width), np.uint8)
    if not is_bool:
        data[:, -1] = np.arange(256)
        data[0x80, :-1] = 0
        data[[0x7F, 0xFF], -2:-1] = 0xF1
    return data.reshape(-1)


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_keeps_its_bits(dtype):
    data = patterns(dtype.itemsize, dtype is torch.bool)
    tensor = torch.from_numpy(data).view(dtype).view(16, 16)
    saved = Saved([tensor, tensor.t()])
    assert exact(saved.load()) == exact([tensor, tensor.t()])
    assert saved.load(device="numpy")[0].tobytes() == data.tobytes()


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, *ML_DTYPES], ids=lambda each: str(np.dtype(each)))
def test_every_numpy_and_ml_dtype_keeps_its_bits_or_is_refused(dtype):
    dtype = np.dtype(dtype)
    array = patterns(dtype.itemsize, dtype == "?").view(dtype).reshape(16, 16)
    if dtypes.name_of(dtype) is None:
        with pytest.raises(UnsupportedRecord, match="'w'"):
            snapshot({"w": array}, None)
        return
    record = [array, array.T, dtype] + ([] if dtype.kind == "U" else [array[0, 1]])
    assert exact(round_trip(record)) == exact(record)


@pytest.mark.parametrize("dtype", ["f2", "f8", "i4", "c8", "U2", "M8[s]"])
def test_a_big_endian_array_is_stored_little_endian_and_returns_as_it_was(dtype):
    little = np.arange(60).reshape(3, 4, 5).astype(dtype)
    big = little.astype(f">{dtype}").T
    saved = Saved(big)
    assert saved.data[0] == little.T.tobytes()
    assert exact(saved.load()) == exact(big)


def test_a_structured_array_keeps_its_fields():
    dtype = np.dtype([("a", ">i2"), ("b", [("c", "f4", (2,))]), ("d", "U2")], align=True)
    array = np.zeros(5, dtype)
    array["a"], array["d"] = np.arange(5), "xy"
    assert exact(round_trip(array)) == exact(array)
    with pytest.raises(DeserializeError, match="fields differ"):
        round_trip(array, into=np.zeros(5, f"V{dtype.itemsize}"))


BLOCK = np.arange(120.0).reshape(2, 3, 4, 5)
COMPLEX = torch.complex(torch.arange(60.0), torch.ones(60)).view(3, 4, 5)
LAYOUTS = {
    "fortran": np.asfortranarray(BLOCK),
    "strided": BLOCK[::-1, 1:, ::2, ::-2],
    "broadcast": np.broadcast_to(np.arange(3), (4, 5, 3)),
    "scalar": np.array(2.5),
    "empty": np.zeros(0),
    "empty rows": np.zeros((8, 0)),
    "torch permuted": torch.tensor(BLOCK).permute(2, 0, 3, 1),
    "torch strided": torch.tensor(BLOCK)[1:, ::2, :, 1::3],
    "torch one strided element": torch.tensor(BLOCK)[1:, 1, 1, 1],
    "torch expanded": torch.arange(3).expand(4, 5, 3),
    "torch scalar": torch.tensor(2.5),
    "torch empty": torch.zeros(0),
    "torch empty rows": torch.zeros(8, 0),
    "torch conjugate": COMPLEX.conj(),
    "torch conjugate scalar": COMPLEX[1, 1, 1].conj(),
    "torch conjugate transposed": COMPLEX.mH,
    "torch negative": COMPLEX.conj().imag,
    "torch parameter": torch.nn.Parameter(torch.ones(2)),
    "torch frozen parameter": torch.nn.Parameter(torch.ones(2), requires_grad=False),
    "torch with grad": torch.ones(2, requires_grad=True) * 2,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_same_value_at_every_index(name):
    assert exact(round_trip(LAYOUTS[name])) == exact(LAYOUTS[name])


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((5, 4, 3), np.complex64).T,
        lambda: np.zeros((3, 8, 5), ">c8")[:, ::-2],
        lambda: torch.zeros(5, 4, 3, dtype=torch.complex64).permute(2, 1, 0),
        lambda: torch.zeros(3, 5, 4, dtype=torch.complex64).mH,
        lambda: torch.zeros(3, 4, 5, dtype=torch.complex128).conj(),
    ],
)
def test_any_layout_is_filled_in_place(make):
    template = make()
    assert round_trip(COMPLEX, into=template) is template
    assert template.tolist() == COMPLEX.tolist()


def test_tied_tensors_are_stored_once_and_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    saved = Saved({"model": model, "bare": model[0].weight})
    loaded = saved.load()
    assert len(saved.tensors) == 1
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"]
    assert type(loaded["bare"]) is torch.nn.Parameter
    assert loaded["bare"].data_ptr() == loaded["model"]["0.weight"].data_ptr()


def test_equal_or_empty_tensors_and_other_views_do_not_alias():
    square = torch.ones(2, 2, dtype=torch.complex64)
    record = [square, square.clone(), square.t(), square.conj(), torch.zeros(0), torch.zeros(0)]
    loaded = round_trip(record)
    assert len(set(map(id, loaded))) == 6
    assert len({each.data_ptr() for each in loaded[:4]}) == 4
    assert exact(loaded) == exact(record)


def test_tensors_that_a_state_dict_makes_afresh_are_not_mistaken_for_tied():
    class Fresh:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return torch.full((4,), self.value)

    assert [int(each[0]) for each in round_trip([Fresh(n) for n in range(50)])] == list(range(50))


def test_a_slice_costs_its_own_size():
    assert snapshot(torch.zeros(100_000)[10:13], None).nbytes == 12


def test_frozen_parameters_are_marked():
    model = torch.nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    record = [model, torch.nn.Parameter(torch.ones(1), requires_grad=False), torch.ones(1)]
    assert [each.frozen for each in snapshot(record, None).tensors] == [True, False, True, False]


def test_saving_leaves_a_tensor_resizable():
    tensor = torch.ones(2)
    Saved(tensor)
    assert tensor.resize_(1000).shape == (1000,)


def test_memory_freed_under_a_tensor_is_an_error_and_not_a_crash():
    tensor = torch.ones(100)
    source = snapshot(tensor, None).tensors[0]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(InvalidRequest, match="freed"):
        source.read(0, memoryview(bytearray(400)))
    with pytest.raises(UnsupportedRecord, match="freed"):
        snapshot(tensor, None)


def test_worker_threads_write_parameters_and_inference_tensors():
    with torch.inference_mode():
        template = [torch.zeros_like(COMPLEX), torch.zeros_like(COMPLEX).conj()]
    template.append(torch.nn.Parameter(torch.zeros_like(COMPLEX).conj()))
    saved = Saved([COMPLEX] * 3)
    restore = saved.plan(into=template)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda at: restore.sinks[0](at, saved.data[0][at : at + 48]), range(0, 480, 48)))
    assert [each.tolist() for each in restore.finish()] == [COMPLEX.tolist()] * 3


def test_autograd_notices_a_load_between_forward_and_backward():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    round_trip(torch.zeros(2), into=weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("settings", [None, HalfPrecisionSettings()], ids=repr)
def test_a_whole_awkward_tensor_moves_without_a_whole_copy(settings):
    array = np.ones((2048, 4096), ">f4").T
    buffer = memoryview(bytearray(array.nbytes))
    tracemalloc.start()
    try:
        taken = snapshot(array, settings)
        (source,) = taken.tensors
        source.read(0, buffer[: source.nbytes])
        restore = Restore(taken.tree, [TensorInfo(source.dtype, source.shape)], into=array)
        restore.sinks[0](0, buffer[: source.nbytes])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 3
    assert (array == 1).all()


REFUSED = {
    "four bits": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint4x2),
    "meta": lambda: torch.ones(2, device="meta"),
    "lazy": lambda: torch.nn.LazyLinear(2),
    "objects that only pickle could save": lambda: np.array([print]),
    "dtype metadata": lambda: np.zeros(1, np.dtype("i4", metadata={"unit": "m"})),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_tensor_that_cannot_be_kept_is_refused_by_path(name):
    with warnings.catch_warnings(action="ignore"):
        value = REFUSED[name]()
    with pytest.raises(UnsupportedRecord, match=r"cannot store 'model\.w"):
        snapshot({"model": {"w": value}}, None)


def test_an_unusable_device_is_named():
    with pytest.raises(DeserializeError, match="'gpu'"):
        round_trip(torch.ones(1), device="gpu")


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float8_e5m2, torch.complex128], ids=str)
def test_the_path_for_accelerators_moves_the_same_bytes_on_a_cpu(dtype, monkeypatch):
    tensor = torch.from_numpy(patterns(dtype.itemsize, dtype is torch.bool)).view(dtype).view(16, 16)
    record = [tensor, tensor.t(), tensor[1, 1], tensor[3:4, 5]]
    expected = Saved(record).data
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    saved = Saved(record)
    assert saved.data == expected
    assert exact(saved.load()) == exact(record)
