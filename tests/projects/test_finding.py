import json
import math
import random
from urllib.parse import quote

import numpy as np
import pytest

from milepost import CheckpointNotFound, InvalidRequest, RemoteCheckpointRecorder, Retention, StepRecord
from milepost.results import MetricSummary
from milepost_core.protocol.search import RunFilter, RunOrder
from milepost_server.db.database import Database
from milepost_server.db.search import queries
from tests.rig.sweep import populate
from tests.rig.waiting import eventually


def names(runs):
    return [run.name for run in runs]


def test_runs_are_found_by_state_label_and_setting(any_database, open_run, team, project):
    open_run(
        "a", config={"lr": 0.01, "opt": {"name": "adam", "betas": [0.9, 1.0]}, "n": 8}, labels=["x", "y z"]
    ).fail("oom")
    open_run(
        "b", config={"lr": 0.1, "opt.name": "adam", "n": 8.0, "amp": True, "v": "1.10"}, labels="x"
    ).finish()
    running = open_run("c", config={"lr": "1e-2", "n": 1, "amp": None, "v": "1.1", "long": "&%\0" * 9000})
    runs = team().runs
    assert names(runs(state="failed", config={"lr": 0.01})) == ["a"]
    assert names(runs(state=["running", "finished"])) == ["b", "c"]
    assert (
        names(runs(config={"opt.name": "adam", "n": 8}))
        == names(runs(config={"opt": {"name": "adam"}}))
        == ["a", "b"]
    )
    assert names(runs(labels=["x", "y z"])) == names(runs(config={"opt.betas": (0.9, 1)})) == ["a"]
    assert (
        runs(config={"amp": 1})
        == runs(config={"absent": None})
        == runs(labels="X")
        == runs(state="lost")
        == []
    )
    assert names(runs(config={"v": "1.10"})) == ["b"]
    assert names(runs(order="desc", limit=2)) == ["c", "b"]

    def listed(query):
        return any_database.request("GET", f"/v1/projects/{project}/runs?{query}")

    typed = {"config.lr=0.01&state=failed": "a", "config.lr=1e-2": "ac", "config.lr=.1&config.lr=0.01": "ab"}
    typed |= {"config.amp=True": "b", "config.amp=null": "c", "config.opt.name=adam&label=y+z": "a"}
    for query, expected in typed.items():
        assert "".join(run["name"] for run in listed(query).json()["items"]) == expected, query
    for query in (
        "state=faild",
        "lr=0.01",
        "sort=nothing",
        "by=max",
        "order=up",
        "order=asc&order=desc",
        "config.lr=%3E0.1",
        "config.lr.$gt=0.1",
        "config.lr%5Bgte%5D=0.1",
        quote("config.lr>") + "=0.1",
    ):
        assert listed(query).status == 422, query

    running.log_config({"n": 8})
    running.flush()
    running.annotate(labels=["x"])
    open_run("a", mode="attach").annotate(unlabel="x")
    assert any_database.request("DELETE", f"/v1/projects/{project}/runs/b").status == 204
    assert names(runs(config={"n": 8}, labels="x")) == ["c"]


def test_sorting_follows_the_history_of_every_kind_of_value(any_database, open_run, save, team):
    logged = open_run("logged")
    for step in range(3000):
        logged.log_metrics(step, {"acc": 0.7 if step == 1500 else 0.2})
        logged.log_step(StepRecord(step, 1.0, loss=None if step > 2990 else 1 + 1 / (1 + step % 100)))
    logged.flush()
    saved = save("saved", 0.1, 0.9, 0.5)
    (broken := open_run("broken")).log_metrics(1, {"acc": 0.6})
    broken.log_metrics(2, {"acc": math.nan})
    broken.flush()
    open_run("empty")
    runs = team().runs
    assert names(runs(sort="acc")) == ["logged", "saved", "broken", "empty"]
    assert names(runs(sort="acc", by="max")) == ["saved", "logged", "broken", "empty"]
    assert names(runs(sort="acc", by="min", order="desc")) == ["broken", "logged", "saved", "empty"]
    found = {run.name: run.metrics for run in runs(metrics=["acc", "loss"])}
    assert found["logged"] == {
        "acc": MetricSummary(0.2, 0.2, 0.7),
        "loss": MetricSummary(1 + 1 / 91, 1.01, 2),
    }
    assert math.isnan(found["broken"]["acc"].last) and found["empty"] == {}

    sparse = open_run("sparse")
    for step in range(1400):
        sparse.log_step(StepRecord(step, 1.0, loss={100: 9, 200: 1, 500: 5}.get(step)))
    sparse.flush()
    assert runs(sort="loss", by="max")[0].metrics == {"loss": MetricSummary(5, 1, 9)}

    saved.run.rewind(1)
    logged.log_metrics(1500, {"acc": 0.3})
    logged.flush()
    assert [(run.name, run.metrics["acc"].max) for run in runs(sort="acc", by="max", limit=3)] == [
        ("broken", 0.6),
        ("logged", 0.3),
        ("saved", 0.1),
    ]
    with pytest.raises(InvalidRequest, match="has the metric acu; among its metrics are acc"):
        runs(sort="acu")


