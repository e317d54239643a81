"""The reference workload, saved and loaded by Milepost and its peers, against one MinIO.

The link is distant by default. `--link gigabit` runs in a network namespace of its own, shaped to 1 Gbit/s.
"""

import argparse
import collections
import os
import secrets
import statistics
import subprocess
import sys
import warnings

import torch

from benchmarks.harness import empty_cache, in_a_fork, measure, serving, table
from benchmarks.tools import BUCKET, TOOLS, peers_environment
from benchmarks.workload import saved_state
from tests.rig import s3

YARDSTICK = "s3torchconnector"
SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 20ms"


def full_save(tool, states):
    return measure(lambda: tool.save(states["fp32"]))


def load(tool, states):
    loaded = []
    figures = measure(lambda: loaded.append(tool.load(states["fp32"])))
    pairs = zip(*(torch.utils._pytree.tree_leaves(each) for each in (loaded[0], states["fp32"])), strict=True)
    sizes = [a.nbytes if (a.numpy() == b.numpy()).all() else sys.exit("a wrong load") for a, b in pairs]
    return figures._replace(mib=figures.mib - (sum(sizes) >> 20))


def delta_save(tool, states):
    tool.save(states["bf16 before"])
    return measure(lambda: tool.save(states["bf16"]))


def one_try(task, kind, name, states):
    tool = kind(name, task is load)
    try:
        return task(tool, states)
    finally:
        tool.close()


def compare(link, rounds, names):
    torch.set_num_threads(1)  # its thread pool would not survive the forks
    warnings.simplefilter("ignore")
    states = {"fp32": saved_state(100)}
    for label, state in (("bf16 before", saved_state(50)), ("bf16", states["fp32"])):
        states[label] = {name: tensor.bfloat16() for name, tensor in state["weights"].items()}
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    figures = collections.defaultdict(list)
    # On SQLite, or else every statement to the database would queue on the shaped link too.
    distant, tls = link.startswith("distant"), link.endswith("tls")
    with serving("sqlite-minio", distant, tls) as service, s3.client(service.env) as store:
        os.environ.update(peers_environment(service.env), AWS_EC2_METADATA_DISABLED="true")
        store.create_bucket(Bucket=BUCKET)
        for number in range(rounds):
            order, tag = names[number % len(names) :] + names[: number % len(names)], secrets.token_hex(4)
            for task in (full_save, load, delta_save):
                for name in order:
                    empty_cache()
                    label = f"{tag}-{names.index(name)}" + "-delta" * (task is delta_save)
                    figures[task, name].append(in_a_fork(one_try, task, TOOLS[name], label, states))
            for found in store.list_objects_v2(Bucket=BUCKET).get("Contents", []):
                store.delete_object(Bucket=BUCKET, Key=found["Key"])

    for task in (full_save, delta_save, load):
        rows = []
        for name in names:
            tries = figures[task, name]
            speeds = [b.secs / a.secs for a, b in zip(tries, figures[task, YARDSTICK], strict=True)]
            secs, own, machine, mib = map(statistics.median, zip(*tries, strict=True))
            spread = f"{statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})"
            rows.append([name, spread, f"{secs:.2f}", f"{own:.1f}", f"{machine:.1f}", round(mib)])
        headings = ["times as fast", "s", "client CPU s", "all CPU s", "MiB beyond the state"]
        table([task.__name__.replace("_", " "), *headings], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--link", choices=["distant", "distant-tls", "loopback", "gigabit"], default="distant"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help=f"compare with {YARDSTICK} alone")
    options = parser.parse_args()
    if options.link == "gigabit":
        saved_state(100)  # the first call needs the network
        inner = [sys.executable, "-m", "benchmarks.peers", *sys.argv[1:], "--link=loopback"]
        sys.exit(subprocess.call(["unshare", "--net", "sh", "-c", f'{SHAPE} && exec "$@"', "sh", *inner]))
    names = [name for name in TOOLS if "tuned" not in name or options.link.startswith("distant")]
    compare(options.link, options.rounds, names[: 2 if options.quick else None])
