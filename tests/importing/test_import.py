"""Importing checkpoints: their order, a second import, and a run that is in use."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch

from milepost import (
    AuthError,
    Conflict,
    ExperimentRun,
    InvalidRequest,
    NotFound,
    RemoteCheckpointRecorder,
    Retention,
    RunNotFound,
)
from milepost._importing import import_run, sources
from tests.rig import s3


@pytest.fixture
def name(service, project):
    return f"{project}/run"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


def reader(name):
    return RemoteCheckpointRecorder(ExperimentRun(name, mode="read"))


def stored(name):
    return [(entry.name, entry.step) for entry in reader(name).entries()]


def save(path, size=4, **values):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = torch.randn(size, generator=torch.Generator().manual_seed(0))
    weights[0] = len(path.name) + sum(path.name.encode())
    torch.save({"model": {"w": weights}, **values}, path)


def save_steps(source, *steps, **options):
    for step in steps:
        save(source / f"ckpt_{step}.pt", **options)


def test_checkpoints_are_stored_in_order_of_step_and_as_differences(name, source, tmp_path):
    save_steps(source, 900, 10_000, 50, size=400_000)
    (source / "notes.txt").write_text("hello")
    (source / "latest.pt").symlink_to("ckpt_10000.pt")
    (source / "loop").symlink_to(source)
    planned = import_run(source, name, dry_run=True)
    with pytest.raises(RunNotFound):
        reader(name)
    report = import_run(source, name)
    assert [each.step for each in planned.checkpoints] == [each.step for each in report.checkpoints]
    assert {each.path for each in report.skipped} == {"old/notes.txt", "old/latest.pt", "old/loop"}
    entries = reader(name).entries()
    assert [(each.step, each.delta_from) for each in entries] == [(50, None), (900, 1), (10_000, 1)]
    assert reader(name).run.info().state == "finished"
    reader(name).load_files(tmp_path / "back")
    assert (tmp_path / "back/ckpt_10000.pt").read_bytes() == (source / "ckpt_10000.pt").read_bytes()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_steps_are_found_in_the_contents_and_no_pickle_runs(name, source, monkeypatch):
    monkeypatch.chdir(source)
    save(source / "a.pt", iter_num=30, trap=Trap())
    save(source / "b_2024-01-15.pt", step=torch.tensor(20), val_loss=0.5)
    save(source / "c_7.pt", meta={"iter": np.int64(10)})
    save(source / "step_40.pt", step=3)
    save(source / "step_49.pt", global_step=50)
    save(source / "model_3.pt", epoch=3, optimizer={"step": 99}, config={"steps": 5000})
    save(source / "epoch_10.pt")
    save(source / "best.pt")
    save(source / "final.pt")
    torch.save({"step": 60, "w": torch.ones(1)}, source / "legacy.pth", _use_new_zipfile_serialization=False)
    safetensors.numpy.save_file({"w": np.ones(2)}, source / "d.safetensors", {"step": "70"})
    assert "no step" in import_run(".", name).warnings[0]
    assert stored(name) == [
        *[("best.pt", None), ("model_3.pt", None), ("epoch_10.pt", None), ("c_7.pt", 10)],
        *[("b_2024-01-15.pt", 20), ("a.pt", 30), ("step_40.pt", 40), ("step_49.pt", 50), ("legacy.pth", 60)],
        *[("d.safetensors", 70), ("final.pt", None)],
    ]
    assert reader(name).entry(step=20).metrics == {"val_loss": 0.5}
    assert not (source / "unpickled").exists()


def test_what_is_not_whole_is_left_out_with_its_reason(name, source):
    save_steps(source, 1, 2)
    os.truncate(source / "ckpt_2.pt", 500)
    (source / "ckpt_3.pt").touch()
    save(source / "checkpoint-4/model-00001-of-00002.bin")
    save(source / "tmp-checkpoint-5/model.pt")
    save(source / "checkpoint-6/model.pt")
    (source / "checkpoint-6/trainer_state.json").write_text('{"global_st')
    save(source / "checkpoint-7/model.pt")
    (source / "checkpoint-7/optimizer.pt").symlink_to(source / "gone")
    skipped = import_run(source, name).skipped
    reasons = {each.path: each.reason for each in skipped}
    lost = {each.path.removeprefix("old/") for each in skipped if each.is_lost}
    assert lost == {"ckpt_2.pt", "ckpt_3.pt", "checkpoint-4", "checkpoint-6", "checkpoint-7"}
    assert stored(name) == [("ckpt_1.pt", 1)]
    for path, words in {
        "ckpt_2.pt": "cut short",
        "ckpt_3.pt": "empty",
        "checkpoint-4": "1 of the 2 shards",
        "tmp-checkpoint-5": "temporary",
        "checkpoint-6": "cut short",
        "checkpoint-7": "cannot be read",
    }.items():
        assert words in reasons[f"old/{path}"]


def test_an_import_goes_on_and_then_adds_and_reads_nothing(name, source, tmp_path, monkeypatch):
    def interrupt(done, number, total):
        if number == 2:
            raise KeyboardInterrupt

    save_steps(source, 1, 2, 3)
    (source / "loss.csv").write_text("step,loss\n1,3\n2,2\n3,nan\n")
    with pytest.raises(KeyboardInterrupt):
        import_run(source, name, on_checkpoint=interrupt)
    assert [each.outcome for each in import_run(source, name).checkpoints] == ["known", "known", "added"]
    before = reader(name).entries(superseded=True)
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    assert {each.outcome for each in import_run(tmp_path / "copy", name).checkpoints} == {"known"}

    opened, original = [], sources.Folder.opened
    monkeypatch.setattr(
        sources.Folder, "opened", lambda self, path: opened.append(path) or original(self, path)
    )
    monkeypatch.delattr(sources.Store, "fetched")
    again = import_run(source, name)
    assert (again.metrics, again.warnings, opened) == ({}, [], ["old/loss.csv"])
    assert reader(name).entries(superseded=True) == before


def test_a_grown_source_adds_what_is_new_and_nothing_older_becomes_the_latest(name, source):
    save_steps(source, 10, 30)
    save(source / "last.pt", step=30)
    import_run(source, name)
    save_steps(source, 20)
    save(source / "best.pt")
    report = import_run(source, name)
    assert "stored as superseded" in report.warnings[-1]
    assert [each.path for each in report.checkpoints if each.outcome == "superseded"] == [
        "old/best.pt",
        "old/ckpt_20.pt",
    ]
    assert reader(name).latest().version == 3
    assert reader(name).load(version=5)["model"]["w"].shape == (4,)
    save(source / "last.pt", step=40)
    import_run(source, name)
    assert stored(name) == [("ckpt_10.pt", 10), ("ckpt_30.pt", 30), ("last.pt", 30), ("last.pt", 40)]


def test_two_imports_at_once_add_each_checkpoint_once(name, source):
    save_steps(source, *range(1, 6))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: import_run(source, name), range(2)))
    assert [each.step for each in reader(name).entries(superseded=True)] == [1, 2, 3, 4, 5]


def test_a_file_that_changes_on_the_way_stops_the_import(name, source):
    save_steps(source, 1)
    save(source / "last.pt", step=2)
    with pytest.raises(InvalidRequest, match=r"last\.pt changed"):
        import_run(source, name, on_checkpoint=lambda *_: save(source / "last.pt", size=100, step=3))
    assert stored(name) == [("ckpt_1.pt", 1)]


def test_retention_is_announced_and_what_it_took_is_not_added_again(name, source):
    ExperimentRun(name, retention=Retention(keep_last=1, keep_best=1, metric="val_loss")).finish()
    save_steps(source, 1, 2, 3)
    (source / "scores.csv").write_text("step,val_loss\n1,0.1\n2,0.5\n3,0.4\n")
    assert "keep_last=1" in import_run(source, name, dry_run=True).warnings[0]
    assert import_run(source, name).warnings[-1].endswith("old/ckpt_2.pt")
    assert {each.outcome for each in import_run(source, name).checkpoints} == {"known"}
    assert [each.step for each in reader(name).entries(superseded=True)] == [1, 3]
    assert reader(name).entry(best=True).metrics == {"val_loss": 0.1}


def test_a_live_job_keeps_its_run_its_latest_and_its_history(name, source, recorder):
    recorder.run.log_metrics(5, {"loss": 1})
    recorder.record({"w": np.ones(1)}, step=5)
    save_steps(source, 1)
    (source / "loss.csv").write_text("step,loss\n1,3\n5,2\n")
    assert "keeps its own" in import_run(source, name).warnings[0]
    save_steps(source, 9)
    with pytest.raises(Conflict, match="a job is running"):
        import_run(source, name)
    assert not recorder.record({"w": np.ones(1)}, step=6).superseded
    assert (recorder.run.info().state, recorder.run.cancelled) == ("running", False)
    assert (stored(name), recorder.run.metrics()) == ([(None, 5), (None, 6)], {"loss": {1: 3, 5: 1}})


def test_what_a_resume_has_superseded_does_not_come_back(name, source, open_run):
    save_steps(source, 2)
    (source / "loss.csv").write_text("step,loss\n1,3\n2,2\n3,nan\n4,nan\n")
    import_run(source, name)
    run = open_run()
    RemoteCheckpointRecorder(run).resume({"model": {"w": torch.zeros(4)}})
    run.log_metrics(3, {"loss": 1})
    run.finish()
    assert import_run(source, name).metrics == {}
    assert run.metrics() == {"loss": {1: 3, 2: 2, 3: 1}}


def test_the_command_says_what_it_does(name, source, service):
    save_steps(source, 1)
    (source / "odd\x1b.txt").touch()
    planned = json.loads(service.cli("import", str(source), name, "--dry-run", "--json").stdout)
    assert [(each["step"], each["version"]) for each in planned["checkpoints"]] == [(1, None)]
    done = service.cli("import", str(source), name)
    assert done.stderr.startswith("[1/1] old/ckpt_1.pt")
    assert "skipped old/odd\\x1b.txt: not a checkpoint or a log\nAdded 1 checkpoint(s)" in done.stdout


def test_a_source_with_nothing_to_import_makes_no_run(name, source):
    for given, kind, words in [
        (source, NotFound, "no checkpoint and no log"),
        (source / "typo", NotFound, "no folder"),
        ("gs://bucket/x", InvalidRequest, "must be a folder"),
    ]:
        with pytest.raises(kind, match=words):
            import_run(given, name)
    with pytest.raises(RunNotFound):
        reader(name)


def test_a_missing_library_is_named_with_its_extra(name, source, monkeypatch):
    save_steps(source, 1)
    (source / "events.out.tfevents.1.host").touch()
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InvalidRequest, match=r"milepost\[s3\]"):
        import_run("s3://bucket/prefix", name)
    with pytest.raises(InvalidRequest, match=r"milepost\[tensorboard\]"):
        import_run(source, name)
    assert len(import_run(source, name, history=False).checkpoints) == 1


def test_from_s3_one_checkpoint_is_on_the_disk_at_a_time(name, source, minio, monkeypatch, tmp_path):
    env = minio.new_bucket()
    bucket = env["MILEPOST_STORAGE_URL"].split("/")[2]
    save(source / "run/last.pt", size=400_000, step=20)
    save(source / "run/checkpoint-10/model.pt", size=400_000)
    save(source / "run-2/ckpt_99.pt")
    (source / "run/loss.csv").write_text("step,loss\n10,2\n20,1\n")
    with s3.client(env) as client:
        client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key="a/run/", Body=b"")
        for path in filter(os.path.isfile, source.rglob("*")):
            client.put_object(Bucket=bucket, Key=f"a/{path.relative_to(source)}", Body=path.read_bytes())
    for key, value in (env | {"AWS_ENDPOINT_URL": minio.url}).items():
        monkeypatch.setenv(key, value)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    left = []
    import_run(f"s3://{bucket}/a/run", name, on_checkpoint=lambda *_: left.extend(scratch.iterdir()))
    assert (stored(name), left) == ([("checkpoint-10", 10), ("last.pt", 20)], [])
    assert reader(name).latest().metrics == {"loss": 1}
    reader(name).load_files(tmp_path / "back")
    assert (tmp_path / "back/last.pt").read_bytes() == (source / "run/last.pt").read_bytes()
    monkeypatch.delattr(sources.Store, "fetched")
    assert {each.outcome for each in import_run(f"s3://{bucket}/a/run/", name).checkpoints} == {"known"}
    with pytest.raises(NotFound, match="nothing under"):
        import_run(f"s3://{bucket}/a/ru", name)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AuthError, match="cannot read s3://"):
        import_run(f"s3://{bucket}/a/run", name)