@pytest.mark.parametrize("few", [0, 500])
def test_pages_agree_with_a_plain_sort_whichever_index_is_walked(backend_env, tmp_path, monkeypatch, few):
    monkeypatch.setattr(queries, "_FEW", few)
    for url in (tmp_path / "db", backend_env("postgres-folder")["MILEPOST_DATABASE_URL"]):
        database = Database(url)
        key, made = populate(database, "p", 60, random.Random(0))
        for wanted, matches in [
            (RunFilter(), lambda run: True),
            (
                RunFilter(["failed", "finished"], ["sweep"]),
                lambda run: run["labels"] and run["state"] != "running",
            ),
            (
                RunFilter(config={"opt.lr": [0.1, 0.01]}, diverged=False),
                lambda run: run["config"]["opt"]["lr"] > 0.001,
            ),
        ]:
            own = [run for run in made if matches(run)]
            ranked = sorted((run for run in own if run["acc"] is not None), key=lambda run: run["acc"])
            rest = [run for run in own if run["acc"] is None]
            orders = {
                RunOrder(): own,
                RunOrder("acc"): ranked + rest,
                RunOrder("acc", "max"): ranked[::-1] + rest,
            }
            for order, expected in orders.items():
                found, cursor = [], None
                while cursor is not None or not found:
                    page = queries.listing(database, key, wanted, order, [], cursor, 7, 300)
                    found, cursor = found + page.items, page.next
                assert names(found) == [run["name"] for run in expected], (wanted, order)
            assert queries.best(database, key, wanted, "acc", "max", 300).run == f"p/{ranked[-1]['name']}"
        database.close()


def test_the_best_checkpoint_of_a_project_is_one_that_loads(any_database, save, team, project):
    first, second = (
        save("first", 0.5, 0.8, labels=["old"]),
        save("second", 0.6, 0.9, retention=Retention(keep_last=1)),
    )
    assert (team().best("acc", "max").run, team().best("acc", "min").run) == (second.run.name, first.run.name)
    assert team().best("acc", "max", labels="old").tensor_names == ["w"]
    second.record({"w": np.ones(1)}, step=3)  # retention deletes the best
    assert (team().best("acc", "max").run, team().best("acc", "max").version) == (first.run.name, 2)
    second.run.log_metrics(3, {"acc": 0.85})
    second.run.log_metrics(4, {"acc": 0.99})  # it has no checkpoint
    second.run.flush()
    assert team().best("acc", "max").metrics == {"acc": 0.85}
    first.update(1, metrics={"acc": 0.95})
    done = any_database.cli("best", project, "--metric", "acc", "--mode", "max")
    assert done.stdout == f"{project}/first@1 (step 1): 0.95\n"
    with pytest.raises(CheckpointNotFound, match="the runs that match"):
        team().best("acc", "max", state="failed")


def test_ls_shows_metrics_settings_and_divergence(service, open_run, save, team, project):
    save("good", 0.5, 0.25, config={"opt": {"lr": 0.1}})
    bad = RemoteCheckpointRecorder(open_run("bad", config={"opt": {"lr": 10}}))
    bad.run.log_step(StepRecord(7, 1.0, loss=math.inf))
    bad.run.flush()
    lines = service.cli(
        "ls", project, "--sort", "acc", "--by", "max", "--metric", "loss", "--setting", "opt.lr"
    ).stdout
    assert [line.split()[-5:-2] for line in lines.splitlines()] == [
        ["acc", "loss", "opt.lr"],
        ["0.5", "-", "0.1"],
        ["-", "inf", "10"],
    ]
    assert "running, diverged at 7" in lines.splitlines()[2]
    listed = service.cli("ls", project, "--diverged", "--config", "opt.lr=10", "--json").stdout
    assert [run["name"] for run in json.loads(listed)] == ["bad"]
    for wrong in (
        (project, "--tag", "x"),
        (f"{project}/good", "--state", "failed"),
        (project, "--config", "lr<1"),
    ):
        assert service.cli("ls", *wrong).returncode == 2
    bad.run.rewind(None)
    eventually(lambda: names(team().runs(diverged=False)) == ["bad", "good"])


def test_the_filter_on_divergence_is_exact_for_many_runs(service, open_run, team):
    for number in range(12):
        with open_run(f"run-{number}") as run:
            run.log_step(StepRecord(1, 1.0, loss=math.nan))
    assert team().runs(diverged=False) == []
