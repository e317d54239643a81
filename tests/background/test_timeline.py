import contextlib
import dataclasses

import numpy as np
import pytest

from milepost import (
    CheckpointNotFound,
    Conflict,
    DeserializeError,
    InvalidRequest,
    RemoteCheckpointRecorder,
    Retention,
    StepRecord,
)
from tests.rig.waiting import eventually
from tests.storage.collector import Collector


def train(recorder, steps, norm, save_at=()):
    for step in steps:
        recorder.run.log_step(StepRecord(step, norm))
        recorder.run.log_metrics(step, {"m": norm})
        if step in save_at:
            recorder.record({"step": step}, step=step, metrics={"loss": -step})


def history(run, **options):
    steps = {record.step: record.grad_norm for record in run.steps(**options)}
    assert steps == run.metrics(**options).get("m", {})
    return steps


def versions(recorder, **options):
    return [entry.version for entry in recorder.entries(**options)]


def test_the_history_ends_where_the_resumed_run_has_got_to(any_database, open_run):
    train(RemoteCheckpointRecorder(first := open_run()), range(1, 16), 1.0, save_at=[10])
    first.flush()
    second, state = RemoteCheckpointRecorder(open_run()), {"step": 0}
    assert (second.resume(state).step, state) == (10, {"step": 10})
    train(second, range(11, 14), 2.0)
    assert history(second.run) == dict.fromkeys(range(1, 11), 1) | dict.fromkeys(range(11, 14), 2)
    assert history(second.run, attempt=1) == dict.fromkeys(range(1, 16), 1)


def test_a_rewind_supersedes_what_followed_and_can_be_undone(any_database, open_run):
    recorder = RemoteCheckpointRecorder(run := open_run(retention=Retention(keep_last=3, metric="loss")))
    train(recorder, range(1, 7), 1.0, save_at=[2, 4, 6])
    recorder.tag(3, "old")
    run.rewind(1)
    assert (recorder.latest().version, recorder.entry(best=True).version) == (1, 1)
    assert (versions(recorder), versions(recorder, superseded=True)) == ([1], [1, 2, 3])
    assert recorder.load(version=3) == {"step": 6}
    assert recorder.load(tag="old") == {"step": 6}
    with pytest.raises(CheckpointNotFound, match="version 3 matches, but is superseded"):
        recorder.load(step=6)
    train(recorder, range(3, 5), 2.0, save_at=[3, 4])
    assert (versions(recorder), recorder.latest().attempt) == ([1, 4, 5], 2)

    run.rewind(2)
    assert (versions(recorder), history(run)) == ([1, 2], dict.fromkeys(range(1, 5), 1))
    run.rewind(4)
    assert (versions(recorder), history(run)) == ([1, 4], {1: 1, 2: 1, 3: 2})
    run.rewind(None)
    assert (recorder.latest(), history(run), len(versions(recorder, superseded=True))) == (None, {}, 5)


def test_a_writer_that_has_been_overtaken_changes_neither_history_nor_state(service, open_run, caplog):
    zombie = RemoteCheckpointRecorder(open_run())
    train(zombie, [1, 2], 1.0, save_at=[2])
    heir = RemoteCheckpointRecorder(open_run())
    heir.resume({"step": 0})
    train(zombie, [3, 4], 1.0, save_at=[4])
    zombie.run.fail("preempted")
    assert (versions(heir), history(heir.run), heir.run.info().state) == ([1], {1: 1, 2: 1}, "running")
    assert "run@2 is superseded" in caplog.text
    train(RemoteCheckpointRecorder(open_run()), [3], 3.0, save_at=[3])  # another writer joins the heir
    assert (versions(heir), history(heir.run)[3]) == ([1, 3], 3)


def test_a_first_start_gives_none_and_a_start_over_supersedes_the_telemetry(service, open_run):
    first = RemoteCheckpointRecorder(open_run())
    assert (first.resume({"step": 0}), first.run.info().attempt) == (None, 1)
    train(first, [1, 2, 3], 1.0)
    first.run.finish()
    second = RemoteCheckpointRecorder(open_run())
    assert second.resume({"step": 0}) is None
    train(second, [1], 2.0)
    assert history(second.run) == {1: 2}


def test_the_other_parts_of_a_save_point_survive_a_resume_by_name(recorder):
    for name, step in [("model", 1), ("optimizer", 1), ("model", 2), ("optimizer", 2), ("extra", 3)]:
        recorder.record({"is": name}, name, step=step)
    assert recorder.resume({"is": None}, name="model").version == 3
    assert (versions(recorder), recorder.entry("optimizer").step) == ([1, 2, 3, 4], 2)


