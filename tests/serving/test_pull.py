import collections
import csv
import dataclasses
import io
import json
import sys
import tarfile

import lightning
import numpy as np
import omegaconf
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import milepost
from milepost import (
    DeserializeError,
    IntegrityError,
    InvalidRequest,
    RemoteCheckpointRecorder,
    RngState,
    StepRecord,
)
from milepost.cli.main import app
from milepost.integrations.lightning import MilepostCheckpointIO


def pull(*arguments):
    result = CliRunner().invoke(app, ["pull", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def same(a, b):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def new_state():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    return {"model": model, "model_ema": {"w": torch.ones(1)}, "optimizer": optimizer, "rng": RngState()}


@pytest.fixture
def state(recorder):
    recorder.record(made := new_state(), step=7, metrics={"acc": 0.9})
    recorder.record(new_state(), step=8, metrics={"acc": 0.1})
    return made


@pytest.mark.parametrize("prefix", ["model.", "model"])
def test_stripped_weights_load_into_the_model(state, recorder, service, tmp_path, prefix):
    best = (f"{recorder.run.name}@best", tmp_path, "--metric", "acc", "--mode", "max")
    pull(*best, "--keys", "model.*", "--strip-prefix", prefix)
    pull(*best, "--keys", "model.*", "--strip-prefix", prefix, "--format", "torch")
    path = f"/v1/projects/{recorder.run.name.replace('/', '/runs/')}/checkpoints/best:acc:max/download"
    sent = service.request("GET", f"{path}?keys=model.*&strip_prefix={prefix}").data
    assert sent == (tmp_path / "run-1.safetensors").read_bytes()
    for weights in (safetensors.torch.load(sent), torch.load(tmp_path / "run-1.pt")):
        (model := new_state()["model"]).load_state_dict(weights)
        same(model.state_dict(), state["model"].state_dict())


def test_a_whole_record_loads_with_plain_torch(state, recorder, tmp_path):
    recorder.record(state)
    expected = torch.rand(3), np.random.rand()
    recorder.load_files(tmp_path, format="torch")
    loaded, fresh = torch.load(tmp_path / "run-3.pt"), new_state()
    for name in ("model", "optimizer", "rng"):
        fresh[name].load_state_dict(loaded[name])
    assert torch.equal(torch.rand(3), expected[0]) and np.random.rand() == expected[1]
    same(fresh["optimizer"].state_dict()["state"], state["optimizer"].state_dict()["state"])


def test_a_prefix_may_span_keys_and_leaves_other_names_alone(recorder, tmp_path):
    one = np.ones(1, np.float32)
    recorder.record({"state": {"module.a": one, "module.b": 2 * one, "loss.c": one}, "b": one, "lr": 0.1})
    recorder.load_files(tmp_path, keys=["state", "lr"], strip_prefix="state.module.", format="torch")
    same(
        torch.load(tmp_path / "run-1.pt"),
        {"a": torch.ones(1), "b": 2 * torch.ones(1), "state": {"loss.c": torch.ones(1)}, "lr": 0.1},
    )
    for prefix, message in (("state.module.", "two values would be named 'b'"), ("stat", "no name begins")):
        with pytest.raises(InvalidRequest, match=message):
            recorder.load_files(tmp_path, strip_prefix=prefix)


def test_saved_files_convert_and_one_in_that_format_stays_as_it_is(recorder, tmp_path):
    weights = {"module.w": torch.randn(3).bfloat16()}
    torch.save(weights, tmp_path / "a.pt")
    safetensors.torch.save_file(weights, tmp_path / "b.safetensors")
    for name in ("a.pt", "b.safetensors"):
        recorder.record_files(tmp_path / name)
    out = tmp_path / "out"
    for version in (1, 2):
        for form in ("torch", "safetensors"):
            pull(f"{recorder.run.name}@{version}", out, "--format", form)
    assert all(
        (out / name).read_bytes() == (tmp_path / name).read_bytes() for name in ("a.pt", "b.safetensors")
    )
    same(safetensors.torch.load_file(out / "run-1.safetensors"), weights)
    same(torch.load(out / "run-2.pt"), weights)
    pull(recorder.run.name, out, "--strip-prefix", "module.")
    same(safetensors.torch.load_file(out / "run-2.safetensors"), {"w": weights["module.w"]})


def test_files_are_picked_alike_on_the_command_line_and_over_http(recorder, service, tmp_path):
    for name in ("unet/config.json", "unet/w.bin", "unet/optimizer.bin", "vae/w.bin"):
        (path := tmp_path / "saved" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    recorder.record_files(tmp_path / "saved")
    pull(
        recorder.run.name,
        tmp_path / "out",
        "--files",
        "unet",
        "--exclude",
        "*/optim*",
        "--strip-prefix",
        "unet/",
    )
    written = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert written == {"config.json": "unet/config.json", "w.bin": "unet/w.bin"}
    path = f"/v1/projects/{recorder.run.name.replace('/', '/runs/')}/checkpoints/1/download"
    sent = service.request("GET", f"{path}?files=unet&exclude=*/optim*&strip_prefix=unet/")
    with tarfile.open(fileobj=io.BytesIO(sent.data)) as tar:
        assert {each.name: tar.extractfile(each).read().decode() for each in tar} == written
    assert service.request("GET", f"{path}?files=absent").status == 404
    with pytest.raises(InvalidRequest, match="do not go with keys"):
        pull(recorder.run.name, "--files", "unet", "--keys", "*")
    with pytest.raises(InvalidRequest, match="go with @best"):
        pull(recorder.run.name, "--metric", "acc")


class Module(lightning.LightningModule):
    def __init__(self, width, betas=(0.9, 0.99)):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, width)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), betas=self.hparams.betas)


