"""Commits a second and latency, with 32 clients on two replicas, of which one is killed halfway.

The same runs first on 0.1.0.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import table
from tests.rig import crowd, releases
from tests.rig.postgres import Postgres
from tests.rig.s3 import Minio

ROUNDS = 20


def row(what, rounds, secs):
    times = [[each.save_secs for each in rounds], [each.load_secs for each in rounds]]
    return [
        what,
        len(rounds),
        len(rounds) / secs,
        *np.percentile(times, [50, 99], axis=1).T.flatten().tolist(),
    ]


def work(postgres, minio, folder, release):
    folder.mkdir()
    env = minio.new_bucket() | {"MILEPOST_DATABASE_URL": postgres.new_database()}
    outcome = crowd.work(folder, env, ROUNDS, release)
    if outcome.errors or outcome.wrong_runs:
        sys.exit(f"runs with a version doubled or missing: {outcome.wrong_runs}\n{outcome.errors[:1]}")
    return outcome


def main():
    with tempfile.TemporaryDirectory() as name, Postgres() as postgres, Minio(Path(name) / "minio") as minio:
        sides = {"0.1.0": releases.install("0.1.0", Path(name)), "today": None}
        outcomes = {side: work(postgres, minio, Path(name) / side, path) for side, path in sides.items()}
    rows = []
    for side, outcome in outcomes.items():
        rounds, killed_at, ended_at = outcome.rounds, outcome.killed_at, outcome.rounds[-1].ended_at
        rows += [
            row(f"{side}, two replicas", [each for each in rounds if each.ended_at <= killed_at], killed_at),
            row(
                f"{side}, from the kill on",
                [each for each in rounds if each.ended_at > killed_at],
                ended_at - killed_at,
            ),
            row(f"{side}, all", rounds, ended_at),
        ]
    table(["", "commits", "a second", "save p50, s", "save p99, s", "load p50, s", "load p99, s"], rows)
    table(
        ["commits a second, against 0.1.0", "requests cut by today's kill"],
        [[rows[5][2] / rows[2][2], outcomes["today"].requests_cut]],
    )


if __name__ == "__main__":
    main()
