"""Other tools, given nothing but a URL or the filesystem."""

import fsspec
import pyarrow
import pyarrow.fs
import pyarrow.parquet
import pytest
import torch

from milepost import InvalidRequest, RemoteCheckpointRecorder
from tests.integrations.crashing import Crash, crash
from tests.integrations.test_lightning import bits, job, names, pytestmark

__all__ = ["job", "pytestmark"]

resumes = pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")
# The top two, and the last.
KEPT = ["epoch=1-step=6.ckpt", "epoch=4-step=15.ckpt", "last.ckpt"]


def train(job, trainer, **options):
    trainer.fit(model := job.Net(odd=None, activation=None), job.data(), job.data(1), **options)
    return model


def test_torch_saves_and_loads(recorder, run):
    state = {"large": torch.randn(3 << 20), "small": torch.arange(5)}
    for step in (1, 2):
        state["large"][::100] += 1
        with fsspec.open(f"milepost://{run}/step-{step}.pt", "wb") as file:
            torch.save(state, file)
    for path in ("/step-2.pt", "@latest/step-2.pt"):
        with fsspec.open(f"milepost://{run}{path}") as file:
            assert bits(torch.load(file)) == bits(state)
    first, second = recorder.entries()
    assert second.stored_bytes < first.stored_bytes / 10
    assert bits(recorder.load(device="cpu")) == bits(state)

    with pytest.raises(AttributeError), fsspec.open(f"milepost://{run}/step-2.pt", "wb") as file:
        torch.save({"unpicklable": lambda: 0}, file)
    assert len(recorder.entries()) == 2


def test_pyarrow_as_ray_uses_it(fs, run, tmp_path):
    arrow = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs))
    files = {f"rank{at}/state.bin": bytes([at]) * 1000 * at for at in range(6)} | {".metadata.json": b"{}"}
    for name, data in files.items():
        (tmp_path / "up" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "up" / name).write_bytes(data)
    arrow.create_dir(run)
    arrow.open_output_stream(f"{run}/.validate_storage_marker").close()
    arrow.create_dir(folder := f"{run}/trial/checkpoint_000000")
    pyarrow.fs.copy_files(str(tmp_path / "up"), folder, destination_filesystem=arrow, use_threads=True)
    (down := tmp_path / "down").mkdir()
    pyarrow.fs.copy_files(folder, str(down), source_filesystem=arrow, use_threads=True)
    assert {str(p.relative_to(down)): p.read_bytes() for p in down.rglob("*") if p.is_file()} == files

    listed = arrow.get_file_info(pyarrow.fs.FileSelector(run))
    assert [(each.base_name, each.is_file) for each in listed] == [
        (".validate_storage_marker", True),
        ("trial", False),
    ]
    assert listed[0].mtime == fs.modified(listed[0].path)
    with pytest.raises(KeyError), arrow.open_output_stream(f"{run}/half") as stream:
        stream.write(b"half")
        raise KeyError
    arrow.delete_dir(folder)
    for path in (folder, f"{run}/half"):
        assert arrow.get_file_info(path).type == pyarrow.fs.FileType.NotFound

    pyarrow.parquet.write_table(table := pyarrow.table({"a": [1, 2]}), f"{run}/t.parquet", filesystem=arrow)
    assert pyarrow.parquet.read_table(f"{run}/t.parquet", filesystem=arrow) == table


@resumes
@pytest.mark.parametrize("has_plugin", [False, True])
def test_lightning_saves_to_a_dirpath_and_resumes(job, fs, run, open_run, tmp_path, has_plugin):
    folder = f"milepost://{run}/checkpoints"
    with pytest.raises(Crash), open_run() as first:
        train(job, job.trainer(first if has_plugin else None, job.top_two(folder), job.at_step(8, crash)))
    trainer = job.trainer(open_run() if has_plugin else None, saver := job.top_two(folder))
    resumed, unbroken = train(job, trainer, ckpt_path=f"{folder}/last.ckpt"), job.top_two(tmp_path / "local")
    assert resumed.losses == train(job, job.trainer(None, unbroken)).losses[6:]
    assert fs.ls(folder, False) == [f"{run}/checkpoints/{name}" for name in KEPT]
    assert saver.best_model_path == f"{folder}/{KEPT[0]}"

    best = bits(job.Net.load_from_checkpoint(unbroken.best_model_path).state_dict())
    (file,) = fs.ls(fs.info(saver.best_model_path)["checkpoint"], False)
    for path in (saver.best_model_path, f"milepost://{file}"):
        assert bits(job.Net.load_from_checkpoint(path).state_dict()) == best
    with pytest.raises(FileNotFoundError):
        job.Net.load_from_checkpoint(f"{folder}/none.ckpt")
    assert not (tmp_path / "milepost:").exists()


@resumes
def test_the_plugin_carries_the_top_k_from_one_url_to_another(job, run, open_run, tmp_path, monkeypatch):
    train(job, job.trainer(open_run(), job.top_two(f"milepost://{run}/a/"), max_epochs=3))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    train(job, job.trainer(opened := open_run(), saver := job.top_two(f"milepost://{run}")), ckpt_path="last")
    assert names(opened) == [f"a/{KEPT[0]}", *KEPT[1:]]
    assert job.MilepostCheckpointIO(opened).load_checkpoint(saver.best_model_path)["global_step"] == 6


def test_the_plugin_leaves_another_runs_url_to_the_filesystem(job, fs, project, open_run):
    trainer = job.trainer(opened := open_run(), job.top_two(f"milepost://{project}/other"))
    with pytest.raises(InvalidRequest, match="the same run"):
        job.resume_path(trainer)
    train(job, trainer)
    assert fs.ls(f"{project}/other", False) == [f"{project}/other/{name}" for name in KEPT]
    with fs.open(f"{project}/other/{KEPT[0]}") as file:
        assert (torch.load(file)["global_step"], RemoteCheckpointRecorder(opened).entries()) == (6, [])
