import itertools
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from milepost import (
    CheckpointNotFound,
    InvalidRequest,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
    StepRecord,
)
from milepost._client.routes import RunClient
from milepost._integration import RunHandle
from milepost._queue.disk import Disk
from milepost._session import sync as spools
from milepost._session.offline import replay
from milepost.cli.remote import connect
from tests.offline.jobs import marks, state_at, steps, sync, train
from tests.rig.process import ROOT


@pytest.fixture
def stored(open_run):
    return lambda name="run": RemoteCheckpointRecorder(open_run(name, mode="read"))


@pytest.fixture
def elsewhere(open_run, monkeypatch, tmp_path):
    """Opens the run online, on another machine."""

    def open_it(**options):
        with monkeypatch.context() as patch:
            patch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "elsewhere"))
            return RemoteCheckpointRecorder(open_run(**options))

    return open_it


def copy(tmp_path, name):
    return shutil.copytree(tmp_path / "cache", tmp_path / name, dirs_exist_ok=True)


def requeued_twice(offline):
    for mark, last in ((1, 5), (2, 7), (3, 10)):
        train(recorder := offline(), last, mark=mark)
        recorder.run.log_info(f"job {mark}")
        recorder.run.finish()


def check_requeued_twice(recorder):
    entries = [(each.version, each.step, each.attempt) for each in recorder.entries(superseded=True)]
    assert entries == [(1, 2, 1), (2, 4, 1), (3, 6, 2), (4, 8, 3), (5, 10, 3)]
    assert marks(recorder.run) == [1] * 4 + [2] * 2 + [3] * 4
    assert (recorder.run.info().state, recorder.run.info().attempt) == ("finished", 3)
    assert [each.text for each in recorder.run.messages()] == ["job 1", "job 2", "job 3"]


def test_a_job_killed_again_and_again_arrives_from_another_machine(
    service, project, offline, stored, tmp_path, monkeypatch
):
    env = {"MILEPOST_MODE": "offline", "MILEPOST_CACHE_DIR": str(tmp_path / "cache")}
    for mark, last in ((1, 5), (2, 9)):
        command = [sys.executable, "-m", "tests.offline.jobs", f"{project}/run", str(last), str(mark)]
        assert subprocess.run(command, env=env, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    recorder = offline()
    assert train(recorder, 12, mark=3) == 8
    recorder.run.fail("out of ideas")
    assert len(list(tmp_path.glob("cache/spool/**/saves/*"))) == 2

    shutil.move(tmp_path / "cache/spool", tmp_path / "carried")
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "login"))
    assert json.loads(sync("--from", tmp_path / "carried", "--list", "--json"))[0]["saves"] == 2
    assert "Sent all, with 2 save" in sync("--from", tmp_path / "carried")
    assert "empty" in sync("--from", tmp_path / "carried")
    run = (recorder := stored()).run
    assert steps(recorder, superseded=True) == [10, 12]
    assert np.array_equal(recorder.load(device="numpy")["w"], state_at(12)["w"])
    assert marks(run) == list(run.metrics()["mark"].values()) == [1] * 4 + [2] * 4 + [3] * 4
    assert len(run.steps(attempt=1)) == 5
    info = run.info()
    assert (info.state, info.reason, info.attempt) == ("failed", "out of ideas", 3)
    assert (info.config, info.retention) == ({"lr": 0.1}, Retention(keep_last=2))


def test_two_copies_add_nothing_twice_one_after_the_other_or_at_once(any_database, offline, stored, tmp_path):
    requeued_twice(offline)
    disks = [Disk(copy(tmp_path, name), 1 << 30) for name in "ab"]
    with ThreadPoolExecutor() as pool:
        errors = pool.map(lambda disk: list(spools.send_offline(connect(), disk, None, None)), disks)
        assert list(errors) == [[], []]
    sync()
    check_requeued_twice(stored())


