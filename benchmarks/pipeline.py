"""What a transfer of the reference workload costs: beside a busy loop, in the service, and stage by stage.

py-spy finds out who holds the GIL. That, and real-time scheduling, need root.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.harness import empty_cache, in_a_fork, measure, serving, table
from benchmarks.workload import saved_state, tensors_of
from milepost import ExperimentRun, RemoteCheckpointRecorder
from milepost._client.upload import Uploader
from milepost._save.cache import Cache
from milepost_core.engine.loader import _Load
from milepost_core.engine.sending import Sender

ROUNDS, SAMPLES_A_SEC = 5, 200
STAGES = {
    "save": {"copy, hash and encode": (Sender, "_code"), "send": (Uploader, "put"), "cache": (Cache, "add")},
    "load": {"fetch": (_Load, "_fetch"), "decode and check": (_Load, "_deliver")},
}
REST = "the rest"


def new_recorder():
    empty_cache()
    return RemoteCheckpointRecorder(ExperimentRun(f"p{secrets.token_hex(4)}/run"))


def spin(stop):
    while not stop.value:
        sum(range(100))


def save_beside(kind, state):
    recorder, stop = new_recorder(), multiprocessing.RawValue("b")
    (busy := kind(target=spin, args=[stop])).start()
    secs = measure(lambda: recorder.record(state)).secs
    stop.value = 1
    busy.join()
    return secs


def busy_loop(state, *_):
    kinds = threading.Thread, multiprocessing.get_context("fork").Process
    rounds = [[in_a_fork(save_beside, kind, state) for kind in kinds] for _ in range(ROUNDS)]
    ratio = statistics.median(thread / process for thread, process in rounds)
    table(
        ["a save beside a busy thread, s", "beside a busy process, s", "ratio"],
        [[*np.median(rounds, 0), ratio]],
    )


def service_cpu(state, gigabytes, service):
    process, costs = psutil.Process(service.process.pid), []
    for _ in range(ROUNDS):
        recorder, before = new_recorder(), sum(process.cpu_times()[:2])
        recorder.record(state)
        costs.append((sum(process.cpu_times()[:2]) - before) / gigabytes)
    recorder, rng, before = new_recorder(), np.random.default_rng(0), len(service.store().sizes())
    recorder.record({f"t{n}": rng.standard_normal(170_000, np.float32) for n in range(300)})
    objects = len(service.store().sizes()) - before
    table(
        ["service's CPU s a GB", "objects for 300 tensors of 680 KB"], [[statistics.median(costs), objects]]
    )


@contextlib.contextmanager
def watching(stages):
    """Gives each stage's CPU seconds and its seconds with the GIL, which are complete after the block."""
    cpu, gil = collections.Counter(), collections.Counter()

    def timed(stage, method):
        def call(*arguments):
            started = time.thread_time()
            result = method(*arguments)
            cpu.update({stage: time.thread_time() - started})
            return result

        return call

    with contextlib.ExitStack() as stack:
        for stage, (owner, name) in stages.items():
            stack.enter_context(mock.patch.object(owner, name, timed(stage, getattr(owner, name))))
        samples = Path(stack.enter_context(tempfile.TemporaryDirectory()), "samples")
        options = f"record --gil --nonblocking --format=raw --rate={SAMPLES_A_SEC} --pid={os.getpid()} -o"
        command = [
            "taskset",
            "--cpu-list",
            "1",
            Path(sys.executable).with_name("py-spy"),
            *options.split(),
            samples,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
            spy.stdout.readline()
            # A thread that was preempted while it had the GIL would count as holding it.
            os.sched_setaffinity(0, [0])
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
            started = time.process_time()
            yield cpu, gil
            cpu[REST] = time.process_time() - started - cpu.total()
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            spy.send_signal(signal.SIGINT)
            spy.communicate()
        for frames, _, count in (line.rpartition(" ") for line in samples.read_text().splitlines()):
            own = (stage for stage, (owner, name) in stages.items() if f"{owner.__name__}.{name} (" in frames)
            gil[next(own, REST)] += int(count) / SAMPLES_A_SEC


def by_stage(state, gigabytes, _):
    recorders = [new_recorder() for _ in range(ROUNDS)]
    actions = {
        "save": lambda recorder: recorder.record(state),
        "load": lambda recorder: RemoteCheckpointRecorder(
            ExperimentRun(recorder.run.name, mode="read")
        ).load(),
    }
    for task, stages in STAGES.items():
        with watching(stages) as (cpu, gil):
            for recorder in recorders:
                empty_cache()
                actions[task](recorder)
        rows = [
            [stage, *(each[stage] / ROUNDS / gigabytes for each in (cpu, gil))] for stage in [*stages, REST]
        ]
        rows.append(["in all", *np.sum([row[1:] for row in rows], 0)])
        table([task, "CPU s a GB", "s with the GIL"], rows)


PARTS = {part.__name__: part for part in (busy_loop, service_cpu, by_stage)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--tls", action="store_true", help="have the store speak TLS")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    ROUNDS = options.rounds
    torch.set_num_threads(1)  # its thread pool would not survive the forks
    workload = saved_state(100)
    for name in [options.only] if options.only else PARTS:
        with serving("sqlite-minio", tls=options.tls) as running:
            in_a_fork(PARTS[name], workload, sum(each.nbytes for each in tensors_of(workload)) / 1e9, running)
