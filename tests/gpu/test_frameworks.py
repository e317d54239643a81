import subprocess
import sys

import numpy as np
import pytest
import torch

from milepost import StepRecord
from tests.gpu.bits import bits
from tests.integrations.crashing import Crash, crash
from tests.rig.process import ROOT

pytestmark = pytest.mark.filterwarnings(
    "ignore:The '.*' does not have many workers",
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",
    "ignore:Detected call of `lr_scheduler.step",  # the scaler skips the first steps
    "ignore:`torch.jit.script:DeprecationWarning",
)


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_in_mixed_precision_ends_as_an_unbroken_job(
    service, open_run, tmp_path, monkeypatch, fused
):
    from tests.integrations import lightning_job as job

    class Net(job.Net):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05, fused=fused)

    def fit(name, folder, *callbacks):
        with open_run(name) as run:
            options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
            trainer = job.trainer(run, job.top_two(tmp_path / folder), *callbacks, **options)
            return job.fit(trainer, Net()), trainer.precision_plugin.state_dict(), run.steps()

    monkeypatch.chdir(tmp_path)
    unbroken, *rest = fit("unbroken", "a")
    with pytest.raises(Crash):
        fit("broken", "b", job.at_step(11, crash))
    resumed, *resumed_rest = fit("broken", "c")
    assert len(resumed.losses) == 9
    assert bits(resumed.state_dict()) == bits(unbroken.state_dict())
    assert resumed_rest == rest
    assert 0 < rest[1][-1].grad_norm < 100  # unscaled


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_trainer_in_mixed_precision_ends_as_an_unbroken_job(
    service, open_run, tmp_path, deterministic, precision
):
    from accelerate.state import AcceleratorState

    from tests.integrations import trainer_job as job

    def train(name, folder, *callbacks):
        try:
            with open_run(name) as run:
                trainer = job.trainer(run, tmp_path / folder, *callbacks, use_cpu=False, **{precision: True})
                assert job.train(trainer).model.device.type == "cuda"
                return bits(trainer.model.state_dict()), run.steps()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    unbroken = train("unbroken", "a")
    with pytest.raises(Crash):
        train("broken", "b", job.at_step(8, crash))
    assert train("broken", "c") == unbroken


@pytest.mark.parametrize("size", [1, 2])
def test_fsdp_over_nccl_resumes_bit_for_bit(service, project, tmp_path, size):
    command = [sys.executable, "-m", "tests.gpu.fsdp_job", f"{project}/run", tmp_path / "meeting", str(size)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT) for rank in range(size)]
    try:
        assert [rank.wait(90) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_jax_arrays_are_saved_before_they_are_donated_and_return_to_the_device(recorder, save):
    import jax

    if jax.default_backend() != "gpu":
        pytest.fail("this needs JAX's CUDA plugin: pip install 'jax[cuda13]'")
    key = jax.random.key(0)
    state = {
        "weight": jax.random.normal(key, (3000, 2000)).T,
        "bf16": jax.random.normal(key, (33, 7), "bfloat16"),
        "fp8": jax.random.normal(key, (9,)).astype("float8_e4m3fn"),
        "count": jax.numpy.asarray(3),
    }
    step = jax.jit(lambda state: jax.tree.map(lambda each: each + each, state), donate_argnums=0)
    expected = {name: np.array(each + each).tobytes() for name, each in state.items()}
    state = step(state)
    save({**state, "key": key})
    recorder.run.log_step(StepRecord(1, state["count"]))
    state = step(state)
    recorder.wait()
    for loaded in (recorder.load(), recorder.load(device="cuda"), recorder.load(into={**state, "key": key})):
        assert loaded.pop("key") == key
        assert {name: np.asarray(each).tobytes() for name, each in loaded.items()} == expected
        assert {each.device.platform for each in loaded.values()} == {"gpu"}
    assert recorder.run.steps() == [StepRecord(1, 6)]
