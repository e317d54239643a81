import math
from urllib.parse import urlencode

import numpy as np

from milepost import RemoteCheckpointRecorder, StepRecord


def test_the_lists_and_the_timeline_follow_the_history(any_database, open_run, project):
    def get(path):
        return any_database.request("GET", f"/ui/projects/{project}/{path}").json()

    def rows():
        return {row["name"]: (row["state"], row["step"], row["loss"], row["version"]) for row in get("runs")}

    run, weights = open_run(), np.random.default_rng(0).normal(size=20_000)
    recorder = RemoteCheckpointRecorder(run, delta_threshold_bytes=0)
    for step in range(1, 2501):
        run.log_step(StepRecord(step, 1, loss=None if step % 2 == 0 else step / 10))
        if step in (300, 2000):
            recorder.record({"w": weights + step * 1e-16}, step=step)
    with open_run("metrics-only") as other:
        other.log_metrics(7, {"loss": math.nan})
    with open_run("saves-only") as other:
        assert RemoteCheckpointRecorder(other).record({"w": weights}, step=5).version == 1
    open_run("empty").finish()
    open_run("deleted").finish()
    any_database.request("DELETE", f"/v1/projects/{project}/runs/deleted")
    run.flush()
    assert rows() == {
        "run": ("running", 2500, 249.9, 2),
        "metrics-only": ("finished", 7, "NaN", None),
        "saves-only": ("finished", 5, None, 1),
        "empty": ("finished", None, None, None),
    }
    listed = {row["name"]: row for row in any_database.request("GET", "/ui/projects").json()}[project]
    assert (listed["runs"], listed["running"]) == (4, 1)

    run.rewind(1)
    assert rows()["run"] == ("running", 300, 29.9, 1)
    run.log_step(StepRecord(301, 1, loss=0.5))
    run.log_metrics(302, {"accuracy": 1})
    run.flush()
    assert rows()["run"] == ("running", 302, 0.5, 1)
    assert get("runs/run/timeline") == {
        "history": [1, 302],
        "has_steps": True,
        "metrics": ["accuracy"],
        "checkpoints": [[1, 300, False], [2, 2000, True]],
        "resumes": [{"attempt": 2, "version": 1, "step": 300}],
        "superseded": [{"attempt": 1, "first": 300, "last": 2500}],
    }

    # What is left is a difference, whose base must still be counted.
    assert recorder.entry(version=2).is_delta()
    recorder.delete(1)
    assert get("stored") == {"run": run.stats().stored_bytes, "saves-only": other.stats().stored_bytes}
    assert {row["name"]: row["logical_bytes"] for row in get("runs")}["run"] == run.stats().logical_bytes


def test_a_loss_that_is_seldom_logged_is_found(any_database, open_run, project):
    def loss():
        return any_database.request("GET", f"/ui/projects/{project}/runs").json()[0]["loss"]

    run, losses = open_run(), {100: 9.0, 200: 1.0, 500: 5.0, 1500: 4.0}
    for step in range(1, 3500):
        run.log_step(StepRecord(step, 1, loss=losses.get(step)))
        if step == 1400:
            RemoteCheckpointRecorder(run).record(1, step=step)
    run.flush()
    assert loss() == 4
    run.rewind(1)
    assert loss() == 5
    run.log_step(StepRecord(1401, 1, loss=2))
    for step in range(1402, 1800):
        run.log_step(StepRecord(step, 1))
    run.flush()
    assert loss() == 2


def test_the_table_sorts_by_any_column_and_filters(any_database, open_run, project):
    def get(route, **query):
        return any_database.request("GET", f"/ui/projects/{project}/{route}?{urlencode(query, True)}")

    def names(**query):
        return "".join(row["name"] for row in get("table", **query).json()["items"])

    for name, lr, accuracies in [("a", 10, [0.9, 0.1]), ("b", 2.5, [0.2, 0.5]), ("c", "auto", [math.nan])]:
        with open_run(name, config={"opt": {"lr": lr}}, labels=[f"team-{name}"], notes=f"Tried {lr}") as run:
            for step, accuracy in enumerate(accuracies):
                run.log_step(StepRecord(step, 1, loss=accuracy))
                RemoteCheckpointRecorder(run).record(step, step=step, metrics={"acc": accuracy})
    open_run("d").finish()

    orders = {"config:opt.lr": "bacd", "-config:opt.lr": "cabd", "-last:acc": "bacd", "-max:acc": "abcd"}
    orders |= {"-labels": "cbad", "-notes": "cabd", "diverged_step": "cabd", "-loss": "bacd", "step": "cabd"}
    assert {sort: names(sort=sort) for sort in orders} == orders
    for sort in ("state", "saved_at", "logical_bytes", "stored_bytes", "saving", "created_by", "created_at"):
        assert sorted(names(sort=sort)) == list("abcd")
    assert names(where=["config:opt.lr > 1", "max:acc <= 0.5"]) == "b"
    assert names(filter="TRIED team-c") == names(diverged="true") == names(**{"config.opt.lr": "auto"}) == "c"
    assert names(label="team-a", page=7) == "a"
    assert {get("table", **bad).status for bad in ({"sort": "config"}, {"where": "step > few"})} == {422}
    assert get("table", column="last:loss").json()["items"][2]["last:loss"] == "NaN"
    assert get("choices").json()["settings"] == ["opt.lr"]
    best = get("best", metric="acc", mode="max").json()["items"]
    assert [(entry["version"], entry["metrics"]["acc"]) for entry in best] == [(1, 0.9), (2, 0.5)]
