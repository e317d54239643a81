"""A short pass over the client and the service, for `make test-compat` to run in other environments."""

import dataclasses
import json

import numpy as np

from milepost import RemoteCheckpointRecorder, Retention, RngState, StepRecord


@dataclasses.dataclass
class Config:
    rate: float


def test_a_job_saves_resumes_and_is_downloaded_and_uploaded_again(any_database, open_run, tmp_path):
    weights = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    with open_run(retention=Retention(keep_last=2)) as run:
        recorder = RemoteCheckpointRecorder(run)
        for step in range(3):
            weights[::100] += 1
            run.log_step(StepRecord(step, 1.0, loss=0.5))
            recorder.record_async({"w": weights, "config": Config(step), "rng": RngState()}, step=step)
    recorder, state = (
        RemoteCheckpointRecorder(open_run()),
        {"w": np.zeros_like(weights), "config": Config(0), "rng": RngState()},
    )
    assert recorder.resume(state).is_delta()
    assert (np.array_equal(state["w"], weights), state["config"], recorder.run.analyze().num_steps) == (
        True,
        Config(2),
        3,
    )

    path = "/v1/projects/{}/runs/{}/checkpoints".format(*run.name.split("/"))
    download = any_database.request("GET", f"{path}/latest/download").data
    assert any_database.request("POST", path, body=download).status == 201
    np.savez(tmp_path / "w.npz", w=weights)
    assert json.loads(any_database.cli("push", tmp_path / "w.npz", run.name, "--json").stdout)[
        "tensor_names"
    ] == ["w"]
    assert all(
        any_database.request("GET", page).status == 200
        for page in ("/", "/readyz", "/metrics", "/openapi.json")
    )
