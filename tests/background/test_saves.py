import gc
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from milepost import AuthError, InvalidRequest, RemoteCheckpointRecorder, StepRecord
from milepost._save.queue import SaveQueue
from tests.rig.proxy import Reply
from tests.rig.waiting import eventually

REFUSAL = Reply(
    422, b'{"title": "No", "status": 422, "detail": "it is not wanted", "code": "invalid_request"}'
)


def is_chunk(exchange):
    return exchange.is_chunk


def test_a_save_holds_the_values_at_the_call(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    state = {
        "big": torch.zeros(20_000_000),
        "turned": torch.zeros(30, 20).T,
        "seen": [0],
        "raw": bytearray(5000),
    }
    reached, release = proxy.stall(is_chunk)
    futures, stairs = [], torch.arange(1.0, 11).repeat_interleave(2**21)[:20_000_000]
    for value in (1, 2, 3):
        futures.append(recorder.record_async(state, step=value, metadata={"seen": state["seen"]}))
        state["big"] += stairs
        state["turned"] += 1
        state["seen"].append(value)
        state["raw"][0] = value
        assert reached.wait(30)
    assert not any(future.done() or future.cancel() for future in futures)
    with pytest.raises(TimeoutError, match="step 1"):
        recorder.wait(timeout=0.05)
    release.set()
    recorder.wait()
    for value, future in enumerate(futures):
        entry = future.result(timeout=0)
        loaded = recorder.load(version=entry.version)
        assert (entry.version, entry.tensor_names) == (value + 1, ["big", "turned"])
        assert torch.equal(loaded["big"], value * stairs)
        assert loaded["turned"].eq(value).all()
        assert (loaded["raw"][0], loaded["seen"]) == (value, list(range(value + 1)))
        assert entry.metadata == {"seen": loaded["seen"]}


def test_memory_levels_off_however_slow_the_store(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "60")  # or a busy machine times the stalled request out
    recorder, state = RemoteCheckpointRecorder(open_run()), np.zeros(1_000_000)
    reached, release = proxy.stall(is_chunk)
    futures, held = [], []
    tracemalloc.start()
    try:
        for step in range(30):
            state[0] = step
            futures.append(recorder.record_async(state, step=step))
            assert reached.wait(30)
            if step in (0, 29):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    release.set()
    assert held[-1] - held[0] < state.nbytes / 4
    assert [future.result(60).version for future in futures] == list(range(1, 31))
    assert [recorder.load(step=step)[0] for step in (0, 13, 29)] == [0, 13, 29]
    assert not list(Path(os.environ["MILEPOST_CACHE_DIR"]).rglob("*.save"))


def test_a_blocking_save_commits_after_the_background_saves_before_it(proxy, open_run, monkeypatch):
    recorder = RemoteCheckpointRecorder(open_run())
    _, release = proxy.stall(is_chunk, times=1)
    first = recorder.record_async("first")
    assert not first.done()
    drain = SaveQueue.drain  # the first goes on only once the second is waiting for it
    monkeypatch.setattr(SaveQueue, "drain", lambda *arguments: (release.set(), drain(*arguments)))
    assert (recorder.record("second").version, first.result().version) == (2, 1)


@pytest.mark.parametrize("ending", ["wait", "finish", "with", "record_async"])
def test_the_failure_of_only_the_last_save_is_raised_with_its_cause_and_step(ending, proxy, open_run):
    run = open_run()
    recorder = RemoteCheckpointRecorder(run)
    recorder.record_async(1, step=10).result()
    proxy.fault(lambda exchange: exchange.path.endswith("/commit"), lambda *_: REFUSAL)
    assert isinstance(recorder.record_async(2, step=20).exception(), InvalidRequest)
    endings = {"wait": recorder.wait, "finish": run.finish, "with": lambda: run.__exit__(None, None, None)}
    with pytest.raises(InvalidRequest, match="at step 20 failed: it is not wanted"):
        endings.get(ending, lambda: recorder.record_async(3))()
    assert [entry.step for entry in recorder.entries()] == [10]
    assert run.info().state == ("failed" if ending in ("finish", "with") else "running")


def test_a_revoked_token_is_reported_at_once_and_the_save_is_kept_for_a_better_one(
    service, open_run, project
):
    token = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "write"}).json()
    recorder = RemoteCheckpointRecorder(open_run(token=token["token"]))
    service.request("DELETE", f"/v1/projects/{project}/tokens/{token['id']}")
    assert isinstance(recorder.record_async({"x": 1}, step=7).exception(30), AuthError)
    with pytest.raises(AuthError, match=r"step 7.*revoked.*milepost sync"):
        recorder.run.finish()
    assert RemoteCheckpointRecorder(open_run()).resume({"x": 0}).step == 7


def test_a_checkpoint_is_not_visible_before_the_history_that_leads_to_it(recorder, service, project):
    recorder.run.log_step(StepRecord(1, 1.0))
    recorder.record_async(1, step=1).result()
    assert len(service.request("GET", f"/v1/projects/{project}/runs/run/steps").json()["items"]) == 1


def test_threads_may_share_a_recorder(recorder):
    def work(thread):
        for n in range(5):
            value = 10 * thread + n
            recorder.run.log_step(StepRecord(value, 1.0))
            (recorder.record if n == 2 else recorder.record_async)(np.full(50_000, value), step=value)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    recorder.wait()
    steps = [entry.step for entry in recorder.entries()]
    assert (
        sorted(steps)
        == [record.step for record in recorder.run.steps()]
        == sorted(steps, key=lambda s: s // 10)
    )
    assert len(steps) == 20
    assert all(set(recorder.load(step=step)) == {step} for step in steps)


def test_a_futures_callback_may_use_the_recorder(recorder):
    recorder.record_async(1).add_done_callback(
        lambda done: (recorder.wait(), recorder.tag(done.result().version, "t"))
    )
    recorder.wait()
    assert recorder.latest().tags == ["t"]


def test_a_save_while_the_run_is_closing_is_refused_and_leaves_the_one_in_flight_alone(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    reached, release = proxy.stall(lambda exchange: "/uploads/" in exchange.path, times=1)
    first = recorder.record_async(np.full(9, 1))
    assert reached.wait(30)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(recorder.run.finish)
        eventually(lambda: recorder._connection.session().outbox.saves._closing)
        with pytest.raises(InvalidRequest, match="while the run was closing"):
            recorder.record_async(np.full(9, 2))
        release.set()
        closing.result()
    assert set(recorder.load(version=first.result().version)) == {1}


def test_a_callback_that_exits_does_not_stop_the_sending(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    _, release = proxy.stall(is_chunk, times=1)
    recorder.record_async(1).add_done_callback(sys.exit)
    release.set()
    assert recorder.record_async(2).result(30).version == 2
