"""A release's own client, built from its commit, against today's service."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from milepost import RemoteCheckpointRecorder
from milepost.integrations import dcp
from tests.ranks.conftest import new_job  # noqa: F401
from tests.ranks.states import shard, whole
from tests.rig import releases


@pytest.fixture(scope="module", params=releases.COMMITS)
def installed(request, tmp_path_factory):
    return releases.install(request.param, tmp_path_factory.mktemp("release"))


def test_it_resumes_what_today_saved_and_today_resumes_what_it_saved(
    installed, any_service, open_run, tmp_path
):
    def old(*arguments):
        env = os.environ | {"PYTHONPATH": str(installed), "MILEPOST_CACHE_DIR": str(tmp_path / "old")}
        done = subprocess.run(
            [sys.executable, *arguments], env=env, capture_output=True, text=True, cwd=tmp_path
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    weights = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    with open_run() as run:
        RemoteCheckpointRecorder(run).record({"w": weights}, step=1)
    old(Path(__file__).with_name("old_client.py"), run.name, tmp_path / "files")
    assert (run.info().state, run.info().config, run.metrics()) == (
        "finished",
        {"lr": 0.1},
        {"acc": {2: 2, 3: 3}},
    )
    listed = json.loads(old("-m", "milepost", "ls", run.name, "--json"))
    assert [(each["step"], each["tags"]) for each in listed] == [(1, []), (2, []), (3, ["old"])]
    old("-m", "milepost", "push", tmp_path / "files", f"{run.name}-pushed")

    state = {"w": None}
    assert RemoteCheckpointRecorder(open_run()).resume(state).is_delta()
    for _ in range(2):
        weights[::100] += 1
    assert np.array_equal(state["w"], weights)
    assert np.array_equal(RemoteCheckpointRecorder(open_run("run-pushed")).load()["w"], weights)


def test_it_loads_what_several_ranks_have_saved_in_parts(installed, any_database, new_job, project, tmp_path):  # noqa: F811
    def save(rank, recorder):
        dcp.save({"w": shard(whole(1), rank, 3), "same": whole(2), f"own{rank}": rank}, recorder)
        (folder := tmp_path / f"disk-{rank}").mkdir()
        (folder / f"file-{rank}").write_text(f"of rank {rank}")
        dcp.async_save_files(folder, recorder).result()

    new_job(any_database, 3).all(save)
    script = f"""
import numpy, milepost
recorder = milepost.RemoteCheckpointRecorder(milepost.ExperimentRun("{project}/run", mode="read"))
numpy.savez("loaded", **recorder.load(version=1))
recorder.load_files("files")
"""
    env = os.environ | {"PYTHONPATH": str(installed), "MILEPOST_CACHE_DIR": str(tmp_path / "old")}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, cwd=tmp_path)
    with np.load(tmp_path / "loaded.npz") as loaded:
        assert (np.array_equal(loaded["w"], whole(1)), np.array_equal(loaded["same"], whole(2))) == (
            True,
            True,
        )
        assert [loaded[f"own{rank}"] for rank in range(3)] == [0, 1, 2]
    assert [each.read_text() for each in sorted(tmp_path.glob("files/*"))] == [
        f"of rank {n}" for n in range(3)
    ]
