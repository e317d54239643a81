import pytest
import torch

from milepost import (
    HalfPrecisionSettings,
    PrecisionSettings,
    RemoteCheckpointRecorder,
    UnsupportedRecord,
)
from tests.gpu.bits import bits
from tests.state.test_tensors import TORCH_DTYPES, patterns

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")


def every_dtype(device, blank=False):
    state = {}
    for dtype in TORCH_DTYPES:
        data = torch.from_numpy(patterns(dtype.itemsize, dtype is torch.bool)).to(device) * (not blank)
        state[str(dtype)] = [data.view(dtype).view(16, 16), data.clone().view(dtype).view(16, 16).t()]
    return state


def every_layout(device, scale=1.0):
    def block(*shape):
        return (torch.arange(torch.Size(shape).numel(), device=device) * scale).view(shape)

    def waves():
        return torch.complex(block(3, 4, 5), block(3, 4, 5) + scale)

    return {
        "channels last": block(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "strided": block(2, 3, 4, 5)[1:, ::2, :, 1::3],
        "one strided element": block(2, 3)[1:, 1],
        "offset": block(9)[3:],
        "expanded": block(3).expand(4, 3),
        "scalar": block(2)[1],
        "empty": block(0),
        "empty rows": block(8, 0),
        "conjugate": waves().conj(),
        "conjugate scalar": waves()[1, 1, 1].conj(),
        "conjugate transposed": waves().mH,
        "negative": waves().conj().imag,
        "parameter": torch.nn.Parameter(block(4)),
        "on the host": block(5).cpu(),
    }


@pytest.mark.parametrize(
    ("make", "blank"),
    [(every_dtype, {"blank": True}), (every_layout, {"scale": 0.0})],
    ids=["dtype", "layout"],
)
def test_every_tensor_keeps_its_bits_to_the_host_to_the_device_and_in_place(recorder, save, make, blank):
    expected = bits(make("cpu"))
    save(make("cuda"))
    recorder.wait()
    assert bits(recorder.load()) == expected
    loaded = recorder.load(device="cuda")
    assert bits(loaded) == expected
    assert all(tensor.is_cuda for tensor in torch.utils._pytree.tree_leaves(loaded))
    assert bits(recorder.load(into=make("cuda", **blank))) == expected


def test_tied_tensors_are_stored_once_and_load_as_one(recorder, save):
    weight = torch.randn(64, 64, device="cuda")
    save({"a": weight, "b": weight, "transposed": weight.t()})
    recorder.wait()
    loaded = recorder.load(device="cuda")
    assert loaded["a"] is loaded["b"]
    assert torch.equal(loaded["a"], weight) and torch.equal(loaded["transposed"], weight.t())


def test_large_tensors_pass_through_little_device_memory(recorder, save):
    state = [torch.randn(6001, 5003, device="cuda"), torch.randn(6001, 5003, device="cuda").t()]
    template = [torch.zeros_like(tensor) for tensor in state]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    save(state)
    recorder.wait()
    recorder.load(into=template)
    assert torch.cuda.max_memory_allocated() - before <= 48 << 20
    assert all(map(torch.equal, state, template))


@pytest.mark.parametrize("settings", [HalfPrecisionSettings(), PrecisionSettings("bfloat16")], ids=repr)
def test_precision_settings_round_as_torch_does_and_refuse_an_overflow(recorder, settings, hold):
    narrow = RemoteCheckpointRecorder(recorder.run, settings=settings)
    weight = torch.zeros(1500, 700, device="cuda").t()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold()
        weight.normal_()
    narrow.record_async({"weight": weight}).result()
    rounded = weight.to(getattr(torch, settings.float_dtype)).float()
    assert torch.equal(narrow.load(device="cuda")["weight"], rounded)
    assert torch.equal(narrow.load(into={"weight": weight})["weight"], rounded)
    with pytest.raises(UnsupportedRecord, match="overflows"):
        narrow.record_async(torch.full((4,), 3.4e38, device="cuda"))


def test_cuda_may_be_the_default_device(recorder, save):
    with torch.device("cuda"):
        weight = torch.randn(8, 8).t()
        save(weight)
        recorder.wait()
        assert torch.equal(recorder.load(), weight.cpu())
        assert torch.equal(recorder.load(into=torch.zeros(8, 8)), weight)
