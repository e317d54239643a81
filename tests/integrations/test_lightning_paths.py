"""Keywords for `ckpt_path`, `load_from_checkpoint` and pushed files, which work as Lightning's files do."""

import argparse
import dataclasses
import functools
import importlib
import os
import shutil

import pytest
import torch
from omegaconf import DictConfig, OmegaConf

from milepost import DeserializeError, Project, RemoteCheckpointRecorder
from tests.integrations.crashing import Crash, crash
from tests.integrations.test_lightning import bits, job, pytestmark

__all__ = ["job", "pytestmark"]


@dataclasses.dataclass
class Settings:
    depth: int
    head: object = None


class Trap:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


def train(job, trainer, model=None, **options):
    trainer.fit(model := model or job.Net(), job.data(), job.data(1), **options)
    return model


@pytest.mark.parametrize("logger", [{}, {"logger": False}])
def test_last_resumes_on_an_empty_disk(job, open_run, logger):
    with pytest.warns(UserWarning, match="no last checkpoint"), pytest.raises(Crash), open_run() as run:
        train(job, job.trainer(run, job.at_step(5, crash), **logger), ckpt_path="last")
    run = open_run()
    resumed = train(job, job.trainer(run, max_epochs=3, default_root_dir="b", **logger), ckpt_path="last")
    unbroken = train(job, job.trainer(None, max_epochs=3))
    assert (resumed.losses, run.info().attempt) == (unbroken.losses[3:], 2)


def test_a_new_trainer_finds_the_best_and_the_last_and_starts_an_attempt_only_to_fit(job, open_run):
    train(job, job.trainer(run := open_run(), job.top_two("a"), max_epochs=4))
    recorder = RemoteCheckpointRecorder(run)
    for call, keyword, step in [("test", "best", 6), ("validate", "last", 12), ("predict", "best", 6)]:
        trainer, model = job.trainer(open_run(mode="read"), job.top_two("b"), logger=False), job.Net()
        model.forward = model.first.forward
        getattr(trainer, call)(model, job.data(1), ckpt_path=keyword)
        assert bits(model.state_dict()) == bits(recorder.load(step=step)["state_dict"])
    assert run.info().attempt == 1

    for keyword in ("best", "hpc"):
        with pytest.raises(ValueError, match=f"{run.name} has no such checkpoint"):
            job.trainer(run, job.top_two("b", monitor="other")).test(model, job.data(1), ckpt_path=keyword)
    model = train(job, job.trainer(run, job.top_two("b"), max_epochs=3), ckpt_path="best")
    assert (len(model.losses), run.info().attempt) == (3, 2)


def test_a_best_path_from_an_earlier_folder_means_the_same_to_a_new_plugin(job, open_run):
    job.fit(job.trainer(run := open_run(), job.top_two("a"), max_epochs=2))
    job.fit(job.trainer(run, saver := job.top_two("b"), max_epochs=3))
    assert job.MilepostCheckpointIO(run).load_checkpoint(saver.best_model_path)["global_step"] == 6


@pytest.mark.filterwarnings("ignore:You.re resuming from a checkpoint that ended before the epoch")
@pytest.mark.filterwarnings("ignore:.*was called without a model")
def test_it_resumes_unasked_where_lightning_would(job, open_run, monkeypatch):
    callbacks = importlib.import_module("lightning.pytorch.callbacks")
    run, rescue = open_run(), callbacks.OnExceptionCheckpoint("a")
    with pytest.warns(UserWarning, match="no last checkpoint"), pytest.raises(Crash):
        train(job, job.trainer(run, rescue, job.at_step(2, crash)))
    trainer = job.trainer(run, rescue, max_epochs=1)
    assert len(train(job, trainer).losses) < 3

    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
    assert run.pending().saves == 0
    requeued = job.trainer(run, rescue, max_epochs=2)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    train(job, requeued)
    assert requeued.ckpt_path == f"milepost://{run.name}@2"