def test_a_checkpoint_without_a_step_cuts_the_history_where_it_was_made(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    train(recorder, [1, 2], 1.0)
    _, release = proxy.stall(lambda exchange: exchange.is_chunk)
    recorder.record_async({"step": 2})
    train(recorder, [3], 1.0)
    recorder.run.flush()
    release.set()
    recorder.resume({"step": 0})
    assert history(recorder.run) == {1: 1, 2: 1}


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int


@pytest.mark.parametrize(
    ("into", "options", "error"),
    [
        ({"w": np.zeros(3)}, {}, DeserializeError),
        ({"w": None}, {"name": "other"}, CheckpointNotFound),
        (Frozen(0), {}, InvalidRequest),
        (None, {}, InvalidRequest),
    ],
)
def test_a_resume_that_fails_starts_no_attempt(into, options, error, recorder):
    recorder.record({"w": np.ones(2), "step": 1})
    with pytest.raises(error):
        recorder.resume(into, **options)
    assert recorder.run.info().attempt == 1


def test_a_fork_starts_from_its_parent_and_then_from_its_own(service, open_run):
    parent = RemoteCheckpointRecorder(open_run())
    train(parent, [1, 2], 1.0, save_at=[1, 2])
    options = {"name": "fork", "parent": f"{parent.run.name}@1"}
    fork = RemoteCheckpointRecorder(open_run(**options))
    assert (fork.resume({"step": 0}).step, fork.entries(), versions(parent)) == (1, [], [1, 2])
    train(fork, [2, 3], 2.0, save_at=[3])
    assert RemoteCheckpointRecorder(open_run(**options)).resume({"step": 0}).step == 3
    with pytest.raises(Conflict, match="new name"):
        open_run("fork", parent=f"{parent.run.name}@2")
    with pytest.raises(CheckpointNotFound):
        open_run("orphan", parent=f"{parent.run.name}@9")


def test_a_fork_keeps_its_parent_until_it_has_saved_and_never_starts_afresh(service, open_run):
    parent = RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1)))
    parent.record({"step": 1}, "generator", step=1)
    parent.record({"step": -1}, "critic", step=1)
    fork = RemoteCheckpointRecorder(open_run("fork", parent=f"{parent.run.name}@latest"))
    for name in ("generator", "critic"):
        parent.record({"step": 2}, name, step=2)
    assert fork.resume({"step": 0}, name="generator").version == 1
    with pytest.raises(Conflict, match="the fork fork"):
        parent.delete(2)
    parent.delete(2, force=True)
    with pytest.raises(CheckpointNotFound):
        fork.resume({"step": 0})


def test_a_run_ends_finished_or_failed_with_the_reason(service, open_run):
    with open_run() as run:
        assert run.info().state == "running"
    assert run.info().state == "finished"
    with pytest.raises(ZeroDivisionError), open_run() as run:
        RemoteCheckpointRecorder(run).resume({})
        print(1 / 0)
    assert (run.info().state, run.info().reason) == ("failed", "ZeroDivisionError: division by zero")
    with open_run() as run:
        RemoteCheckpointRecorder(run).resume({})
        assert run.info().reason is None
        run.fail("out of data")
    assert (run.info().state, run.info().reason) == ("failed", "out of data")


def test_a_job_hears_of_its_cancellation_and_one_that_falls_silent_is_lost(new_service, open_run, project):
    service = new_service()
    path = f"/v1/projects/{project}/runs"
    service.request("PUT", f"{path}/silent")
    with open_run() as run:
        open_run().finish()  # a script that only meant to load
        with contextlib.closing(Collector(service, project)) as collector:
            collector.silence_holders()
        eventually(lambda: run.info().state == "running")
        assert [each["state"] for each in service.request("GET", path).json()["items"]] == ["running", "lost"]
        assert not run.cancelled
        service.request("PATCH", f"{path}/run", json={"state": "cancelled"})
        eventually(lambda: run.cancelled)
    assert (run.cancelled, run.info().state) == (True, "cancelled")


def test_a_resume_brings_back_what_a_dict_within_the_state_has_gained(recorder):
    recorder.record({"best": {"loss": 1.0, "acc": 0.9}, "unwanted": 1})
    state = {"best": {"loss": 9.0}}
    recorder.resume(state)
    assert state == {"best": {"loss": 1.0, "acc": 0.9}}
