"""Llama-70B with Adam's moments, saved by 64 and by 1,024 simulated ranks, on PostgreSQL and MinIO.

The ranks run one after another, through the real planner and save driver. Payloads and chunks are both 1,024
times smaller than life, so a save has its real number of objects. Planning is timed on DTensors of full size.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
import psutil

from benchmarks.harness import in_a_fork, measure, memory, seconds, serving, table
from milepost import ExperimentRun, RemoteCheckpointRecorder
from milepost._client import download
from milepost._distributed.ranks import World
from milepost._save.saver import ClientSave
from milepost._state.backends.live import SplitArray
from milepost._state.backends.numpy import NumpyArray
from milepost._state.restore.plan import Restore
from milepost_core.engine import chunking, deltas, loader
from milepost_core.engine.buffers import Scratch
from milepost_core.engine.reader import ChunkCache, ManifestReader
from milepost_core.protocol.catalog import Selector

SCALE, WIDTH, HIDDEN, KEYS, VOCABULARY = 1024, 8192, 28672, 1024, 128256
LAYER = {
    **{f"self_attn.{name}_proj": (KEYS if name in "kv" else WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}


class Simulated(World):
    """It answers each sum as a world whose ranks all agree would. The service still checks that they do."""

    def __init__(self, rank, size):
        self.rank, self.size, self._calls = rank, size, 0

    def add(self, numbers):
        if len(numbers) == 1:
            return [0]
        self._calls += 1
        return [numbers[0] * self.size, 0, 0, 0, self.size] if self._calls % 2 else [0] * len(numbers)


def state_of(layers, tensor):
    """`tensor` makes one from its number and its shape."""
    shapes = {"embed_tokens": (VOCABULARY, WIDTH)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    shapes |= {"norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    made = [[tensor(3 * at + kind, shape) for kind in range(3)] for at, shape in enumerate(shapes.values())]
    moments = {at: {"exp_avg": each[1], "exp_avg_sq": each[2]} for at, each in enumerate(made)}
    weights = {f"{name}.weight": each[0] for name, each in zip(shapes, made, strict=True)}
    return {"model": weights, "optimizer": {"state": moments}}


def rows_of(shape, rank, size):
    return range(shape[0])[(each := -(-shape[0] // size)) * rank : each * (rank + 1)]


def values(number, rows, row_shape):
    """No two chunks are alike, and each element can be computed from its place."""
    columns = int(np.prod(row_shape))
    places = np.arange(rows.start * columns, (rows.start + len(rows)) * columns, dtype=np.uint64)
    mixed = (places + np.uint64(number << 32)) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed >> np.uint64(40)) / 2**24).astype(np.float32).reshape(len(rows), *row_shape)


def small_state(layers, rank, size, blank=False):
    def tensor(number, shape):
        shape = (shape[0], *(length // SCALE for length in shape[1:]))
        own = values(number, rows := rows_of(shape, rank, size), shape[1:])
        local = NumpyArray(np.zeros_like(own) if blank else own)
        return SplitArray(local, shape, [((rows.start, *[0] * (len(shape) - 1)), local)])

    return state_of(layers, tensor)


def plan_at_full_size(layers, size):
    """The seconds of planning from the second save on, the first's memory, and how many chunks it cuts."""
    import torch
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (size,))

    def tensor(number, shape):
        local = torch.zeros(1).expand(len(rows_of(shape, 0, size)), *shape[1:])  # it takes no memory
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    state, world = state_of(layers, tensor), Simulated(0, size)
    with ExperimentRun(f"ranks/planning-{size}") as run:
        recorder, plans = RemoteCheckpointRecorder(run), []

        def waited_for():
            return recorder._part(world, state, None, {})[1]

        def all_planning():
            plans.append(deltas.plan(waited_for(), [], deltas.Policy(), ChunkCache()))

        mib = measure(all_planning).mib
        return [seconds(waited_for) for _ in range(15)], mib, len(plans[0].cuts)


