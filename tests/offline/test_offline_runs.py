import math
import pickle
import shutil

import numpy as np
import pytest

from milepost import (
    CheckpointNotFound,
    Conflict,
    IntegrityError,
    InvalidRequest,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
    SpoolFull,
    StepRecord,
)
from milepost._client import download
from milepost_core.protocol.catalog import Selector
from tests.offline.jobs import marks, state_at, steps, sync, train


def folders(tmp_path):
    return list(tmp_path.glob("cache/spool/offline/*/*/*/saves/*"))


def test_a_script_runs_unchanged_with_no_url_token_or_network(open_run, no_network, monkeypatch, tmp_path):
    monkeypatch.setenv("MILEPOST_MODE", "offline")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("hello")
    with open_run(config={"lr": 0.1}) as run:
        recorder = RemoteCheckpointRecorder(run)
        assert recorder.latest() is None
        train(recorder, 4)
        run.log_info("hi")
        run.log_config({"seed": 1})
        entry = recorder.record_files(tmp_path / "out", "notes", tags=["kept"], metrics={"acc": 0.5})
        assert not entry.is_stored() and not any(each.is_stored() for each in recorder.entries())
        assert recorder.entries()[0].tensor_names == ["w"]
        assert np.array_equal(recorder.load(step=2, device="numpy")["w"], state_at(2)["w"])
        recorder.load_files(tmp_path / "back", best=("acc", "max"))
        assert (tmp_path / "back/notes.txt").read_text() == "hello"
        assert recorder.diff(1, 2) and recorder.update(1, metadata={"a": 1}).metadata == {"a": 1}
        with pytest.raises(Conflict, match="tagged"):
            recorder.delete(entry.version)
        assert (marks(run), run.metrics()["mark"][4], run.messages()[0].text) == ([1] * 4, 1, "hi")
        assert pickle.loads(pickle.dumps(recorder)).latest().version == 3
        for needs_service in (run.stats, run.analyze, lambda: recorder.diff(1, "other/run@1")):
            with pytest.raises(InvalidRequest, match=r"offline, and .* needs the service"):
                needs_service()
        with pytest.raises(InvalidRequest, match="needs the service"):
            list(recorder.follow())
    assert (run.info().state, run.info().config, run.pending().saves) == (
        "finished",
        {"lr": 0.1, "seed": 1},
        3,
    )


def test_the_variable_is_checked_and_leaves_readers_online(recorder, open_run, monkeypatch):
    recorder.record(state_at(1))
    monkeypatch.setenv("MILEPOST_MODE", "offline")
    assert RemoteCheckpointRecorder(open_run(mode="read")).latest().is_stored()
    monkeypatch.setenv("MILEPOST_MODE", "ofline")
    with pytest.raises(InvalidRequest, match="MILEPOST_MODE must be"):
        open_run()


@pytest.mark.parametrize(
    ("rules", "trouble"),
    [
        (Retention(keep_last=1), "nan weights"),
        (Retention(keep_last=1), "nan loss"),
        (Retention(keep_last=1), "nan metric"),
        (Retention(keep_last=2, keep_every_steps=40), None),
        (Retention(keep_last=1, keep_best=2, metric="saved", mode="max"), None),
        (Retention(keep_last=1, keep_best=1, metric="logged"), None),
        (Retention(keep_last=1, keep_within_secs=3600), None),
    ],
)
def test_retention_keeps_what_the_service_would(service, open_run, tmp_path, rules, trouble):
    kept = []
    for mode in ("write", "offline"):
        recorder = RemoteCheckpointRecorder(run := open_run(mode, mode=mode, retention=rules))
        for step in range(10, 70, 10):
            is_bad = step >= 50
            loss = math.nan if is_bad and trouble in ("nan loss", "nan metric") else 1
            if trouble == "nan metric":
                run.log_metrics(step, {"train/loss": loss})
            else:
                run.log_step(StepRecord(step, 1, loss=loss))
            run.log_metrics(step, {"logged": abs(step - 30)})
            state = {"w": np.full(3, math.nan if is_bad and trouble == "nan weights" else step, np.float32)}
            recorder.record(state, "model", step=step, metrics={"saved": -step}, tags=["t"] * (step == 20))
            if step < 60:
                recorder.record(state, "optimizer", step=step)
        kept.append([(entry.step, entry.name) for entry in recorder.entries()])
    assert kept[0] == kept[1]
    assert len(folders(tmp_path)) == len(kept[1])


def test_a_save_that_does_not_fit_deletes_nothing(offline, monkeypatch, tmp_path):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "1MB")
    recorder = offline(retention=Retention(keep_last=1))
    for step in range(8):
        recorder.record(state_at(step, 100_000), step=step)
    recorder.record_async(state_at(8, 400_000), step=8)
    with pytest.raises(SpoolFull, match="MILEPOST_CACHE_BYTES"):
        recorder.wait()
    assert np.array_equal(recorder.load(device="numpy")["w"], state_at(7, 100_000)["w"])
    assert len(folders(tmp_path)) == 1


def test_retention_spares_the_files_of_a_load_under_way(offline, tmp_path):
    recorder = offline(retention=Retention(keep_last=1))
    recorder.record(state_at(1), step=1)
    with download.opened(recorder._client, Selector()):
        recorder.record(state_at(2), step=2)
        assert (steps(recorder), len(folders(tmp_path))) == ([2], 2)
    recorder.record(state_at(3), step=3)
    assert len(folders(tmp_path)) == 1


def test_a_rewind_and_a_second_job_supersede_as_they_do_online(offline):
    train(first := offline(), 6)
    first.run.rewind(1)
    assert (steps(first), len(marks(first.run))) == ([2], 2)
    train(second := offline(), 4, mark=2)
    assert first.record(state_at(8), step=8).superseded
    first._connection.session().heartbeat.beat()
    assert first.run.cancelled and not second.run.cancelled
    assert (steps(second), marks(second.run)) == ([2, 4], [1, 1, 2, 2])


def test_damage_is_an_error_and_never_a_fresh_start(offline, tmp_path):
    train(offline(), 2)
    max(folders(tmp_path)[0].glob("?" * 64), key=lambda path: path.stat().st_size).write_bytes(b"x" * 99)
    with pytest.raises(IntegrityError):
        train(offline(), 4)
    shutil.rmtree(folders(tmp_path)[0])
    with pytest.raises(CheckpointNotFound, match="has left the spool"):
        train(offline(), 4)
    min(tmp_path.glob("cache/spool/**/*.event")).unlink()
    with pytest.raises(IntegrityError, match="is missing"):
        offline()
    for path in [path for path in tmp_path.glob("cache/spool/**/*") if path.is_file()]:
        path.unlink()
    with pytest.raises(ServiceUnavailable, match="moved or deleted"):
        train(offline(), 4)


def test_a_run_that_began_online_is_not_started_afresh(recorder, offline):
    train(recorder, 2)
    recorder.run.finish()
    with pytest.raises(ServiceUnavailable, match="has checkpoints at the service"), offline().run as run:
        with pytest.raises(ServiceUnavailable):
            RemoteCheckpointRecorder(run).latest()
        train(RemoteCheckpointRecorder(run), 4)
    assert "empty" in sync()
    assert recorder.run.info().state == "finished"


def test_a_fork_does_not_start_without_its_parent(offline):
    with pytest.raises(InvalidRequest, match="reading other/run needs the service"):
        train(offline(parent="other/run@3"), 2)