def test_load_from_checkpoint_gives_back_modules_functions_and_configs(job, open_run):
    loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), label_smoothing=0.1)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4).eval()
    configs = [OmegaConf.create({"a": 1, "b": "${a}"}), argparse.Namespace(a=1), Settings(2)]
    odd = {"losses": (loss,), "settings": Settings(1, layer), "configs": configs, "state": loss.state_dict()}
    with open_run() as run:
        trainer = job.trainer(run, saver := job.top_two("a"), max_epochs=3)
        train(job, trainer, job.Net(width=3, odd=odd))
        url = job.resume_path(trainer)

    for path, step in [(saver.best_model_path, 6), (saver.last_model_path, 9), (url, 9)]:
        model = job.Net.load_from_checkpoint(path, map_location=lambda storage, _: storage)
        assert bits(model.state_dict()) == bits(RemoteCheckpointRecorder(run).load(step=step)["state_dict"])
    back, rows, labels = model.hparams.odd, torch.randn(2, 4), torch.tensor([0, 1])
    assert back["losses"][0](rows[:, :2], labels) == loss(rows[:, :2], labels)
    assert torch.equal(back["settings"].head(rows), layer(rows))
    assert [(type(each), each) for each in back["configs"]] == [(type(each), each) for each in configs]
    assert model.hparams.activation is torch.tanh
    assert odd["settings"].head is layer
    for missing in ("a/other.ckpt", "b/last.ckpt"):
        with pytest.raises(FileNotFoundError, match="milepost://"):
            job.Net.load_from_checkpoint(missing)


def test_load_from_checkpoint_takes_an_alias(job, open_run, project, monkeypatch):
    with open_run() as run:
        train(job, job.trainer(run, max_epochs=1), job.Net(width=3))
    Project(project).set_alias("production", f"{run.name}@latest")
    monkeypatch.setattr(importlib.import_module("milepost.integrations.lightning.claims"), "everyone", [])
    assert job.Net.load_from_checkpoint(f"milepost://{project}@production").hparams.width == 3
    trainer = job.trainer(open_run("next"), max_epochs=2)
    assert (
        len(train(job, trainer, job.Net(width=3), ckpt_path=f"milepost://{project}@production").losses) == 3
    )


def test_hyperparameters_that_are_one_config_return_as_that(job, open_run):
    class Configured(job.Net):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.config = config

    config = OmegaConf.create({"lr": 0.1, "net": {"rate": "${lr}"}})
    train(job, trainer := job.trainer(run := open_run(), max_epochs=1), Configured(config))
    model = Configured.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert (type(model.config), model.config.net.rate, run.info().config["lr"]) == (type(config), 0.1, 0.1)


@pytest.mark.parametrize("kind", ["function", "hooked module"])
def test_what_cannot_return_is_named_at_the_save_and_never_reaches_the_constructor(job, open_run, kind):
    (hooked := torch.nn.L1Loss()).register_forward_hook(print)
    odd = [functools.partial(print) if kind == "function" else hooked]
    trainer = job.trainer(open_run(), max_epochs=2)
    with pytest.warns(UserWarning, match=r"hyper_parameters.odd .* load_from_checkpoint\(path, odd=") as said:
        train(job, trainer, job.Net(odd=odd))
    assert sum("hyper_parameters" in str(each.message) for each in said) == 1
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(DeserializeError, match=r"load_from_checkpoint\(path, odd=...\)"):
        job.Net.load_from_checkpoint(path)
    assert job.Net.load_from_checkpoint(path, odd=7).hparams.odd == 7