def send_parts(layers, numbers, size):
    for name in ("CHUNK_BYTES", "TINY_BYTES", "SMALL_BYTES", "_MEAN_GROUP_BYTES"):
        setattr(chunking, name, getattr(chunking, name) // SCALE)
    with ExperimentRun(f"ranks-{size}/run") as run:
        recorder, connection = RemoteCheckpointRecorder(run, full_every=1), run._connection
        for rank in numbers:
            connection.saver._baselines = []
            request, part = recorder._part(Simulated(rank, size), small_state(layers, rank, size), None, {})
            ClientSave(connection.client, connection.saver, request).save(part)


def resume(client, layers, rank, size):
    """Load one rank's shards and check them. Returns the bytes of the parts that it has read."""
    sizes, into = [], small_state(layers, rank, size, blank=True)
    with download.opened(client, Selector()) as found:
        root = client.take_lease(Selector()).manifest
        view = ManifestReader(found.source, sizes.append).view(root, (rank, size))
        restore = Restore(view.outline.tree, view.outline.tensors, into=into)
        manifest = view.locate(restore.shard_sinks)
        loader.read(
            manifest, loader.into_boxes(manifest, restore.shard_sinks), found.source, ChunkCache(), Scratch()
        )
    for name, expected in small_state(layers, rank, size)["model"].items():
        for (_, own), (_, loaded) in zip(expected.shards, into["model"][name].shards, strict=True):
            assert np.array_equal(own.value, loaded.value)
    return sum(sizes[1:])


def save_and_resume(layers, size):
    with serving("postgres-minio", MILEPOST_LOG_LEVEL="warning") as service:
        os.environ["MILEPOST_CACHE_BYTES"] = "0"
        process = psutil.Process(service.process.pid)
        before, idle = sum(process.cpu_times()[:2]), memory("VmRSS", process.pid)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.starmap(send_parts, [(layers, range(first, size - 1, 2), size) for first in range(2)])
        started = time.perf_counter()
        in_a_fork(send_parts, layers, [size - 1], size)
        last_secs, cpu_secs = time.perf_counter() - started, sum(process.cpu_times()[:2]) - before
        peak = memory("VmHWM", process.pid)

        client = ExperimentRun(f"ranks-{size}/run", mode="read")._connection.client
        with download.opened(client, Selector()) as found:
            sizes = []
            reader = ManifestReader(found.source, sizes.append)
            root = reader.read(client.take_lease(Selector()).manifest)
            objects = 1 + sum(
                1 + len({chunk.digest for chunk in part.chunks}) for part in reader.parts(root.parts)
            )
        shares = [
            max(resume(client, layers, rank, ranks) for rank in (0, ranks // 3, ranks - 1)) / sum(sizes[1:])
            for ranks in (size, size // 2, size * 125 // 128)
        ]
        return {
            "objects in the save": objects,
            "the service's CPU, s": cpu_secs,
            "the service's peak memory, MiB": peak >> 20,
            "of that, above idle, MiB": (peak - idle) >> 20,
            "the last rank's part and the commit, s": last_secs,
            "all parts' manifests, MB": sum(sizes[1:]) / 1e6,
            "the root, MB": sizes[0] / 1e6,
            "% of the parts read by a rank, to resume on as many ranks": 100 * shares[0],
            "on half as many": 100 * shares[1],
            "on 125/128 as many, whose shards are uneven": 100 * shares[2],
        }


def planning(layers, sizes):
    """The sizes take turns, so that a drifting machine favours neither."""
    with serving():
        tries = [[in_a_fork(plan_at_full_size, layers, size) for size in sizes] for _ in range(3)]
    return [
        {
            "planning while training waits, from the second save on, s": statistics.median(
                secs for each in own for secs in each[0]
            ),
            "memory for planning on a rank, MiB": max(each[1] for each in own),
            "chunks of rank 0 at full size, times the ranks": own[0][2] * size,
        }
        for size, own in zip(sizes, zip(*tries, strict=True), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024])
    options = parser.parse_args()
    if os.access("/dev/shm", os.W_OK):  # the figures are about work, not about a disk
        tempfile.tempdir = "/dev/shm"
    columns = [
        planned | in_a_fork(save_and_resume, options.layers, size)
        for size, planned in zip(options.ranks, planning(options.layers, options.ranks), strict=True)
    ]
    rows = [
        [name, *(each[name] for each in columns), columns[-1][name] / (columns[0][name] or 1)]
        for name in columns[0]
    ]
    table(["", *(f"{size:,} ranks" for size in options.ranks), "ratio"], rows)


if __name__ == "__main__":
    main()