@pytest.mark.filterwarnings("ignore")
def test_lightning_loads_and_resumes_what_it_saved_through_the_plugin(recorder, tmp_path):
    def fit(steps, ckpt_path=None, **options):
        trainer = lightning.Trainer(max_steps=steps, logger=False, default_root_dir=tmp_path, **options)
        trainer.fit(module := Module(3), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=ckpt_path)
        return module

    module = fit(2, plugins=MilepostCheckpointIO(recorder))
    recorder.wait()
    pull(recorder.run.name, tmp_path / "out", "--format", "torch")
    (path,) = (tmp_path / "out").iterdir()
    same(Module.load_from_checkpoint(path, weights_only=True).state_dict(), module.state_dict())
    assert not torch.equal(fit(4, path, enable_checkpointing=False).layer.weight, module.layer.weight)


class Configured(Module):
    def __init__(self, config, loss, activation):
        super().__init__(2)
        self.save_hyperparameters()


@pytest.mark.filterwarnings("ignore")
def test_hyperparameters_come_back_as_the_objects_that_they_were(recorder, tmp_path):
    config, loss = omegaconf.OmegaConf.create({"a": 1, "b": "${a}"}), torch.nn.NLLLoss(torch.ones(2))
    plugin = MilepostCheckpointIO(recorder)
    trainer = lightning.Trainer(max_steps=1, logger=False, default_root_dir=tmp_path, plugins=plugin)
    trainer.fit(Configured(config, loss, torch.tanh), torch.utils.data.DataLoader(torch.ones(2, 2)))
    recorder.load_files(tmp_path / "out", format="torch")
    (path,) = (tmp_path / "out").iterdir()
    given = Configured.load_from_checkpoint(path, weights_only=False).hparams
    assert given.config.b == 1 and given.activation is torch.tanh
    assert type(given.loss) is torch.nn.NLLLoss and given.loss.weight.tolist() == [1, 1]


@dataclasses.dataclass
class Settings:
    rate: float


def test_values_that_torch_could_not_save_or_load_become_plain(recorder, monkeypatch, tmp_path):
    moments = collections.namedtuple("Moments", "count mu")(np.int32(3), np.ones(1, np.float32))
    model = collections.OrderedDict(best=np.float64(0.5))
    model._metadata = {"": {"version": 2}}
    recorder.record({"optimizer": (moments,), "settings": Settings(0.1), "model": model})
    monkeypatch.delattr(sys.modules[__name__], "Settings")
    recorder.load_files(tmp_path, format="torch")
    loaded = torch.load(tmp_path / "run-1.pt", weights_only=True)
    expected = {"optimizer": ({"count": 3, "mu": torch.ones(1)},), "settings": {"rate": 0.1}, "model": model}
    assert loaded == expected and loaded["model"]._metadata == model._metadata


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_a_folder_with_a_broken_shard_is_not_converted_as_if_it_were_whole(recorder, tmp_path, form):
    (folder := tmp_path / "saved").mkdir()
    for at, end in ((1, None), (2, -4)):
        data = safetensors.torch.save({f"w{at}": torch.ones(8)})
        (folder / f"model-0000{at}-of-00002.safetensors").write_bytes(data[:end])
    recorder.record_files(folder)
    with pytest.raises(DeserializeError, match="cannot be loaded whole"):
        recorder.load_files(tmp_path / "out", format=form)


def test_a_whole_run_is_written_and_a_second_pull_adds_what_is_new(recorder, proxy, open_run, tmp_path):
    run, out = recorder.run, tmp_path / "out"
    run.log_config({"lr": 0.1})
    for step in (1, 2):
        run.log_step(StepRecord(step, 0.5, loss=1 / step))
        run.log_metrics(step, {"=acc": step / 10})
        recorder.record({"w": torch.full((2,), step)}, step=step, tags=[f"t{step}"])
    pull(run.name, out, "--all")
    assert json.loads((out / "run.json").read_text())["run"]["config"] == {"lr": 0.1}
    with (out / "metrics.csv").open() as file:
        assert list(csv.reader(file))[1:] == [["'=acc", "1", "0.1"], ["'=acc", "2", "0.2"]]
    run.rewind(1)
    recorder.record({"w": torch.zeros(2)}, step=2)
    proxy.exchanges.clear()
    written = milepost.export_run(run.name, out)
    assert len([each for each in proxy.exchanges if each.method == "POST" and "/leases" in each.path]) == 1
    listed = {each["folder"]: each["tags"] for each in json.loads((out / "checkpoints.json").read_text())}
    assert listed == {"v1-step-1": ["t1"], "superseded/v2-step-2": ["t2"], "v3-step-2": []}
    assert safetensors.torch.load_file(written[2] / "run-2.safetensors")["w"].tolist() == [2, 2]
    for name, options in ((open_run("other").name, {}), (run.name, {"format": "torch"})):
        with pytest.raises(InvalidRequest, match="name an empty folder"):
            milepost.export_run(name, out, **options)


def test_a_damaged_checkpoint_does_not_keep_the_others_from_being_written(new_service, open_run, tmp_path):
    service, recorder = new_service(), RemoteCheckpointRecorder(open_run())
    recorder.record({"w": np.zeros(2)})
    for key in service.store().sizes():
        service.store().delete(key)
    recorder.record({"w": np.ones(2)})
    with pytest.raises(IntegrityError, match=r"1 checkpoint\(s\) were not written"):
        milepost.export_run(recorder.run.name, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("v*")] == ["v2"]
