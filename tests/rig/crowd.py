"""Many clients at work on two replicas behind a balancer, while one replica is killed."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.rig import forking
from tests.rig.service import Service, clean_environment
from tests.rig.splice import Balancer

CLIENTS, RUNS = 32, 8

# A client says when it is ready, waits for its input to end, and prints each round. An error ends it.
_CLIENT = """
import json, os, sys, time
import numpy as np
from milepost import ExperimentRun, RemoteCheckpointRecorder, StepRecord

address, number, clients, rounds = sys.argv[1], *map(int, sys.argv[2:])
try:
    run = ExperimentRun(address)
finally:
    os.write(1, b"ready\\n")
with run:
    recorder = RemoteCheckpointRecorder(run)
    sys.stdin.read()
    for step in range(number, rounds * clients, clients):
        weights = np.random.default_rng(step).standard_normal(16384, np.float32)
        run.log_step(StepRecord(step, grad_norm=1.0, loss=1 / (1 + step)))
        started = time.perf_counter()
        version = recorder.record({"w": weights}, step=step).version
        saved = time.perf_counter()
        assert recorder.load(version=version)["w"].tobytes() == weights.tobytes()
        done = [address, version, step, saved - started, time.perf_counter() - saved]
        os.write(1, json.dumps(done).encode() + b"\\n")
"""


@dataclass
class Round:
    """One client has logged a step, saved 64 KiB and loaded them."""

    run: str
    version: int
    step: int
    save_secs: float
    load_secs: float
    ended_at: float


@dataclass
class Outcome:
    """Times are in seconds from when all clients were ready."""

    rounds: list
    killed_at: float
    requests_cut: int
    errors: list
    # Runs whose versions are not 1, 2, 3… with the steps that were acknowledged, or that lack telemetry.
    wrong_runs: list


def work(folder, backend_env, rounds, release=None):
    """The clients share runs, so that they compete for versions. The kill comes about halfway.

    `release` is the folder of another release to run, as both the service and the clients.
    """
    path = {"PYTHONPATH": str(release)} if release else {}
    with contextlib.ExitStack() as stack:
        replicas = [
            Service(folder / name, backend_env | path, forked=True) for name in ("doomed", "survivor")
        ]
        for replica in replicas:
            stack.callback(replica.kill)
        with ThreadPoolExecutor() as pool:
            doomed, survivor = pool.map(Service.start, replicas)
        balancer = stack.enter_context(contextlib.closing(Balancer(doomed.port, survivor.port)))
        env = (
            clean_environment()
            | path
            | {
                "MILEPOST_URL": f"http://127.0.0.1:{balancer.port}",
                "MILEPOST_TOKEN": survivor.token,
                "MILEPOST_CONFIG_DIR": str(folder),
                "MILEPOST_CACHE_DIR": str(folder / "cache"),
                "MILEPOST_CACHE_BYTES": "0",
            }
        )
        # One pipe for all, so that their lines come in the order of events.
        reader, writer = os.pipe()
        lines, clients = stack.enter_context(open(reader)), []
        with open(writer, "w") as shared, open(folder / "errors", "w") as errors:
            for number in range(CLIENTS):
                arguments = [f"crowd/run-{number % RUNS}", *map(str, (number, CLIENTS, rounds))]
                streams = {"stdin": subprocess.PIPE, "stdout": shared, "stderr": errors}
                clients.append(forking.Popen([sys.executable, "-c", _CLIENT, *arguments], env=env, **streams))
                stack.callback(stack.enter_context(clients[-1]).kill)
        list(itertools.islice(lines, CLIENTS))
        started, done, killed_at = time.monotonic(), [], None
        for client in clients:
            client.stdin.close()
        for line in lines:
            done.append(Round(*json.loads(line), time.monotonic() - started))
            if killed_at is None and len(done) >= CLIENTS * (rounds - 1) / 2:
                doomed.kill()
                killed_at = done[-1].ended_at
        failed = [client for client in clients if client.wait()]
        errors = [(folder / "errors").read_text()] * len(failed)
        return Outcome(done, killed_at, len(balancer.cut_short), errors, list(_wrong_runs(survivor, done)))


def _wrong_runs(service, done):
    for run in sorted({each.run for each in done}):
        path = "/v1/projects/{}/runs/{}".format(*run.split("/"))
        entries, records = (
            service.request("GET", f"{path}/{route}?limit=1000").json()["items"]
            for route in ("checkpoints", "steps")
        )
        acknowledged = sorted((each.version, each.step) for each in done if each.run == run)
        if (
            [(entry["version"], entry["step"]) for entry in entries] != acknowledged
            or [version for version, _ in acknowledged] != list(range(1, len(entries) + 1))
            or [record["step"] for record in records] != sorted(step for _, step in acknowledged)
        ):
            yield run
