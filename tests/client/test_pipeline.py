"""How many requests a transfer keeps in flight, and what it does when the store is slow or busy."""

import contextlib
import gc
import os
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from milepost import InvalidRequest, RemoteCheckpointRecorder
from milepost_core.engine import chunking, window, workers
from milepost_core.engine.window import Window
from tests.rig.proxy import Reply
from tests.rig.waiting import eventually


def noise(count, size=300_000, seed=0):
    rng = np.random.default_rng(seed)
    return {f"t{n}": rng.standard_normal(size // 4, np.float32) for n in range(count)}


def assert_loads(recorder, state):
    loaded = recorder.load()
    assert loaded.keys() == state.keys()
    assert all(np.array_equal(loaded[name], state[name]) for name in state)


@pytest.fixture
def ungrouped(monkeypatch):
    """Each tensor of `noise` is an object of its own, and every load fetches them all."""
    monkeypatch.setattr(chunking, "SMALL_BYTES", chunking.TINY_BYTES)
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")


class Crowd:
    """Holds each request for a while, and counts those that are held at once."""

    def __init__(self, secs):
        self.secs, self.now, self.seen, self._lock = secs, 0, [], threading.Lock()

    @contextlib.contextmanager
    def joined(self):
        with self._lock:
            self.now += 1
            self.seen.append(now := self.now)
        time.sleep(self.secs)
        yield now
        with self._lock:
            self.now -= 1

    def __call__(self, exchange, forward):
        with self.joined():
            return forward()


def most_in_flight(secs_for, requests, busy_above=1000):
    """Runs requests through a window. `secs_for` gets the number that are in flight."""
    crowd = Crowd(0)

    def send(attempt):
        with crowd.joined() as now:
            attempt.met_busy_store = attempt.has_failed = now > busy_above
            time.sleep(secs_for(now))

    with workers.Crew() as crew:
        flying = Window(crew)
        for _ in range(requests):
            flying.add(1000, send, lambda *_: None)
        while flying:
            flying.tend()
            crew.wait(0.01)
    return crowd.seen


def test_the_window_widens_to_128_while_each_request_keeps_its_speed():
    assert max(most_in_flight(lambda _: 0.5, 500)) == 128


def test_the_window_stays_narrow_on_a_link_that_is_full():
    assert max(most_in_flight(lambda now: 0.01 * max(now, 16), 200)) < 64


def test_the_window_backs_off_when_the_store_says_so():
    assert np.median(most_in_flight(lambda _: 0.05, 150, busy_above=5)[50:]) <= 6


def test_a_save_and_a_load_keep_many_requests_in_flight(proxy, open_run, ungrouped):
    recorder, state = RemoteCheckpointRecorder(open_run()), noise(60)
    for transfer in (lambda: recorder.record(state), lambda: assert_loads(recorder, state)):
        proxy.fault(lambda exchange: exchange.is_chunk, crowd := Crowd(1))
        transfer()
        assert max(crowd.seen) >= 16
    assert sum("/urls" in exchange.path for exchange in proxy.exchanges) < 20


def test_a_store_that_takes_four_requests_at_a_time_gets_and_gives_all(proxy, open_run, ungrouped):
    recorder, state, crowd = RemoteCheckpointRecorder(open_run()), noise(60), Crowd(0.02)

    def throttle(exchange, forward):
        with crowd.joined() as now:
            return Reply(503, b"<Error><Code>SlowDown</Code></Error>") if now > 4 else forward()

    proxy.fault(lambda exchange: exchange.is_chunk, throttle)
    recorder.record(state)
    assert_loads(recorder, state)
    assert 503 in [exchange.status for exchange in proxy.exchanges]


def test_a_straggler_is_sent_again_and_is_not_waited_for(proxy, open_run, ungrouped, monkeypatch):
    monkeypatch.setattr(window, "_STRAGGLER_SECS", 0.5)
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "600")
    recorder, state = RemoteCheckpointRecorder(open_run()), noise(10)
    for method, transfer in [
        ("PUT", lambda: recorder.record(state)),
        ("GET", lambda: assert_loads(recorder, state)),
    ]:
        _, release = proxy.stall(
            lambda e, method=method: e.is_chunk and len(proxy.chunks(method)) >= 3, times=1
        )
        transfer()
        assert None in [exchange.status for exchange in proxy.chunks(method)]
        release.set()
    assert_loads(recorder, state)


def test_the_budget_bounds_the_bytes_in_flight(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_BUFFER_BYTES", str(64 << 20))
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    recorder, state = RemoteCheckpointRecorder(open_run()), noise(1, 96 << 20)
    proxy.fault(lambda exchange: exchange.is_chunk, crowd := Crowd(0.3))
    recorder.record(state)
    assert_loads(recorder, state)
    assert 1 < max(crowd.seen) <= 6


def test_a_transfer_leaves_no_memory_to_the_collector_of_cycles(service, open_run, ungrouped, request):
    recorder, state = RemoteCheckpointRecorder(open_run()), noise(40)
    recorder.record(state)
    assert_loads(recorder, state)
    gc.disable()
    tracemalloc.start()
    request.addfinalizer(gc.enable)
    request.addfinalizer(tracemalloc.stop)
    state = noise(40, seed=1)
    recorder.record(state)
    assert_loads(recorder, state)
    del state
    eventually(lambda: tracemalloc.get_traced_memory()[0] < 3 << 20)


@pytest.mark.parametrize(("name", "value"), [("MILEPOST_BUFFER_BYTES", "1000"), ("MILEPOST_CODEC", "fast")])
def test_a_setting_that_cannot_be_used_is_named(service, open_run, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidRequest, match=name):
        RemoteCheckpointRecorder(open_run()).record(noise(1))


def test_ranks_share_the_cores_of_their_machine(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(Path, "read_text", lambda _: "max 100000")
    assert workers.cores() == 64
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert workers.cores() == 8
    monkeypatch.setattr(Path, "read_text", lambda _: "1600000 100000")
    assert workers.cores() == 2


def test_many_small_tensors_share_objects_and_still_give_small_deltas(proxy, open_run):
    recorder, state = RemoteCheckpointRecorder(open_run()), noise(300, 680_000)
    recorder.record(state)
    assert len(proxy.chunks("PUT")) <= 50
    state["t7"][0] += 1
    assert recorder.record(state).stored_bytes < 100_000
    assert_loads(recorder, state)


@pytest.mark.parametrize("moves_little", [False, True])
def test_moments_are_cached_only_once_a_difference_has_paid(recorder, moves_little):
    def state(n):
        moments = noise(24, 4 << 20, 0 if moves_little else n)
        return {name: {"exp_avg": values + n * 1e-7} for name, values in moments.items()}

    counts = []
    for n in range(3):
        entry = recorder.record(state(n))
        counts.append(len(list(Path(os.environ["MILEPOST_CACHE_DIR"], "chunks").iterdir())))
    assert counts[:2] == [8, 8]
    assert (entry.stored_bytes < 0.7 * entry.full_bytes) == moves_little
