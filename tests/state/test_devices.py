"""Apple's GPUs, imitated on a CPU; and frameworks that are too old."""

import importlib
import sys
import threading

import pytest
import torch

from milepost import InvalidRequest, RngState, StepRecord
from milepost._state.backends.torch.tensors import TorchTensor


def test_mps_tensors_are_touched_only_by_the_calling_thread(recorder, monkeypatch):
    threads, state = set(), {f"w{n}": torch.randn(5_000_000) for n in range(4)}
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    bits = TorchTensor._device_bits
    monkeypatch.setattr(
        TorchTensor, "_device_bits", lambda self: threads.add(threading.get_ident()) or bits(self)
    )
    recorder.record(state)
    recorder.record_async(state).result()
    loaded = recorder.load(into={name: torch.empty_like(each) for name, each in state.items()})
    assert all(map(torch.equal, loaded.values(), state.values()))
    assert (threads, type(StepRecord(1, torch.ones(())).grad_norm)) == ({threading.get_ident()}, float)


def test_the_generator_of_mps_is_saved_and_restored(recorder, monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    recorder.record({"rng": RngState()})
    expected = torch.rand(3, generator=generator)
    recorder.load(into={"rng": RngState()})
    assert torch.equal(torch.rand(3, generator=generator), expected)


def test_an_old_torch_is_refused_at_the_first_save_that_uses_it(recorder, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
    recorder.record({"no tensor": 1})
    with pytest.raises(InvalidRequest, match=r"needs torch 2\.4 or later, and this is 2\.3\.1"):
        recorder.record(torch.ones(1))


@pytest.mark.parametrize(
    ("module", "name", "version"),
    [("huggingface", "transformers", "4.9.0"), ("lightning", "lightning", "2.4.0")],
)
def test_an_old_trainer_is_refused_when_its_integration_is_imported(module, name, version, monkeypatch):
    monkeypatch.setitem(sys.modules, name, type(sys)(name))
    sys.modules[name].__version__ = version
    monkeypatch.delitem(sys.modules, f"milepost.integrations.{module}", raising=False)
    with pytest.raises(InvalidRequest, match=f"needs {name}"):
        importlib.import_module(f"milepost.integrations.{module}")
