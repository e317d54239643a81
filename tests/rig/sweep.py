"""A project of many runs, written straight into a database."""

import sqlalchemy as sa

from milepost_core.analysis import points
from milepost_core.protocol.catalog import RunChange
from milepost_server.db import installation, tables
from milepost_server.db.catalog import entries, projects, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.telemetry import series

_EMPTY = dict.fromkeys(("timestamp_secs", "full_bytes", "stored_bytes", "num_tensors", "created_at"), 0)
_ENTRY = _EMPTY | {
    "version": 1,
    "attempt": 1,
    "manifest": "00" * 32,
    "kind": "record",
    "metadata": {},
    "step": 99,
}


def populate(database, name, count, random):
    """Each run has 20 settings and a logged loss, and nine in ten a checkpoint with `acc`."""
    installation.install(database)
    project, made = projects.ensure(database, name), []
    with database.write() as sql:
        for number in range(count):
            config = {f"fixed{each}": each for each in range(18)}
            run = {
                "name": f"run-{number:05}",
                "state": random.choices(["finished", "failed", "running"], [8, 1, 1])[0],
                "labels": ["sweep"] * (number % 2),
                "config": config | {"seed": number, "opt": {"lr": random.choice([0.1, 0.01, 0.001])}},
                "acc": random.random() if number % 10 else None,
            }
            key = RunKey(runs.create(sql, project, run["name"], None, "job"), run["name"], project)
            runs.configure(sql, key, RunChange(run["config"], add_labels=run["labels"]))
            sql.execute(sa.update(tables.runs).filter_by(id=key.id).values(state=run["state"]))
            losses = points.build(points.METRIC_ROW, range(100), [random.random() for _ in range(100)])
            series.restore(sql, key.id, "val_loss", 1, losses.tobytes())
            series.note_change(sql, project.id, key.id, ["val_loss"])
            if run["acc"] is not None:
                flags = {"has_nan": False, "overtaken": False}
                entries.insert(sql, key, _ENTRY | flags | {"metrics": {"acc": run["acc"]}})
            made.append(run)
    return project, made
