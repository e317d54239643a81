"""Weight updates in place: one publisher and three followers, each far from the store and the service.

The weights are the reference model's in bf16, and each update moves 1% of the values to a neighbouring one.
The peer writes safetensors through s3torchconnector, and its followers hear of each file at no cost.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time

import blake3
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import in_a_fork, serving, table
from benchmarks.tools import BUCKET, Connector, peers_environment
from benchmarks.workload import MODEL
from milepost import ExperimentRun, RemoteCheckpointRecorder
from tests.rig import s3

FOLLOWERS, CHANGED = 3, 0.01
# Of the raw size, to send a 32-bit index and a value for each change: 3%, and a little for framing.
SPARSE_SHARE = 0.031


class Milepost:
    def __init__(self, mode, full_every):
        run = ExperimentRun(f"updates-{full_every}/run", mode=mode)
        self.recorder = RemoteCheckpointRecorder(run, full_every=full_every)

    def publish(self, weights, number, followers):
        return self.recorder.record(weights, step=number).stored_bytes

    def updates(self, weights, publisher):
        for entry in self.recorder.follow():
            yield self.recorder.load(version=entry.version, into=weights)


class Safetensors:
    def __init__(self, mode, full_every):
        self.store = Connector("updates", mode == "read")

    def publish(self, weights, number, followers):
        with self.store.checkpoint.writer(uri := f"{self.store.uri}/{number % 2}") as writer:
            writer.write(data := safetensors.torch.save(weights))
        for follower in followers:
            follower.send(uri)
        return len(data)

    def updates(self, weights, publisher):
        while True:
            with self.store.checkpoint.reader(publisher.recv()) as reader:
                for name, tensor in safetensors.torch.load(reader.read()).items():
                    weights[name].copy_(tensor)
            yield weights


def digest(weights):
    return [blake3.blake3(tensor.view(torch.uint8).numpy()).digest() for tensor in weights.values()]


def follow(kind, full_every, like, publisher, cache):
    os.environ["MILEPOST_CACHE_DIR"] = cache
    weights = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    publisher.recv()
    tool = kind("read", full_every)
    publisher.send("ready")
    for _ in tool.updates(weights, publisher):
        publisher.send(time.monotonic())
        publisher.recv()  # the others have it too, so checking takes no time from them
        publisher.send(digest(weights))


def ask(followers):
    for follower in followers:
        follower.send("go on")
    return [follower.recv() for follower in followers]


def publish(kind, full_every, weights, updates):
    """The seconds until the last follower has each update, the publisher's part of them, and the bytes."""
    torch.manual_seed(0)
    with contextlib.ExitStack() as running:
        followers, figures = [], []
        for number in range(FOLLOWERS):
            ours, theirs = multiprocessing.Pipe()
            cache = f"{os.environ['MILEPOST_CACHE_DIR']}-{full_every}-{number}"
            process = multiprocessing.get_context("fork").Process(
                target=follow, args=(kind, full_every, weights, theirs, cache)
            )
            process.start()
            running.callback(process.kill)
            followers.append(ours)
        tool = kind("write", full_every)
        ask(followers)
        for number in range(updates + 1):
            for values in (tensor.view(-1).view(torch.int16) for tensor in weights.values()):
                places = (torch.rand(len(values)) < CHANGED).nonzero()[:, 0]
                values[places] += torch.randint(2, places.shape, dtype=torch.int16) * 2 - 1
            started = time.monotonic()
            size = tool.publish(weights, number, followers)
            published = time.monotonic()
            figures.append((max(each.recv() for each in followers) - started, published - started, size))
            if ask(followers) != [digest(weights)] * FOLLOWERS:
                raise SystemExit("a follower has the wrong weights")
    return figures[1:]  # the first gave the followers their starting point


def compare(updates, full_every):
    torch.set_num_threads(1)  # its thread pool would not survive the forks
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    raw = sum(tensor.nbytes for tensor in weights.values())
    tools = {"safetensors through s3torchconnector": (Safetensors, 0)}
    tools |= {f"Milepost, full_every={each}": (Milepost, each) for each in full_every}
    with serving("sqlite-minio", distant=True) as service, s3.client(service.env) as store:
        os.environ.update(peers_environment(service.env), AWS_EC2_METADATA_DISABLED="true")
        store.create_bucket(Bucket=BUCKET)
        found = {name: in_a_fork(publish, *tool, weights, updates) for name, tool in tools.items()}
    rows, peer_secs = [], None
    for name, figures in found.items():
        secs, publishing, sizes = zip(*figures, strict=True)
        peer_secs = peer_secs or statistics.median(secs)
        times = (peer_secs / statistics.median(secs), *map(statistics.median, (secs, publishing)), max(secs))
        shares = (statistics.mean(sizes) / raw, min(sizes) / raw)
        rows.append([name, *(f"{each:.2f}" for each in times), *(f"{each:.1%}" for each in shares)])
    rows.append(["indices and values, not measured", *itertools.repeat("", 4), *[f"{SPARSE_SHARE:.1%}"] * 2])
    headings = ["times as fast", "median s", "of which publishing", "slowest s", "mean bytes", "fewest"]
    table([f"{updates} updates of {raw / 1e6:.0f} MB", *headings], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--full-every", type=int, nargs="+", default=[10])
    options = parser.parse_args()
    compare(options.updates, options.full_every)
