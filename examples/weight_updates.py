"""A learner publishes its weights, and inference workers take them in place, as in reinforcement learning.

With a service running (`make run`), start the learner, and then any number of workers on any machines:

    python examples/weight_updates.py learner
    python examples/weight_updates.py worker
"""

import os
import sys
import time

import torch

from milepost import CheckpointNotFound, ExperimentRun, RemoteCheckpointRecorder, Retention

NAME = os.environ.get("MILEPOST_RUN", "examples/weight-updates")
UPDATES = int(os.environ.get("UPDATES", 30))


def new_policy():
    return torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1024))


def learner():
    policy = new_policy()
    optimizer = torch.optim.SGD(policy.parameters(), lr=1e-4)
    with ExperimentRun(NAME, retention=Retention(keep_last=3)) as run:
        recorder = RemoteCheckpointRecorder(run)
        for step in range(1, UPDATES + 1):
            optimizer.zero_grad()
            policy(torch.randn(32, 64)).square().sum(1).mean().backward()
            optimizer.step()
            # In bf16, a small step leaves most values as they were, and so the difference is small.
            weights = {name: tensor.bfloat16() for name, tensor in policy.state_dict().items()}
            entry = recorder.record(weights, step=step)
            print(
                f"published step {step} in {entry.stored_bytes / entry.full_bytes:.1%} of its size",
                flush=True,
            )
            time.sleep(0.5)  # stands for collecting experience


def worker():
    policy, version = new_policy().bfloat16(), 0
    recorder = RemoteCheckpointRecorder(ExperimentRun(NAME, mode="read"))
    for entry in recorder.follow():
        try:
            recorder.load(version=entry.version, into=policy)
        except CheckpointNotFound:
            continue  # this worker has fallen behind, and retention has deleted that version
        version = entry.version
        print(f"serving step {entry.step}", flush=True)
    print(f"the run has ended at version {version}")


if __name__ == "__main__":
    {"learner": learner, "worker": worker}[sys.argv[1]]()
