"""How long `record_async` holds training up, and how much training slows while the upload runs."""

import operator
import statistics
import tempfile
import time
import warnings

import torch.distributed.checkpoint as dcp

from benchmarks.harness import seconds, serving, table
from benchmarks.workload import Training, tensors_of
from milepost import ExperimentRun, RemoteCheckpointRecorder

ROUNDS = 7


def stalls(training, recorder):
    state = training.state()
    tensors = tensors_of(state)
    buffers = [tensor.clone() for tensor in tensors]
    times = {"copy into existing buffers": [], "record_async": [], "torch's async_save": []}
    copy, ours, theirs = times.values()
    for _ in range(ROUNDS + 1):
        training.step()
        copy.append(seconds(lambda: [to.copy_(tensor) for to, tensor in zip(buffers, tensors, strict=True)]))
        ours.append(seconds(lambda: recorder.record_async(state)))
        recorder.wait()
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            saving = dcp.async_save(state, checkpoint_id=folder, no_dist=True)
            theirs.append(time.perf_counter() - started)
            saving.result()
    report_stalls(times)


def slowdown(training, recorder):
    rounds = []
    for _ in range(3):
        alone = statistics.median(seconds(training.step) for _ in range(5))
        saving, beside = recorder.record_async(training.state()), []
        while not saving.done():
            beside.append(seconds(training.step))
        rounds.append((alone, beside))
    report_slowdown(rounds)


def report_stalls(times):
    """From each way's seconds in each round. The first round stands apart."""
    ours = times["record_async"][1:]
    rows = [
        [name, statistics.median(rest), statistics.median(map(operator.truediv, ours, rest)), first]
        for name, (first, *rest) in times.items()
    ]
    table(["stall", "seconds", "record_async over it", "seconds, first call"], rows)


def report_slowdown(rounds):
    """From each round's seconds for a step alone, and for each step beside the upload."""
    rows = [
        [alone, statistics.mean(beside), sum(beside), sum(beside) - alone * len(beside)]
        for alone, beside in rounds
    ]
    medians = [statistics.median(column) for column in zip(*rows, strict=True)]
    table(["seconds a step, alone", "beside an upload", "until it is done", "training time lost"], [medians])


def main():
    warnings.filterwarnings("ignore", module="torch.distributed")
    training = Training()
    training.step()
    with serving(), ExperimentRun("bench/stall") as run:
        recorder = RemoteCheckpointRecorder(run)
        stalls(training, recorder)
        slowdown(training, recorder)


if __name__ == "__main__":
    main()
