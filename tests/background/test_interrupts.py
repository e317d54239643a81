"""Ctrl-C in the middle of `record_async`, in a process that goes on, as a notebook does."""

import threading

import numpy as np
import pytest

from milepost import RemoteCheckpointRecorder
from milepost._save import staging
from milepost._save.task import SaveTask
from milepost_core.engine import workers


def test_a_worker_left_by_an_interrupted_copy_cannot_touch_the_next_save(proxy, open_run, monkeypatch):
    recorder, copy = RemoteCheckpointRecorder(open_run()), staging._copy
    started, go_on, done = threading.Event(), threading.Event(), threading.Event()

    def interrupt(*_):
        assert started.wait(30)
        raise KeyboardInterrupt

    def slow(task):
        started.set()
        go_on.wait(30)
        copy(task)
        done.set()

    monkeypatch.setattr(staging, "_TASK_BYTES", 400_000)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(staging, "_copy", slow)
        patched.setattr(workers, "cores", lambda: 2)
        patched.setattr(workers.Crew, "wait", interrupt)
        recorder.record_async(np.full(100_000, 1))

    _, release = proxy.stall(lambda exchange: "/uploads/" in exchange.path, times=1)
    recorder.record_async(np.full(100_000, 2))
    go_on.set()
    assert done.wait(30)
    release.set()
    recorder.wait()
    assert set(recorder.load()) == {2}


def test_a_save_whose_move_to_the_spool_was_interrupted_keeps_its_own_bytes(proxy, open_run, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    recorder = RemoteCheckpointRecorder(open_run())
    _, release = proxy.stall(lambda exchange: "/uploads/" in exchange.path, times=1)
    recorder.record_async(np.full(100_000, 1))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(SaveTask, "_leave_memory", interrupt)
        recorder.record_async(np.full(100_000, 2))
    recorder.record_async(np.full(100_000, 3))
    release.set()
    recorder.wait()
    assert [set(recorder.load(version=version)) for version in (1, 2)] == [{1}, {3}]
