"""Lightning's `Logger` contract, under a Trainer, Fabric and LightningCLI, and in both packages."""

import argparse
import importlib
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch

from milepost import RemoteCheckpointRecorder
from tests.integrations.test_lightning import job, pytestmark
from tests.rig import forking
from tests.rig.process import ROOT

__all__ = ["job", "pytestmark"]

PRELOAD = ("torch", "torch._dynamo", "torchmetrics", "jsonargparse")
CONFIG = """
model:
  loss: {class_path: torch.nn.HuberLoss, init_args: {delta: 2.0}}
trainer:
  accelerator: cpu
  max_epochs: 3
  logger: {class_path: milepost.integrations.lightning.MilepostLogger, init_args: {run: NAME}}
  plugins:
    - {class_path: milepost.integrations.lightning.MilepostCheckpointIO, init_args: {run: NAME}}
"""


@pytest.mark.parametrize("weights_only", [False, True])
def test_each_result_is_at_the_step_of_the_weights_that_earned_it(job, open_run, weights_only):
    def trainer(*callbacks, epochs=4):
        return job.trainer(run, *callbacks, max_epochs=epochs)

    run = open_run()
    job.fit(trainer(job.ModelCheckpoint("a", save_top_k=-1), epochs=1))
    saver = job.ModelCheckpoint("a", save_top_k=-1, save_weights_only=weights_only)
    trained, epochs = job.fit(fitted := trainer(saver)), run.metrics()["epoch"]
    fitted.test(job.Net(), job.data(1), ckpt_path="epoch=0-step=3.ckpt")
    trainer().test(job.Net(), job.data(1), ckpt_path="a/epoch=1-step=6.ckpt")
    trainer().test(job.Net.load_from_checkpoint("a/epoch=2-step=9.ckpt"), job.data(1))
    trainer().test(trained, job.data(1))

    weights = {step: RemoteCheckpointRecorder(run).load(step=step)["state_dict"] for step in (3, 6, 9, 12)}
    assert run.metrics()["tested"] == {step: each["first.weight"].sum() for step, each in weights.items()}
    assert run.metrics()["epoch"] == epochs


def test_a_step_that_the_user_gives_is_kept_beside_other_loggers(job, open_run):
    class Logging(job.Net):
        def on_train_epoch_end(self):
            self.logger.log_metrics({"given": 1}, step=100)
            self.logger.log_metrics({"now": torch.ones(1), "dice": {"liver": 0.5}, "note": "text"})
            self.log_dict({"by_key": 2.0, "step": 200.0})

    run, other = open_run(), open_run("other")
    csv = importlib.import_module("lightning.pytorch.loggers").CSVLogger("csv")
    loggers = [job.MilepostLogger(run), csv, job.MilepostLogger(other)]
    job.fit(job.trainer(run, logger=loggers, max_epochs=1, enable_autolog_hparams=False), Logging())
    found = {name: run.metrics().get(name) for name in ("given", "now", "dice/liver", "note", "by_key")}
    assert found == {
        "given": {100: 1},
        "now": {3: 1},
        "dice/liver": {3: 0.5},
        "note": None,
        "by_key": {200: 2},
    }
    assert run.steps() == other.steps() != []
    assert "train_loss" in Path(csv.log_dir, "metrics.csv").read_text()


def test_it_has_its_folders_pickles_and_has_sent_everything_when_fit_returns(job, project, open_run):
    logger = job.MilepostLogger(open_run())
    trainer = job.trainer(None, logger=logger, default_root_dir="root", max_epochs=1)
    trainer.fit(job.Net(), job.data(), job.data(1))
    assert len(open_run(mode="read").steps()) == 3
    assert (trainer.log_dir, logger.root_dir) == ("root", f"root/{project}")
    assert trainer.checkpoint_callback.dirpath == f"{logger.log_dir}/checkpoints"
    assert job.MilepostLogger(logger.experiment, Path("here")).log_dir == f"here/{project}/run"

    copied = pickle.loads(pickle.dumps(logger))
    copied.log_metrics({"copied": 1}, 5)
    copied.experiment.finish()
    assert open_run(mode="read").metrics()["copied"] == {5: 1}


def test_without_a_trainer_it_counts_steps_and_only_rank_zero_logs(job, open_run, monkeypatch):
    logger = job.MilepostLogger(run := open_run())
    fabric = job.lightning.Fabric(accelerator="cpu", loggers=logger)
    for step in (None, None, 7, None):
        fabric.log("loss", torch.tensor(0.5), step)
    logger.log_hyperparams(argparse.Namespace(a=1), {"hp": 1})
    logger.log_hyperparams(params={"b": {"c": 2}}, metrics={"hp": 2}, step=20)
    logger.log_graph(torch.nn.Identity())
    with monkeypatch.context() as patch:
        patch.setattr(job.lightning.pytorch.utilities.rank_zero_only, "rank", 1)
        logger.log_metrics({"loss": 9}, 30)
        logger.log_hyperparams({"a": 9})
    assert run.metrics() == {"loss": dict.fromkeys([0, 1, 7, 8], 0.5), "hp": {9: 1, 20: 2}}
    assert run.info().config == {"a": 1, "b": {"c": 2}}
    logger.log_hyperparams({"a": 2, "table": torch.zeros(1_000_000)})
    assert (run.info().config["a"], run.info().config["table"][:10]) == (2, "tensor([0.")


def test_one_logger_class_and_one_plugin_class_serve_both_packages(job, open_run):
    pl, run = importlib.import_module("pytorch_lightning"), open_run()

    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    for epochs in (1, 2):
        saver = pl.callbacks.ModelCheckpoint(f"{epochs}", save_last="link")
        ours = {"logger": job.MilepostLogger(run), "plugins": [job.MilepostCheckpointIO(run)]}
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=epochs, log_every_n_steps=1, callbacks=saver, **ours
        )
        trainer.fit(model := Old(), job.data(), ckpt_path=job.resume_path(trainer))
    assert [each.step for each in run.steps()] == [1, 2, 3, 4, 5, 6]
    assert torch.equal(Old.load_from_checkpoint(saver.last_model_path).layer.weight, model.layer.weight)

    checkpoints = importlib.import_module("milepost.integrations.fabric")
    fabric = importlib.import_module("lightning_fabric").Fabric(accelerator="cpu")
    checkpoints.save(fabric, {"step": 7}, run, "fabric").result()
    checkpoints.resume(fabric, state := {"step": 0}, run)
    assert state == {"step": 7}


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_cli_fits_resumes_and_tests_with_one_package(package, service, project, open_run, tmp_path):
    def cli(*arguments):
        command = [sys.executable, ROOT / "tests/integrations/lightning_cli.py", package, *arguments]
        done = forking.run(
            [*command, "--config", "config.yaml", "--ckpt_path", "last"], PRELOAD, cwd=tmp_path
        )
        return done.stdout + done.stderr, open_run(mode="read")

    (tmp_path / "config.yaml").write_text(config := CONFIG.replace("NAME", f"{project}/run"))
    output, run = cli("fit", "--model.interrupt_at", "3")
    assert (run.info().state, run.info().reason) == ("failed", "KeyboardInterrupt"), output
    output, run = cli("fit")
    assert "loaded HuberLoss()" in output
    assert (run.info().state, [each.step for each in run.steps()]) == ("finished", [1, 2, 3, 4, 5, 6])
    output, run = cli("test")
    assert list(run.metrics()["tested"]) == [6], output
    assert run.info().config["loss"]["init_args"]["delta"] == 2
    assert (tmp_path / "config.yaml").read_text() == config
    assert os.path.exists(tmp_path / "config-v3.yaml")
