"""Links that fall silent, crawl or refuse, and jobs that are stopped meanwhile."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from milepost import InvalidRequest, RemoteCheckpointRecorder, ServiceUnavailable, StepRecord, StopSignal
from milepost._queue import sending
from tests.background.test_outages import leave_a_spool, spooled, train
from tests.background.test_saves import REFUSAL
from tests.rig.proxy import Reply
from tests.rig.waiting import eventually

NOISE = np.random.default_rng(0).integers(0, 256, 1_000_000, np.uint8)


def used_bytes(service, project):
    listed = service.request("GET", "/v1/projects?limit=1000").json()["items"]
    return next(each["used_bytes"] for each in listed if each["name"] == project)


def test_a_save_that_is_retried_through_an_outage_is_charged_once(
    proxy, service, open_run, project, monkeypatch, caplog
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    recorder = RemoteCheckpointRecorder(open_run())
    service.request("PUT", f"/v1/projects/{project}/quota", json={"quota_bytes": 2_500_000})
    refused = proxy.fault(lambda exchange: exchange.is_chunk, lambda *_: Reply(503))
    for _ in range(3):
        with pytest.raises(ServiceUnavailable):
            recorder.record(NOISE)
    assert used_bytes(service, project) == 0
    future = recorder.record_async(NOISE)
    while len(refused) < 8:
        with pytest.raises(ServiceUnavailable):
            recorder.wait()
    assert (used_bytes(service, project) < 1_010_000, len(spooled("*.save"))) == (True, 1)
    proxy.mend()
    assert (future.result(30).version, recorder.record(NOISE[::-1]).version) == (1, 2)
    eventually(lambda: "all that was waiting" in caplog.text)


def test_the_log_does_not_call_a_save_stored_that_was_refused_after_an_outage(
    proxy, open_run, monkeypatch, caplog
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    future = recorder.record_async(1)
    eventually(lambda: spooled("*.save"))
    proxy.fault(lambda exchange: exchange.path.endswith("/commit"), lambda *_: REFUSAL)
    assert isinstance(future.exception(30), InvalidRequest)
    eventually(lambda: "1 save(s) or batch(es) have failed" in caplog.text)
    assert "all that was waiting" not in caplog.text


@pytest.mark.parametrize("how", ["signal", "signal, blocking", "finish", "no sign at all"])
def test_a_save_reaches_the_spool_long_before_a_silent_service_times_out(how, proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "120")
    monkeypatch.setitem(sending._OVERDUE_SECS, "training", (1 if how == "no sign at all" else 1000, 1000))
    recorder = RemoteCheckpointRecorder(open_run())
    _, release = proxy.stall(lambda exchange: True)
    with StopSignal(), ThreadPoolExecutor() as pool:
        if how.startswith("signal"):
            signal.raise_signal(signal.SIGTERM)
        recorder.run.log_step(StepRecord(1, 1.0))
        saving = pool.submit(recorder.record, NOISE) if "blocking" in how else recorder.record_async(NOISE)
        if how == "finish":
            pool.submit(recorder.run.finish)
        try:
            eventually(lambda: spooled("*.save") and spooled("*.log"))
        finally:
            release.set()
        assert saving.result(60).version == 1
    recorder.run.finish()
    assert (np.array_equal(recorder.load(), NOISE), spooled("*.save"), len(recorder.entries())) == (
        True,
        [],
        1,
    )


def test_a_blocking_save_of_a_stopping_job_outlives_its_error_in_the_spool(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    recorder, state = RemoteCheckpointRecorder(open_run()), np.full((900, 300), 7).T
    proxy.fault(lambda exchange: exchange.is_chunk, lambda *_: eventually(lambda: spooled("*.save")) and None)
    with StopSignal():
        signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(ServiceUnavailable):
        recorder.record(state, step=3)
    state[:] = 0
    proxy.mend()
    eventually(lambda: not recorder.run.pending())
    assert set(recorder.load(step=3).flat) == {7}


def test_a_put_that_is_reset_late_is_retried_by_itself(proxy, open_run, caplog, monkeypatch):
    monkeypatch.setattr("milepost_core.engine.window._STRAGGLER_SECS", 60)
    recorder = RemoteCheckpointRecorder(open_run())
    hits = proxy.fault(lambda exchange: exchange.is_chunk, lambda *_: time.sleep(2.2), times=1)
    recorder.record_async(NOISE).result(30)
    paths = [each.path for each in proxy.chunks("PUT")]
    assert (paths.count(hits[0].path), len(paths) - len(set(paths))) == (2, 1)
    assert (sum(each.path.endswith("/urls") for each in proxy.exchanges), caplog.text) == (2, "")


def test_a_resume_waits_for_another_process_while_that_gets_on_with_its_spool(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.3")
    leave_a_spool(proxy, open_run)
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "1.5")
    # Each save then takes longer than the retry budget, as it is opened, sent and committed.
    proxy.fault(
        lambda e: "/uploads/" in e.path or e.is_chunk, lambda _, forward: time.sleep(0.3) or forward()
    )
    _, second = (RemoteCheckpointRecorder(open_run()) for _ in range(2))
    assert second.resume({"w": None}).step == 2


def test_a_resume_gives_up_on_a_process_that_is_not_getting_its_spool_sent(
    proxy, service, open_run, monkeypatch
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.3")
    first = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    train(first, [1])
    eventually(lambda: spooled("*.save"))
    with pytest.raises(ServiceUnavailable, match="not getting it sent"):
        RemoteCheckpointRecorder(open_run(url=service.url)).resume({"w": None})


def test_with_a_full_spool_a_save_waits_for_room_and_not_for_the_backlog(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "2MB")
    recorder, commits = RemoteCheckpointRecorder(open_run(), full_every=1), threading.Semaphore(0)
    proxy.fault(
        lambda e: e.path.endswith("/commit"), lambda _, forward: commits.acquire(timeout=60) and forward()
    )
    futures = [train(recorder, [step]) for step in (1, 2, 3)]  # two in the spool, and one in memory
    with ThreadPoolExecutor() as pool:
        fourth = pool.submit(train, recorder, [4])
        commits.release()
        fourth.result(15)
    assert [future.done() for future in futures] == [True, False, False]
    commits.release(3)
    recorder.wait()
    assert [set(recorder.load(step=step)["w"]) for step in (1, 2, 3, 4)] == [{1}, {2}, {3}, {4}]
