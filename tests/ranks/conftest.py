"""A job whose ranks are threads, each with a connection, a cache and a proxy of its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from milepost import RemoteCheckpointRecorder
from milepost._distributed import ranks
from tests.storage.conftest import collector, collector_of  # noqa: F401

_own = threading.local()


class ThreadWorld(ranks.World):
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = [copy.deepcopy(each) for each in self._slots]
        self._barrier.wait()
        return values

    def add(self, numbers):
        return np.sum(self.gather([int(each) for each in numbers]), axis=0, dtype=np.int64).tolist()

    def broadcast(self, data, source):
        data[:] = self.gather(data if self.rank == source else None)[source]


class Job:
    def __init__(self, recorders, proxies):
        self.recorders, self.proxies = recorders, proxies

    def each(self, work):
        """`work` gets the rank and its recorder. Returns each rank's result, or its error."""
        size = len(self.recorders)
        slots, barrier = [None] * size, threading.Barrier(size, timeout=60)

        def be_rank(rank):
            _own.world = ThreadWorld(rank, slots, barrier)
            return work(rank, self.recorders[rank])

        with ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(be_rank, rank) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]

    def all(self, work):
        results = self.each(work)
        for error in (each for each in results if isinstance(each, BaseException)):
            raise error
        return results

    def received(self):
        return [sum(each.received_bytes for each in proxy.chunks("GET")) for proxy in self.proxies]


@pytest.fixture
def new_job(new_proxy, open_run, monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "world", lambda: getattr(_own, "world", ranks.World()))
    jobs = []

    def make(service, size, disks=None, **options):
        """With the `disks` of an earlier job, it runs on that one's machines."""
        proxies, recorders = [new_proxy(service.url) for _ in range(size)], []
        disks = disks or [tmp_path / f"job-{len(jobs)}-rank-{rank}" for rank in range(size)]
        for proxy, disk in zip(proxies, disks, strict=True):
            with monkeypatch.context() as patch:
                patch.setenv("MILEPOST_CACHE_DIR", str(disk))
                recorders.append(RemoteCheckpointRecorder(open_run(url=proxy.url), **options))
        jobs.append(job := Job(recorders, proxies))
        job.disks = disks
        return job

    return make