def test_a_module_that_the_first_release_stored_as_its_state_still_resumes_but_builds_no_model(job, open_run):
    train(job, trainer := job.trainer(run := open_run(), max_epochs=1))
    recorder = RemoteCheckpointRecorder(run)
    old, metadata = recorder.load(), recorder.latest().metadata
    del metadata["lightning"]["format"]
    old["hyper_parameters"] |= {"odd": torch.nn.L1Loss(), "activation": repr(torch.tanh)}
    recorder.record(old, step=3, metadata=metadata)
    with pytest.raises(DeserializeError, match=r"odd=..., activation=..."):
        job.Net.load_from_checkpoint(job.resume_path(trainer))
    assert len(job.fit(job.trainer(run, max_epochs=2)).losses) == 3


@pytest.mark.parametrize("attribute", ["forward", "_forward_hooks"])
def test_a_stored_module_cannot_bring_a_method_or_a_hook(job, recorder, attribute):
    modules = importlib.import_module("milepost.integrations.lightning.modules")
    recorder.record(modules.StoredModule(torch.nn.Identity, {attribute: dict}))
    assert recorder.load().startswith(modules.LOST)


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")
def test_a_path_means_what_was_last_written_there_or_the_run_whose_callback_gave_it(job, open_run):
    def lr(path):
        return job.Net.load_from_checkpoint(path).hparams.lr

    def fit(run, lr):
        saver = job.ModelCheckpoint("a", filename="x", enable_version_counter=False)
        train(job, job.trainer(run, saver, max_epochs=1), job.Net(lr=lr, odd=None, activation=None))
        return saver.best_model_path

    assert lr(fit(None, 0.1)) == 0.1
    folds = [fit(open_run(f"fold-{each}"), each) for each in (0.2, 0.3)]
    assert [lr(path) for path in folds] == [0.2, 0.3]
    with pytest.warns(UserWarning, match="have each saved"):
        assert lr("a/x.ckpt") == 0.3
    assert lr(fit(None, 0.4)) == 0.4


@pytest.mark.parametrize(
    ("pushed", "odd"), [("a/last.ckpt", None), ("a", None), ("a/last.ckpt", [Trap(), torch.nn.L1Loss()])]
)
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_training_goes_on_from_a_pushed_file_as_from_a_local_one(job, open_run, pushed, odd):
    def net():
        return job.Net(odd=None, activation=None)

    first = net()
    first.hparams.odd = odd
    if odd:
        first.on_save_checkpoint = lambda checkpoint: checkpoint.update(hparams_type=DictConfig)
    train(job, job.trainer(None, job.ModelCheckpoint("a", filename="last"), max_epochs=2), first)
    recorder = RemoteCheckpointRecorder(run := open_run())
    recorder.record_files(pushed)
    recorder.record({"not": "Lightning's"})
    shutil.rmtree("a")

    url = job.resume_path(job.trainer(run))
    if odd:
        with pytest.raises(DeserializeError, match="weights_only=False"):
            job.Net.load_from_checkpoint(url)
    else:
        assert bits(job.Net.load_from_checkpoint(url).state_dict()) == bits(first.state_dict())
    resumed, unbroken = job.fit(job.trainer(run), net()), train(job, job.trainer(None))
    assert (resumed.losses, bits(resumed.state_dict())) == (unbroken.losses[6:], bits(unbroken.state_dict()))
    assert ([each.step for each in run.steps()], run.info().attempt) == (list(range(7, 19)), 2)
    assert not os.path.exists("sprung")


@pytest.mark.parametrize("value", [Settings(1), torch.nn.Linear(1, 1), crash])
def test_a_pushed_file_whose_state_needs_its_own_code_loads_only_when_trusted(job, open_run, value):
    model = job.Net()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra=[value])
    train(job, job.trainer(None, job.ModelCheckpoint("a", filename="x"), max_epochs=1), model)
    RemoteCheckpointRecorder(run := open_run()).record_files("a/x.ckpt")
    trainer = job.trainer(run)
    with pytest.raises(DeserializeError, match=r"object in extra\.0 .* weights_only=False"):
        job.fit(trainer)
    trusted = trainer.strategy.checkpoint_io.load_checkpoint(job.resume_path(trainer), weights_only=False)
    assert type(trusted["extra"][0]) is type(value)
