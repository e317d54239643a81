import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from milepost import RemoteCheckpointRecorder, Retention
from milepost.integrations import dcp
from tests.ranks.conftest import new_job
from tests.ranks.test_parts import shard, whole
from tests.rig.process import ROOT

__all__ = ["new_job"]


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_any_checkpoint_comes_from_the_store_alone(backend, new_service, open_run, tmp_path):
    service = new_service(backend)
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(keep_best=9, metric="loss")))
    run, weights, states = recorder.run.name, np.random.default_rng(0).random(300_000), {}
    for step, loss in enumerate((0.0, 0.2, 0.5, 0.1), 1):
        weights[step] = 0
        entry = recorder.record(
            {"w": weights}, step=step, metrics={"loss": loss}, tags=["kept"] * (step == 4)
        )
        states[step] = weights.copy()
    assert entry.delta_from == 1
    recorder.delete(1)
    recorder.run.rewind(3)
    (tmp_path / "saved").mkdir()
    for name in ("a", "b"):
        (tmp_path / "saved" / name).write_text(name)
    with open_run("files") as other:
        RemoteCheckpointRecorder(other).record_files(tmp_path / "saved")
    recorder.run.finish()
    service.kill()

    # Each chunk gets a damaged rival, which a listing gives first.
    store = service.store()
    for key in store.sizes():
        store.write(f"{key.rpartition('/')[0]}/{'0' * 16}", store.read(key)[:-1])
    data = Path(service.env["MILEPOST_DATA_DIR"])
    for path in data.glob("milepost.db*"):
        path.unlink()
    before = store.sizes(), sorted(data.rglob("*"))

    def extract(*arguments):
        return service.cli(
            "admin", "extract", *arguments, env={"MILEPOST_DATABASE_URL": "postgresql://no/db"}
        )

    listed = [(each["version"], each["superseded"]) for each in json.loads(extract("--json").stdout)]
    assert listed == [(1, False), (2, False), (3, False), (4, True)]
    for ref, version in (("", 3), ("@best", 2), ("@tag:kept", 4)):
        assert extract(run + ref, tmp_path / "out").stdout.startswith(f"Wrote {run}@{version}")
        found = safetensors.numpy.load_file(tmp_path / "out" / f"run-{version}.safetensors")
        assert np.array_equal(found["w"], states[version])
    assert extract(other.name, tmp_path / "some", "--exclude", "a").returncode == 0
    assert [path.read_text() for path in (tmp_path / "some").iterdir()] == ["b"]
    assert [extract(name, tmp_path / "out").returncode for name in (f"{run}@1", f"{run}@3")] == [3, 2]
    assert (store.sizes(), sorted(data.rglob("*"))) == before


def test_what_the_first_release_stored_comes_out_too(new_service, tmp_path):
    service = new_service(start=False)
    shutil.copytree(ROOT / "tests/frozen/0.1.0/data/blobs", tmp_path / "blobs")
    env = {"MILEPOST_STORAGE_URL": (tmp_path / "blobs").as_uri()}
    listed = json.loads(service.cli("admin", "extract", "--json", env=env).stdout)
    assert len(listed) > 1
    for number, each in enumerate(listed):
        done = service.cli(
            "admin", "extract", f"{each['run']}@{each['version']}", tmp_path / f"out-{number}", env=env
        )
        assert done.returncode == 0, done.stderr


def test_a_joint_save_comes_out_whole_and_says_which_files_clash(service, new_job, project, tmp_path):
    def save(rank, recorder):
        dcp.save({"w": shard(whole(1), rank, 3, axis=1)}, recorder)
        (folder := tmp_path / f"disk-{rank}").mkdir()
        for name in ("same", f"own-{rank}"):
            (folder / name).write_text(str(rank))
        dcp.async_save_files(folder, recorder).result()

    new_job(service, 3).all(save)
    service.cli("admin", "extract", f"{project}/run@1", tmp_path / "record")
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "record/run-1.safetensors")["w"], whole(1))
    assert (
        "different files as same"
        in service.cli("admin", "extract", f"{project}/run", tmp_path / "out").stderr
    )
    assert [path.read_text() for path in sorted((tmp_path / "out").iterdir())] == ["0", "1", "2", "0"]
