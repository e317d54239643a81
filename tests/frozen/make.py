"""Writes a data folder and a spool for every later version to open: `python -m tests.frozen.make NAME`.

Run it when a release changes what is stored, and leave the earlier folders as they are.
"""

import contextlib
import json
import multiprocessing
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from milepost import ExperimentRun, Project, RemoteCheckpointRecorder, Retention, ServiceUnavailable
from milepost.integrations import dcp
from tests.frozen import contents
from tests.frozen.contents import PROJECT
from tests.rig.service import Service


def save_shards(rank, meeting, outage):
    """Saves once, waits for the service to stop, and leaves a second save in the spool."""
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(torch.from_numpy(array), mesh, [Shard(axis)])
        for axis, (name, array) in enumerate(contents.sharded().items())
    }
    with contextlib.suppress(ServiceUnavailable), ExperimentRun(f"{PROJECT}/shards") as run:
        recorder = RemoteCheckpointRecorder(run)
        dcp.save(state | {"rank": rank}, recorder, step=1)
        outage.wait()
        outage.wait()
        dcp.async_save(state, recorder, step=2)
    dist.destroy_process_group()


def save_files(folder):
    for name, data in contents.files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    with ExperimentRun(f"{PROJECT}/files") as run:
        RemoteCheckpointRecorder(run).record_files(folder)


def save_history():
    run = ExperimentRun(f"{PROJECT}/run", config={"lr": 0.1}, retention=Retention(keep_last=9))
    recorder = RemoteCheckpointRecorder(run, delta_threshold_bytes=0)
    for each in contents.STEPS:
        run.log_step(each)
        run.log_metrics(each.step, {"accuracy": each.step / 4})
        recorder.record(contents.record(each.step), "state", step=each.step, metrics={"loss": 1 / each.step})
    run.log_info("a message")
    recorder.tag(2, "good")
    recorder.record(contents.record(9), step=9)
    run.rewind(3)
    return recorder


def save_as_a_team():
    about = {"config": {"opt": {"lr": 0.01}}, "labels": ["shipped"], "notes": "a note"}
    project = Project(PROJECT)
    with ExperimentRun(f"{PROJECT}/team", parent=f"{PROJECT}/run@2", **about) as run:
        recorder = RemoteCheckpointRecorder(run, delta_threshold_bytes=0)
        for step in (1, 2):
            project.set_alias("production", recorder.record(contents.model(step), step=step))
        recorder.update(1, metrics={"score": 0.9}, metadata={"suite": "v2"})
    project.add_webhook(contents.WEBHOOK, events=["run.failed"])


def save_offline():
    for steps in ((1, 2), (3,)):
        with ExperimentRun(f"{PROJECT}/offline", mode="offline", config={"lr": 0.5}, labels=["node"]) as run:
            recorder = RemoteCheckpointRecorder(run)
            recorder.resume({"weights": contents.weights(0)})
            for step in steps:
                run.log_step(contents.STEPS[step - 1])
                run.log_metrics(step, {"accuracy": step / 4})
                recorder.record(contents.record(step), step=step)
            run.log_info(f"reached step {step}")
            recorder.tag(1, "first")
            recorder.update(step, metrics={"score": step})


def fill(service, scratch):
    outage = multiprocessing.Barrier(3, timeout=120)
    arguments = scratch / "meeting", outage
    ranks = torch.multiprocessing.start_processes(save_shards, arguments, 2, False, start_method="fork")
    outage.wait()
    save_files(scratch / "files")
    recorder = save_history()
    save_as_a_team()
    token = service.request("POST", f"/v1/projects/{PROJECT}/tokens", json={"role": "read"}).json()
    ExperimentRun("other/run").finish()
    service.request("PUT", f"/v1/projects/other/tokens/{token['id']}", json={"role": "read"})

    service.stop()
    outage.wait()
    recorder.run.log_step(contents.SPOOLED_STEP)
    recorder.record_async(contents.record(4), "state", step=4)
    with contextlib.suppress(ServiceUnavailable):
        recorder.run.finish()
    while not ranks.join():
        pass
    save_offline()
    return token["token"]


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    sys.argv = contents.COMMAND  # runs record the command, which would have this machine's paths
    settings = {"MILEPOST_WEBHOOK_HOSTS": "hooks.invalid"}
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder) / "service", settings) as service:
        scratch = Path(folder)
        os.environ.update(service.client_env(), MILEPOST_CACHE_DIR=f"{folder}/cache", MILEPOST_RETRY_SECS="1")
        token = fill(service, scratch)
        shutil.copytree(scratch / "cache/spool", target / "spool")
        shutil.copytree(service.folder / "data/blobs", target / "data/blobs")
        (target / "data/blobs/_milepost/.reserve").unlink()  # megabytes of filler, which the service renews
        with contextlib.closing(sqlite3.connect(service.folder / "data/milepost.db")) as database:
            database.execute("PRAGMA page_size = 512")  # most of its pages are nearly empty
            database.execute("VACUUM INTO ?", [str(target / "data/milepost.db")])
    (target / "token.json").write_text(json.dumps({"opens only this folder": token}) + "\n")
