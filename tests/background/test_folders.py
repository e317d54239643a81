"""Cache folders that are purged, shared between machines, over their quota or not there at all."""

import errno
import fcntl
import os
import pwd
import shutil

import numpy as np
import pytest

from milepost import RemoteCheckpointRecorder, ServiceUnavailable, StepRecord
from milepost._queue import disk
from tests.background.test_outages import assert_all_arrived, spooled, train
from tests.rig.waiting import eventually


@pytest.fixture(autouse=True)
def impatient(isolated, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.3")


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("purged", ["everything", "run.json", "lock"])
def test_what_is_spooled_after_a_purge_is_found(purged, proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    first = train(recorder, [1])
    eventually(lambda: spooled("*.save"))
    proxy.mend()
    first.result(30)
    if purged == "everything":
        shutil.rmtree(os.environ["MILEPOST_CACHE_DIR"])
    else:
        spooled(purged)[0].unlink()
    proxy.go_down()
    train(recorder, [2])
    with pytest.raises(ServiceUnavailable, match="1 save"):
        recorder.run.finish()
    proxy.mend()
    again = RemoteCheckpointRecorder(open_run())
    assert again.resume({"w": None}).step == 2
    assert_all_arrived(again, [1, 2])


def test_another_machine_may_send_a_live_jobs_spool_where_locks_are_local(
    proxy, service, open_run, monkeypatch
):
    monkeypatch.setattr(fcntl, "lockf", lambda *_: None)  # no other process sees this one's locks
    env = {"MILEPOST_CACHE_DIR": os.environ["MILEPOST_CACHE_DIR"]}
    recorder = RemoteCheckpointRecorder(open_run())
    for steps in ([1, 2], [3, 4]):
        proxy.go_down()
        last = train(recorder, steps)
        eventually(lambda: len(spooled("*.save")) == 2)
        assert service.cli("sync", env=env).returncode == 0
        assert spooled("spool/*") == []
        proxy.mend()
        assert last.result(30).step == steps[-1]
    recorder.run.finish()
    assert_all_arrived(recorder, [1, 2, 3, 4])


@pytest.mark.parametrize("cause", ["Not a directory", "No locks", "quota", "no home"])
def test_an_unusable_folder_is_one_warning_and_telemetry_waits_in_memory(
    cause, proxy, open_run, monkeypatch, caplog
):
    if cause == "Not a directory":
        monkeypatch.setenv("MILEPOST_CACHE_DIR", "/dev/null/cache")
    elif cause == "No locks":
        monkeypatch.setattr(fcntl, "lockf", failing(errno.ENOLCK))
    elif cause == "quota":
        monkeypatch.setattr(os, "fsync", failing(errno.EDQUOT))
        monkeypatch.setattr(disk, "_allocate", failing(errno.EDQUOT))
    else:
        for name in (
            "HOME",
            "XDG_CACHE_HOME",
            "XDG_CONFIG_HOME",
            "MILEPOST_CACHE_DIR",
            "MILEPOST_CONFIG_DIR",
        ):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(disk, "_warned", {})
    recorder = RemoteCheckpointRecorder(open_run(), delta_threshold_bytes=0)
    train(recorder, [1]).result()
    (warning,) = caplog.messages
    assert cause in warning and "MILEPOST_CACHE_DIR" in warning

    proxy.go_down()
    recorder.run.log_step(StepRecord(2, 1.0))
    eventually(lambda: recorder.run.pending().problem)
    recorder.run.log_step(StepRecord(3, 1.0))
    assert "waits in memory" in caplog.text
    proxy.mend()
    eventually(lambda: not recorder.run.pending())
    assert [record.step for record in recorder.run.steps()] == [1, 2, 3]


def test_under_a_quota_the_cache_warns_once_and_makes_way_for_the_spool(proxy, open_run, monkeypatch, caplog):
    recorder = RemoteCheckpointRecorder(open_run(), delta_threshold_bytes=0, full_every=2)
    recorder.record(np.arange(100_000))
    monkeypatch.setattr(disk, "_allocate", lambda *_: spooled("chunks/*") and failing(errno.EDQUOT)())
    for name in "ab":
        recorder.record({name: np.full(100_000, ord(name))})
    assert sum("fewer differences" in message for message in caplog.messages) == 1
    proxy.go_down()
    recorder.record_async(1)
    eventually(lambda: spooled("*.save"))
    assert spooled("chunks/*") == []
