"""How long pages take in Chromium, with 1,000 runs, one of which has a million steps and 10,000 checkpoints.

`python -m benchmarks.dashboard postgres` measures on PostgreSQL.
"""

import contextlib
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from benchmarks.harness import seconds, serving, table
from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention
from milepost_core.analysis import points
from milepost_core.protocol.references import Address
from milepost_server.db import tables
from milepost_server.db.catalog import holders, runs
from milepost_server.db.database import Database
from milepost_server.db.telemetry import series
from tests.rig.browser import chromium

RUNS, STEPS, CHECKPOINTS, CHUNKS, ROUNDS = 1000, 1_000_000, 10_000, 5, 3
DRAWN = ".panel:nth-child(-n+2)[aria-busy=false]"
SWEEP = "&".join(f"run=sweep-{number}" for number in range(1, 10))
# Each page, with what must be there for it to be of use, and then for it to be complete.
PAGES = {
    "projects": ("", "td a", "td .bar"),
    "1,000 runs": ("bench", "td a", "td .bar"),
    "charts, then the warning": ("bench/long", DRAWN, ".warning"),
    "charts of 1,000 raw steps": ("bench/long?from=500000&to=501000", DRAWN, ".warning"),
    "10,000 checkpoints": ("bench/long/checkpoints", "td a", "text=of 10,000", "text=at a multiple"),
    "one checkpoint": ("bench/long/checkpoints/5000", "td code", "text=at a multiple"),
    "ten runs overlaid": (f"bench/@overlay?run=long&{SWEEP}", "td a", DRAWN),
}


def history(count, seed):
    """A falling loss, which blows up at the very end of a long run."""
    steps, noise = np.arange(1, count + 1), np.random.default_rng(seed).lognormal(0, 0.1, (count, 3))
    values = noise * (steps**-0.3 * np.where(steps > 0.99 * STEPS, 1000, 1))[:, None]
    values[:, points.CLIPPED] = np.minimum(values[:, points.NORM], 1)
    return {series.STEPS: points.build(points.STEP_ROW, steps, values)}


def copy(sql, table, changes):
    """Add copies of a table's first row. Saving so many for real would take minutes."""
    first = dict(sql.execute(sa.select(table).limit(1)).one()._mapping)
    first.pop("id", None)
    rows = [first | change for change in changes]
    if "id" not in table.c:
        return sql.execute(sa.insert(table), rows)
    return sql.scalars(sa.insert(table).returning(table.c.id, sort_by_parameter_order=True), rows).all()


def fill(database):
    with ExperimentRun("bench/long", retention=Retention(keep_every_steps=100)) as run:
        state = {f"layer{number}": np.zeros(10_000) for number in range(100)}
        RemoteCheckpointRecorder(run).record(state, step=100, metrics={"val_loss": 1})
    long = runs.find(database, Address("bench", "long"))
    series.write(database, long, None, history(STEPS, 0))
    saves = [(long.id, version) for version in range(2, CHECKPOINTS + 1)]
    for number in range(1, RUNS):
        key = holders.ensure_run(database, long.project, f"sweep-{number}", None, 300)
        series.write(database, key, None, history(2000, number))
        saves.append((key.id, 1))
    with database.write() as sql:
        places = [{"run_id": i, "version": v, "step": 100 * v, "position": 100 * v} for i, v in saves]
        entries = copy(sql, tables.entries, places)
        owners = [
            {"run_id": i, "entry_id": e, "request_id": None} for (i, _), e in zip(saves, entries, strict=True)
        ]
        held = [
            (upload, os.urandom(32).hex())
            for upload in copy(sql, tables.uploads, owners)
            for _ in range(CHUNKS)
        ]
        copy(sql, tables.holds, [{"upload_id": upload, "digest": digest} for upload, digest in held])
        copy(sql, tables.objects, [{"digest": digest, "size": 600_000} for _, digest in held])
        if not database.is_sqlite:
            sql.exec_driver_sql("ANALYZE")


def visit(page, url, useful, *complete):
    """From a blank page, so that the times include loading the scripts."""
    page.goto("about:blank")
    first = seconds(lambda: (page.goto(url, wait_until="commit"), page.wait_for_selector(useful)))
    return first, first + seconds(lambda: [page.wait_for_selector(each) for each in complete])


def main(backend="sqlite"):
    with serving(backend) as service, chromium() as browser:
        url = service.env.get("MILEPOST_DATABASE_URL") or Path(
            service.env["MILEPOST_DATA_DIR"], "milepost.db"
        )
        with contextlib.closing(Database(url)) as database:
            fill(database)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        visit(page, service.cli("ui", "--no-browser").stdout.strip(), "td a")
        rows = []
        for name, (place, *selectors) in PAGES.items():
            times = [visit(page, f"{service.url}/#/{place}", *selectors) for _ in range(ROUNDS)]
            rows.append([name, *(f"{statistics.median(each):.2f}" for each in zip(*times, strict=True))])
        table([f"page, on {backend}", "s until of use", "s until complete"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
