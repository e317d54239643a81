"""Costs that should stay flat, or grow in proportion, and the service's memory under many large requests."""

import contextlib
import os
import socket
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import table
from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention
from milepost_core.analysis import points
from milepost_core.protocol.references import Address
from milepost_core.protocol.retention import Candidate, judge
from milepost_server.db.catalog import runs
from milepost_server.db.telemetry import series
from tests.rig.postgres import Postgres
from tests.rig.service import Service
from tests.storage.collector import Collector

QUIET = {"MILEPOST_GC_INTERVAL_SECS": "0", "MILEPOST_TELEMETRY_COPY_SECS": "9999"}


@contextlib.contextmanager
def serving(env=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(Path(folder), QUIET | (env or {}), forked=True) as service,
    ):
        os.environ.update(
            service.client_env(), MILEPOST_CACHE_DIR=f"{folder}/cache", MILEPOST_CACHE_BYTES="0"
        )
        yield service


@contextlib.contextmanager
def watching(service):
    """Gives a dict that gets the wall and the service's CPU seconds, and the growth of its memory in MiB."""
    process, found, over = psutil.Process(service.process.pid), {"MiB": 0}, threading.Event()
    before, cpu, started = process.memory_info().rss, sum(process.cpu_times()[:2]), time.perf_counter()

    def watch():
        while not over.wait(0.01):
            found["MiB"] = max(found["MiB"], (process.memory_info().rss - before) >> 20)

    (thread := threading.Thread(target=watch)).start()
    yield found
    found |= {"wall": time.perf_counter() - started, "cpu": sum(process.cpu_times()[:2]) - cpu}
    over.set()
    thread.join()


def saves_after(count, env):
    """Twenty saves, ranked by a metric that is logged at every step."""
    retention, rng, steps = Retention(2, 1, "score"), np.random.default_rng(0), np.arange(count)
    with serving(env) as service, ExperimentRun("growth/run", retention=retention) as run:
        values = rng.lognormal(0, 0.05, (count, 3)) * (2 + 6 / (1 + steps[:, None] / 1000))
        history = {
            series.STEPS: points.build(points.STEP_ROW, steps, values),
            "score": points.build(points.METRIC_ROW, steps, values[:, 0]),
        }
        with contextlib.closing(Collector(service, None)) as collector:
            database = collector.replica.database
            series.write(database, runs.find(database, Address.parse(run.name)), None, history)
        recorder = RemoteCheckpointRecorder(run)
        for step in range(3):
            recorder.record(step, step=step)
        with watching(service) as found:
            for step in range(count - 20, count):
                recorder.record(step, step=step)
    return found


def logging_cpu(names):
    with serving() as service, ExperimentRun("growth/run") as run:
        values, started = {f"m{n}": 0.5 for n in range(names)}, time.process_time()
        with watching(service) as found:
            for step in range(100):
                run.log_metrics(step, values)
            run.flush()
        return found["cpu"] + time.process_time() - started


def judging_secs(count):
    candidates = [
        Candidate(n + 1, 1, n // count, 0, None, False, False, None, str(n)) for n in range(2 * count)
    ]
    started = time.process_time()
    judge(candidates, Retention(keep_last=1), None, 0)
    return time.process_time() - started


def memory():
    path, weights = (
        "/v1/projects/growth/runs/run/checkpoints",
        np.random.default_rng(0).standard_normal(80 << 20, np.float32),
    )
    with serving() as service, ExperimentRun("growth/run") as run, contextlib.ExitStack() as opened:
        for factor in (1, 2):
            RemoteCheckpointRecorder(run).record(weights * factor)
        with watching(service) as diff:
            assert service.request("GET", f"{path.replace('v1', 'ui')}/1/diff/2?distances=true").status == 200
        service.restart()
        with watching(service) as downloads:
            sockets = [
                opened.enter_context(socket.create_connection(("127.0.0.1", service.port))) for _ in range(48)
            ]
            headers = f"Host: x\r\nAuthorization: Bearer {service.token}"
            for each in sockets:
                each.sendall(f"GET {path}/1/download HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            served = sum(each.recv(12).endswith(b"200") for each in sockets)
        opened.close()
    return [
        ["a diff of a 320 MiB tensor", diff["MiB"]],
        [f"48 open downloads, {served} of them served", downloads["MiB"]],
    ]


def main():
    rows = []
    with Postgres() as postgres:
        for name in ("SQLite", "PostgreSQL"):
            short, long = (
                saves_after(
                    count, {"MILEPOST_DATABASE_URL": postgres.new_database()} if name != "SQLite" else {}
                )
                for count in (50_000, 5_000_000)
            )
            what = f"a save with retention after 5,000,000 steps, over 50,000, on {name}"
            rows += [[f"{what}: {key}", f"{long[key] / short[key]:.2f}"] for key in ("cpu", "wall")]
            rows.append([f"{what}: MiB, and ms a save", f"{long['MiB']}, {long['wall'] * 50:.0f}"])
    rows.append(
        ["1,001 metric names a step, over 1,000: cpu", f"{logging_cpu(1001) / logging_cpu(1000):.2f}"]
    )
    rows.append(
        [
            "retention of 40,000 entries at a step, over 10,000",
            f"{judging_secs(40_000) / judging_secs(10_000):.1f}",
        ]
    )
    table(["cost", "ratio"], rows)
    table(["the service's memory for", "MiB"], memory())


if __name__ == "__main__":
    main()
