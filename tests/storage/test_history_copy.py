"""The bucket's copy of the telemetry."""

import contextlib
import itertools
import json
import math

import pytest

from milepost import ExperimentRun, RemoteCheckpointRecorder, StepRecord
from milepost_core.format import segments
from milepost_server.db.telemetry import copies
from milepost_server.journal import telemetry
from tests.rig.waiting import eventually
from tests.storage.collector import EAGER, Collector


def history(name):
    run = ExperimentRun(name, mode="read")
    return run.steps(), run.steps(attempt=1), run.metrics(), run.messages()


def log(run, steps, loss=1.0):
    for step in steps:
        run.log_step(StepRecord(step, 1.0, loss=loss))
        run.log_metrics(step, {"acc": step / 7})
    run.log_info(f"up to {steps[-1]}")
    run.flush()


def recovered(service, new_service, env=None):
    """A new service on the same store, with an empty database."""
    service.kill()
    store = {"MILEPOST_STORAGE_URL": (service.folder / "data/blobs").as_uri()}
    heir = new_service(
        start=False, **store | service.env | {"MILEPOST_DATA_DIR": str(service.folder / "heir")} | (env or {})
    )
    heir.report = json.loads(heir.cli("admin", "recover", "--json").stdout)
    return heir.start()


@pytest.fixture
def copier(new_service, project):
    """Copies only when a test tells it to."""
    with contextlib.closing(
        Collector(new_service(**EAGER, MILEPOST_TELEMETRY_COPY_SECS="9999"), project)
    ) as collector:
        collector.copy = lambda: telemetry.copy(collector.replica)
        collector.segments = lambda: sorted(
            collector.service.folder.glob(f"data/blobs/{segments.PREFIX}*/*/*")
        )
        yield collector


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_a_recovery_brings_back_the_history_and_so_the_last_healthy_checkpoint(
    backend, backend_env, new_service, open_run
):
    service = new_service(backend, MILEPOST_TELEMETRY_COPY_SECS="0.2")
    with open_run() as run:
        recorder = RemoteCheckpointRecorder(run)
        log(run, range(1, 3000))
        recorder.record({"step": 2000}, step=2000)
        recorder.resume({"step": 0})
        log(run, range(2001, 2100), 0.5)
        log(run, range(2050, 2200), math.nan)  # some for the second time
        recorder.record({"step": 2199}, step=2199)
    before = history(run.name)
    with contextlib.closing(Collector(service, None)) as collector:
        eventually(lambda: not copies.runs_behind(collector.replica.database))
    recovered(service, new_service, backend_env(backend.partition("-")[0] + "-folder"))
    assert history(run.name) == before
    assert RemoteCheckpointRecorder(open_run()).resume({"step": 0}, healthy=True).step == 2000


def test_only_new_points_are_copied_small_segments_are_merged_and_a_deleted_run_leaves_none(
    copier, new_service, open_run
):
    run = open_run()
    for start in range(0, 400, 10):
        log(run, range(start, start + 10))
        copier.copy()
    found = [segments.Segment.unpack(path.read_bytes()) for path in copier.segments()]
    assert sum(len(points) for each in found for name, _, points in each.series if name) == 16 * (400 + 320)
    copier.collect()
    copier.copy()
    assert len(copier.segments()) == 9
    before, heir = history(run.name), recovered(copier.service, new_service)
    assert history(run.name) == before
    heir.request("DELETE", f"/v1/projects/{copier.project}/runs/run")
    heir.cli("admin", "gc")
    assert copier.segments() == []


def test_points_that_arrive_during_a_copy_go_with_the_next(copier, new_service, open_run, monkeypatch):
    run, put = open_run(), copier.replica.store.put
    log(run, [1, 2])
    with monkeypatch.context() as patched:
        patched.setattr(copier.replica.store, "put", lambda *given: (put(*given), log(run, [1], 9.0)))
        copier.copy()
    copier.copy()
    recovered(copier.service, new_service)
    assert [record.loss for record in history(run.name)[0]] == [9, 1]


def test_scrub_has_a_lost_segment_copied_again_and_recovery_names_a_damaged_one(
    copier, new_service, open_run
):
    log(run := open_run(), [1, 2])
    copier.copy()
    (first,) = copier.segments()
    first.write_bytes(b"not a segment")
    copier.service.cli("admin", "scrub")
    copier.service.stop()  # which copies what is left
    heir = recovered(copier.service, new_service)
    assert (len(history(run.name)[0]), [key[-24:] for key in heir.report["damaged_records"]]) == (
        2,
        [first.name],
    )


def test_a_run_whose_blocks_keep_changing_is_swept_once_in_a_round(copier, open_run, monkeypatch):
    monkeypatch.setattr(copies, "_BLOCKS_AT_A_TIME", 1)
    run, put, steps = open_run(), copier.replica.store.put, itertools.count(1)
    log(run, [0])
    monkeypatch.setattr(copier.replica.store, "put", lambda *given: (put(*given), log(run, [next(steps)])))
    copier.copy()
    names = [
        name for path in copier.segments() for name, _, _ in segments.Segment.unpack(path.read_bytes()).series
    ]
    assert names == ["", "acc"]


def test_a_backup_that_lacks_only_telemetry_gets_that_back(copier, open_run):
    log(run := open_run(), [1, 2])
    run.finish()
    service, database = copier.service, copier.service.folder / "data/milepost.db"
    service.stop()
    copier.close()
    backup = database.read_bytes()
    service.start().request(
        "POST", f"/v1/projects/{copier.project}/runs/run/messages", json=[{"text": "later"}]
    )
    service.stop()
    database.write_bytes(backup)
    assert [json.loads(service.cli("admin", "recover", "--json").stdout)["needed"] for _ in range(2)] == [
        True,
        False,
    ]
    service.start()
    assert [message.text for message in history(run.name)[3]] == ["up to 2", "later"]
