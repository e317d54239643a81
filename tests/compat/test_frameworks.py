"""Each integration, briefly. `make test-compat` runs this on the oldest frameworks that are supported."""

import runpy
import subprocess
import sys

import pytest
import torch

from milepost import RemoteCheckpointRecorder, RngState
from milepost.integrations.torch import clip_gradients
from tests.integrations import frugal
from tests.integrations.test_jax import python
from tests.rig.process import ROOT

# Old frameworks warn of much beside a new NumPy.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def run_name(service, project, monkeypatch, tmp_path):
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/run")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


def test_a_plain_loop_saves_and_resumes_once_fsdp_is_imported(recorder):
    import torch.distributed.fsdp

    def job():
        model = torch.nn.Linear(3, 2)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": RngState()}

    state, resumed = job(), job()
    state["model"](torch.ones(3)).sum().backward()
    norms = [clip_gradients(state["optimizer"], limit, step=1).grad_norm for limit in (None, 1.0, None)]
    assert norms == pytest.approx([8**0.5, 8**0.5, 1])
    state["optimizer"].step()
    recorder.record_async(state)
    recorder.resume(resumed)
    torch.testing.assert_close(resumed["model"].state_dict(), state["model"].state_dict())
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (state, resumed)))


@pytest.mark.parametrize(("kind", "count"), [("dcp", 2), ("trainer", 1)])
def test_two_ranks_save(kind, count, open_run, tmp_path):
    command = [sys.executable, "-m", "tests.compat.two_ranks", kind, tmp_path]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(RemoteCheckpointRecorder(open_run(mode="read")).entries()) == count


def test_the_trainer_resumes(open_run, monkeypatch):
    with frugal.importing("tests.integrations.trainer_job") as job:
        # Beside an old torch it would refuse to read even the files that it has just written.
        monkeypatch.setattr("transformers.trainer.check_torch_load_is_safe", lambda: None)
        for folder, steps in (("a", 3), ("b", 6)):
            with open_run() as run:
                job.train(job.trainer(run, folder, max_steps=steps))
    assert ([record.step for record in run.steps()], run.info().attempt) == ([1, 2, 3, 4, 5, 6], 2)


def test_lightning_trains_resumes_and_reads_a_local_file(open_run):
    for _ in range(2):
        trainer = runpy.run_path(str(ROOT / "examples/lightning_fit.py"))["trainer"]
    assert len(open_run(mode="read").steps()) == trainer.global_step == 192
    torch.save({"epoch": 3}, "local.ckpt")
    assert trainer.strategy.load_checkpoint("local.ckpt") == {"epoch": 3}


def test_jax_arrays_round_trip(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    checks = ("--noconftest", "-W", "default", "-p", "pytest_timeout", "tests/integrations/jax_checks.py")
    assert " passed" in python("-m", "pytest", "-q", *checks)
