"""A page of runs from a project of 10,000, beside the same page from one of 100, on both databases.

Each project has a service and a database of its own. The requests alternate between the two.
"""

import contextlib
import random
import statistics
import tempfile
from pathlib import Path

import urllib3

from benchmarks.harness import seconds, table
from milepost_server.db.database import Database
from tests.rig.postgres import Postgres
from tests.rig.service import Service
from tests.rig.sweep import populate

SIZES, ROUNDS = (100, 10_000), 41
# A filtered page has 10 runs, so that both projects can fill it.
QUERIES = [
    "runs?limit=100",
    "runs?limit=100&sort=acc&by=max",
    "runs?limit=10&state=failed",
    "runs?limit=10&config.seed=77",
    "runs?limit=10&config.opt.lr=0.01&label=sweep&state=finished",
    "runs?limit=10&diverged=true",
    "runs?limit=10&sort=val_loss&metric=acc",
    "runs?limit=10&sort=val_loss&by=min&config.opt.lr=0.01&label=sweep",
    "runs?limit=10&sort=acc&config.seed=77",
    "best?metric=acc&mode=max",
    "best?metric=val_loss&mode=min&state=failed",
]


def compare(kind):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(Postgres()) if kind == "PostgreSQL" else None
        services = []
        for size in SIZES:
            url = postgres.new_database() if postgres else f"sqlite:///{folder}/{size}.db"
            with contextlib.closing(Database(url)) as database:
                populate(database, "sweep", size, random.Random(0))
            services.append(stack.enter_context(Service(folder / str(size), {"MILEPOST_DATABASE_URL": url})))
        http = stack.enter_context(urllib3.PoolManager(timeout=600))

        def ask(service, query):
            headers = {"Authorization": f"Bearer {service.token}"}
            answer = http.request("GET", f"{service.url}/v1/projects/sweep/{query}", headers=headers)
            if answer.status != 200:
                raise SystemExit(answer.data)

        rows = []
        for query in QUERIES:
            rounds = [
                [seconds(lambda s=each, q=query: ask(s, q)) for each in services] for _ in range(ROUNDS)
            ]
            small, large = (1000 * statistics.median(each) for each in zip(*rounds[1:], strict=True))
            rows.append(
                [f"`{query}`", f"{large / small:.2f}", f"{small:.1f}", f"{large:.1f}", f"{rounds[0][1]:.2f}"]
            )
    table([kind, "ratio", "ms, 100 runs", "ms, 10,000", "s, the first time"], rows)


if __name__ == "__main__":
    for each in ("SQLite", "PostgreSQL"):
        compare(each)
