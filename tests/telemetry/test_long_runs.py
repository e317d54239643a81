"""What a commit asks of the telemetry must not grow with the history."""

import contextlib
import itertools

import numpy as np
import pytest

from milepost._telemetry.buffer import TelemetryBuffer
from milepost_core.analysis import divergence, points
from milepost_core.protocol.references import Address
from milepost_server.db.catalog import health, runs
from milepost_server.db.telemetry import series
from tests.storage.collector import Collector

COUNT = 400_000


def curve(fate, at):
    rng, steps = np.random.default_rng(at), np.arange(COUNT)
    loss = (2 + 6 / (1 + steps / 3000) ** 0.5) * rng.lognormal(0, 0.02, COUNT)
    norm = rng.lognormal(0, 0.1, COUNT)
    if fate == "rise":
        loss[at:] *= 3
    elif fate == "explosion":
        norm[at:] *= 1e4
        loss[at:] *= 1.25  # or else it would count as learning
    elif fate.startswith("ramp"):
        loss[at:] += np.arange(COUNT - at) / int(fate[5:])
    elif fate == "nan":
        loss[at] = np.nan
    elif fate == "spike":
        loss[at : at + 3000] *= 3
    return points.build(points.STEP_ROW, steps, np.stack([norm, norm, loss], 1))


@pytest.mark.parametrize(
    ("fate", "at"),
    [
        ("sound", 0),
        ("spike", 150_000),
        ("ramp 50000", 200_000),
        ("ramp 80000", 300_000),
        ("ramp 20000", 30_000),
        *itertools.product(("rise", "explosion", "nan"), (77_777, COUNT - 900)),
    ],
)
def test_a_sample_of_a_long_history_finds_the_step_that_the_whole_does(
    fate, at, any_database, open_run, project, monkeypatch
):
    run, history, lengths, find = open_run(), curve(fate, at), [], divergence.find
    expected = getattr(find(history), "step", None)
    if fate.startswith("ramp"):  # where a slow rise begins is a matter of degree
        assert expected > at
        expected = pytest.approx(expected, abs=4000)
    else:
        assert expected == (None if fate in ("sound", "spike") else at)
    monkeypatch.setattr(
        divergence, "find", lambda sample, **options: lengths.append(len(sample)) or find(sample, **options)
    )
    with contextlib.closing(Collector(any_database, project)) as collector:
        database = collector.replica.database
        key = runs.find(database, Address.parse(run.name))
        series.write(database, key, None, {series.STEPS: history})
        with database.read() as sql:
            assert [health.diverged_at(sql, key, suspected) for suspected in (False, True)] == [expected] * 2
            assert series.last_step(sql, key) == COUNT - 1
    assert max(lengths) < 100_000


@pytest.mark.parametrize("fate", ["sound", "rise", "nan"])
def test_a_loss_among_the_metrics_is_sampled_alike(fate, any_database, open_run, project, monkeypatch):
    run, history, lengths, find = open_run(), curve(fate, 77_777), [], divergence.find
    loss = points.build(points.METRIC_ROW, *points.column(history, points.LOSS))
    monkeypatch.setattr(
        divergence, "find", lambda sample, **options: lengths.append(len(sample)) or find(sample, **options)
    )
    with contextlib.closing(Collector(any_database, project)) as collector:
        database = collector.replica.database
        key = runs.find(database, Address.parse(run.name))
        series.write(database, key, None, {"train/loss": loss, "train_loss": loss[:1]})
        with database.read() as sql:
            assert health.diverged_at(sql, key) == (None if fate == "sound" else 77_777)
    assert max(lengths) < 100_000


def test_many_metric_names_a_step_make_few_requests():
    buffer = TelemetryBuffer()
    buffer.metrics.extend((step, {f"m{n}": float(step) for n in range(1001)}) for step in range(150))
    bodies = [body for _, _, body in buffer.take()]
    assert len(bodies) == 2
    assert {each["name"]: each["values"] for body in bodies for each in body} == {
        f"m{n}": list(range(150)) for n in range(1001)
    }