@pytest.mark.parametrize("keeps_receipts", [False, True])
def test_a_sync_cut_off_after_any_write_goes_on(service, offline, stored, monkeypatch, keeps_receipts):
    requeued_twice(offline)
    real = RunClient._request

    def request(self, method, path, *body, **query):
        reply = real(self, method, path, *body, **query)
        if path.endswith(("commit", "attempts", "steps")) and method == "POST" and not next(left):
            raise ServiceUnavailable("the answer was lost")
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(RunClient, "_request", request)
        if not keeps_receipts:
            patch.setattr(replay.Receipts, "store", lambda *_: None)
        for count in itertools.count():
            left = itertools.count(count // 2, -1)
            if not list(spools.send_offline(connect(), Disk.configured(), None, None)):
                break
    check_requeued_twice(stored())


def test_a_job_is_sent_while_it_runs_and_resumes_after_that(service, offline, stored, tmp_path):
    train(job := offline(), 6)
    job.tag(1, "first")
    sync()
    assert (steps(stored()), stored().run.info().state) == ([2, 4, 6], "running")
    assert all(entry.is_stored() for entry in job.entries())
    assert len(list(tmp_path.glob("cache/spool/**/saves/*"))) == 2
    with pytest.raises(CheckpointNotFound, match="has been sent"):
        job.load(step=4)

    job.tag(3, "first", move=True)
    job.update(3, metrics={"acc": 1})
    job.delete(2)
    job.run.finish()
    sync()
    assert [(each.step, each.tags, each.metrics) for each in stored().entries()] == [
        (2, [], {}),
        (6, ["first"], {"acc": 1}),
    ]
    assert train(offline(), 8, mark=2) == 6
    sync()
    assert (steps(stored()), marks(stored().run)) == ([2, 6, 8], [1] * 6 + [2] * 2)


def test_a_copy_is_refreshed_and_sent_again(service, offline, stored, tmp_path):
    for last in (4, 8):
        train(offline(), last)
        sync("--from", copy(tmp_path, "copy"))
    assert steps(stored(), superseded=True) == [2, 4, 6, 8]


def _saves(other):
    other.record(state_at(50), step=50)


def _resumes(other):
    other.resume(state_at(0))


def _rewinds(other):
    other.run.rewind(None)


def _logs(other):
    other.run.log_step(StepRecord(3, 9.0))


@pytest.mark.parametrize(
    ("was_sent", "move"),
    [(False, _saves), (False, _logs), (True, _saves), (True, _resumes), (True, _rewinds), (True, _logs)],
)
def test_a_run_that_moved_on_is_left_alone(service, project, offline, elsewhere, stored, was_sent, move):
    train(job := offline(config={"by": "offline"}), 2)
    if was_sent:
        sync()
    move(other := elsewhere(config={"by": "online"}))
    if move is not _resumes:
        other.run.finish()
    train(job, 6)
    job.run.fail("no matter")

    def seen():
        info = (recorder := stored()).run.info()
        return recorder.entries(superseded=True), recorder.run.steps(), info.state, info.attempt, info.config

    before, said = seen(), sync(exits=1)
    assert "has moved on" in said and f"--as {project}/run-offline" in said
    sync("--run", f"{project}/run", "--as", f"{project}/run-offline")
    assert seen() == before
    assert (steps(stored("run-offline")), marks(stored("run-offline").run)) == ([2, 4, 6], [1] * 6)
    train(offline(), 8)
    sync()
    assert (steps(stored("run-offline"))[-1], seen()) == (8, before)


def test_a_job_that_resumed_and_wrote_nothing_gives_the_run_back(service, offline, elsewhere, stored):
    train(job := offline(), 2)
    sync()
    _resumes(evaluator := elsewhere())
    evaluator.run.finish()
    train(job, 4)
    sync()
    assert (steps(stored()), marks(stored().run)) == ([2, 4], [1] * 4)


def test_a_save_between_the_check_and_the_commit_stays_the_latest(
    any_database, offline, elsewhere, stored, monkeypatch
):
    train(offline(), 2)
    real = replay._GuardedSave._commit

    def commit(*arguments):
        _saves(elsewhere())
        return real(*arguments)

    monkeypatch.setattr(replay._GuardedSave, "_commit", commit)
    assert "has moved on" in sync(exits=1)
    assert steps(stored(), superseded=True) == [50]


def test_a_live_job_keeps_even_an_empty_run(service, offline, elsewhere, stored):
    train(offline(), 2)
    other = elsewhere()
    assert "another job holds it" in sync(exits=1)
    other.run.finish()
    sync()
    assert steps(stored()) == [2]


def test_a_deleted_run_is_not_made_again_unasked(service, project, offline, stored):
    train(job := offline(), 4)
    sync()
    stored()._client.delete(force=True)
    train(job, 6)
    assert "is not at" in sync(exits=1)
    sync("--run", f"{project}/run", "--as", f"{project}/run")
    assert steps(stored()) == [4, 6]


@pytest.mark.parametrize(("step", "exits"), [(3, 0), (2, 1)])
def test_offline_saves_may_follow_online_ones_but_not_repeat_them(recorder, offline, step, exits):
    train(recorder, 2)
    recorder.run.finish()
    assert offline().record(state_at(step), step=step).version == 2
    sync(exits=exits)
    assert steps(recorder) == [2, 3][: 2 - exits]


def test_an_online_job_goes_on_from_the_offline_spool(service, offline, open_run):
    train(offline(), 5)
    online = RemoteCheckpointRecorder(open_run())
    assert train(online, 8, mark=2) == 4
    online.run.finish()
    assert (marks(online.run), online.run.info().state) == ([1] * 4 + [2] * 4, "finished")
    with pytest.raises(ServiceUnavailable, match="up to version 4"):
        train(offline(), 10)


def test_an_online_job_says_what_it_cannot_send(service, project, offline, elsewhere, open_run, caplog):
    train(offline(), 2)
    _saves(elsewhere())
    open_run()
    assert "goes on without what" in caplog.text
    assert "empty" in sync("--discard", f"{project}/run", "--yes")


def test_a_damaged_save_holds_up_no_other_and_never_becomes_the_latest(service, offline, stored, tmp_path):
    train(job := offline(), 2)
    chunk = max(tmp_path.glob("cache/spool/**/saves/*/" + "?" * 64), key=lambda path: path.stat().st_size)
    job.record(state_at(4), step=4)
    sound = chunk.read_bytes()
    chunk.write_bytes(sound[:-9] + bytes(9))
    assert "at step 2 is not sent" in sync(exits=1)
    chunk.write_bytes(sound)
    sync()
    assert (steps(stored()), steps(stored(), superseded=True)) == ([4], [4, 2])


def test_files_and_forks_arrive_whole_and_as_differences(recorder, project, open_run, stored, tmp_path):
    recorder.record(state_at(1), step=1)
    fork = RemoteCheckpointRecorder(open_run("fork", mode="offline", parent=f"{project}/run@1"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("{}")
    weights = state_at(1, 3_000_000)
    for step in (2, 3):
        weights["w"][::100] += 1
        np.savez(tmp_path / "out/weights.npz", **weights)
        fork.record_files(tmp_path / "out", step=step)
    sync()
    entry = stored("fork").load_files(tmp_path / "back")
    assert (tmp_path / "back/weights.npz").read_bytes() == (tmp_path / "out/weights.npz").read_bytes()
    assert entry.is_delta() and entry.stored_bytes < entry.full_bytes / 5
    assert stored("fork").run.info().parent == f"{project}/run@1"


def test_ranks_save_and_resume_together_in_a_shared_spool(service, new_job, stored, monkeypatch, tmp_path):
    monkeypatch.setenv("MILEPOST_MODE", "offline")

    def work(rank, recorder):
        entry = recorder.resume(state := {"own": np.zeros(3), **state_at(0)})
        step = entry.step if entry else 0
        assert state["own"][0] == step * (rank + 1)
        for later in (step + 1, step + 2):
            state = {"own": np.full(3, later * (rank + 1.0)), **state_at(later)}
            RunHandle(recorder).joint_save_later(state, None, {"step": later})
        recorder.run.finish()

    for _ in range(2):
        new_job(service, 3, [tmp_path / "cache"] * 3).all(work)
    sync()
    assert (steps(stored()), stored().run.info().state) == ([1, 2, 3, 4], "finished")

    apart = new_job(service, 2)
    saving = apart.each(lambda _, recorder: RunHandle(recorder).joint_save(state_at(1), None, {}))
    for error in (*apart.each(work), *saving):
        assert isinstance(error, InvalidRequest) and "share one spool" in str(error)

    monkeypatch.delenv("MILEPOST_MODE")
    new_job(service, 3).all(work)
    assert steps(stored())[-1] == 6


def test_a_mistyped_folder_or_run_is_not_called_an_empty_spool(offline, project, tmp_path):
    train(offline(), 2)
    (tmp_path / "typo").mkdir()
    with pytest.raises(InvalidRequest, match="holds no spool"):
        sync("--from", tmp_path / "typo")
    assert f"Nothing of {project}/typo waits" in sync("--run", f"{project}/typo")
