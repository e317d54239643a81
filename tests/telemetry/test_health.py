"""Real small trainings, healthy and made to blow up, and the way back."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from milepost import CheckpointNotFound, RemoteCheckpointRecorder, Retention, StepRecord
from milepost.integrations.torch import clip_gradients


class Training:
    def __init__(self, kind, seed=0):
        torch.manual_seed(seed)
        self.kind, self.teacher = kind, torch.randn(16, 4)
        self.model = nn.Sequential(
            nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4)
        )
        optimizer, self.lr = (torch.optim.SGD, 0.01) if "sgd" in kind else (torch.optim.AdamW, 0.003)
        self.optimizer = optimizer(self.model.parameters(), lr=self.lr)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=20, enabled="half" in kind)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def run(self, recorder, steps, lr_factor=lambda step: 1, save_at=()):
        for step in steps:
            x = torch.randn(2 if "tiny batches" in self.kind else 32, 16)
            with torch.autocast("cpu", torch.float16, enabled="half" in self.kind):
                output = self.model(x).float()
            if "regression" in self.kind:
                loss = nn.functional.mse_loss(output, x @ self.teacher)
            else:
                loss = nn.functional.cross_entropy(output, (x @ self.teacher).argmax(1))
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            recorder.run.log_step(
                clip_gradients(self.optimizer, None, step=step, loss=loss, scaler=self.scaler)
            )
            self.optimizer.param_groups[0]["lr"] = self.lr * lr_factor(step)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if step in save_at:
                recorder.record(self.state, step=step)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "kind", ["classes", "classes in tiny batches", "regression", "sgd regression", "half classes"]
)
def test_a_healthy_training_has_not_diverged_at_any_point(kind, recorder):
    training = Training(kind)
    for start in range(1, 800, 100):
        training.run(recorder, range(start, start + 100), save_at=[800])
        report = recorder.run.analyze()
        assert report.divergence is None
    assert report.last_healthy_version == 1
    assert (report.num_non_finite > 5) == ("half" in kind)


def test_a_training_that_recovers_from_one_bad_step_has_not_diverged(recorder):
    Training("regression").run(recorder, range(1, 801), lambda step: 100 if step == 250 else 1, [800])
    report = recorder.run.analyze()
    assert report.num_spikes > 0
    assert (report.divergence, report.last_healthy_version) == (None, 1)


@pytest.mark.parametrize(("kind", "factor"), [("sgd regression", 300), ("regression", 300), ("classes", 500)])
def test_a_training_that_blows_up_goes_back_to_before_it_did_and_recovers(kind, factor, service, open_run):
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1)))
    Training(kind).run(
        recorder, range(1, 601), lambda step: factor if step > 330 else 1, [200, 300, 400, 600]
    )
    report = recorder.run.analyze()
    assert 330 < report.divergence.step < 340
    assert report.last_healthy_version == 2
    assert [entry.step for entry in recorder.entries()] == [300, 600]

    again = Training(kind)
    assert recorder.resume(again.state, healthy=True).step == 300
    again.run(recorder, range(301, 501), save_at=[500])
    assert (recorder.run.analyze().divergence, [entry.step for entry in recorder.entries()]) == (None, [500])


def test_a_checkpoint_that_holds_nan_is_never_healthy(recorder):
    broken = {"w": torch.tensor([1, math.nan]).bfloat16()}
    assert recorder.record(broken).has_nan
    assert recorder.run.analyze().last_healthy_version is None
    with pytest.raises(CheckpointNotFound, match="health"):
        recorder.resume({"w": None}, healthy=True)
    assert not recorder.record({"w": np.array([-math.inf]), "best": math.nan}).has_nan
    recorder.record_async(broken).result()
    assert recorder.resume({"w": None}, healthy=True).version == 2


def test_retention_keeps_the_way_back_before_a_rise_has_proved_itself(service, open_run):
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1)))
    for step in range(1, 81):
        recorder.run.log_step(StepRecord(step, 1.0, loss=1.0 if step <= 50 else 9.0))
        if step in (45, 50, 55, 60, 65, 80):
            recorder.record(step, step=step)
    assert recorder.load(healthy=True) == 50


def test_the_command_line_reports_a_divergence_and_rewinds(recorder, service):
    for step in range(1, 31):
        recorder.run.log_step(StepRecord(step, 1.0, loss=1.0 if step <= 20 else math.nan))
        if step % 10 == 0:
            recorder.record(step, step=step)
    name = recorder.run.name
    report = service.cli("analyze", name)
    assert (report.returncode, f"{name}@2; go back with `milepost rewind" in report.stdout) == (1, True)
    assert service.cli("rewind", name, "--healthy").returncode == 0
    report = service.cli("analyze", name, "--json")
    assert (report.returncode, json.loads(report.stdout)["num_steps"], recorder.load()) == (0, 20, 20)
    assert service.cli("rewind", f"{name}@9").returncode == 3
