import json
import math
import random

import numpy as np
import orjson
import pytest

from milepost import RemoteCheckpointRecorder


@pytest.fixture
def steps(any_database, project):
    path = f"/v1/projects/{project}/runs/run"
    any_database.request("PUT", path)

    class Steps:
        def post(self, norms):
            rows = [
                {"step": s, "grad_norm": norm, "grad_norm_clipped": None, "loss": None}
                for s, norm in norms.items()
            ]
            dump = orjson.dumps if all(map(math.isfinite, norms.values())) else json.dumps
            assert any_database.request("POST", f"{path}/steps", body=dump(rows)).json()["count"] == len(
                norms
            )

        def get(self, query=""):
            items, cursor = [], ""
            while cursor is not None:
                page = any_database.request(
                    "GET", f"{path}/steps?{query}{cursor and '&cursor='}{cursor}"
                ).json()
                items, cursor = items + page["items"], page["next"]
            return [(item["step"], item["grad_norm"]) for item in items]

    return Steps()


def test_steps_that_arrive_backwards_still_fill_one_page(steps, any_database, project):
    for step in range(6, 0, -1):
        steps.post({step: 1.0})
    page = any_database.request("GET", f"/v1/projects/{project}/runs/run/steps?limit=1000").json()
    assert ([item["step"] for item in page["items"]], page["next"]) == ([1, 2, 3, 4, 5, 6], None)


def test_batches_in_any_order_overlapping_or_sparse_make_one_sorted_history(steps):
    chance, model = random.Random(1), {}
    for batch in range(25):
        start, stride = chance.randrange(9000), chance.choice([1, 1, 7, 10**14])
        norms = dict.fromkeys(
            range(start, start + stride * chance.choice([1, 30, 2500]), stride), float(batch)
        )
        steps.post(norms)
        model |= norms
    assert steps.get() == steps.get("limit=777") == sorted(model.items())
    assert steps.get("first_step=1000&last_step=5000&limit=999") == [
        p for p in sorted(model.items()) if 1000 <= p[0] <= 5000
    ]


@pytest.mark.parametrize(
    ("any_database", "count"),
    [("sqlite-folder", 1_000_000), ("postgres-minio", 300_000)],
    indirect=["any_database"],
)
def test_a_chart_of_a_long_run_keeps_every_extreme_and_zooms_to_raw_points(steps, count):
    norms = np.random.default_rng(0).uniform(1, 2, count)
    norms[[123_456, 123_457, 270_001]] = 1e4, 0.001, math.nan
    for start in range(0, len(norms), 100_000):
        steps.post(dict(enumerate(norms[start : start + 100_000].tolist(), start)))
    chart = steps.get("points=500")
    assert 400 < len(chart) <= 500
    assert {(0, norms[0]), (123_456, 1e4), (123_457, 0.001), (270_001, "NaN"), (count - 1, norms[-1])} <= set(
        chart
    )
    assert all(norms[step] == norm for step, norm in chart if norm != "NaN")
    assert chart == steps.get("points=500")
    assert steps.get("points=500&first_step=123400&last_step=123500") == list(
        enumerate(norms[123_400:123_501], 123_400)
    )
    zoomed = steps.get("points=100&first_step=123457&last_step=260000")
    assert (zoomed[0], zoomed[-1][0], max(norm for _, norm in zoomed) < 3) == (
        (123_457, 0.001),
        260_000,
        True,
    )
    assert [step for step, _ in steps.get("points=2")] == [0, count - 1]


def test_a_chart_shows_nothing_that_a_resume_has_superseded_or_overwritten(steps, open_run):
    steps.post(dict.fromkeys(range(30_000), 1.0) | {15_000: 7.0, 19_990: 99.0, 20_010: 99.0})
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.run.rewind(recorder.record(0, step=20_000).version)
    steps.post({19_990: 1.0, 20_001: 2.0})
    chart = steps.get("points=20")
    assert (max(norm for _, norm in chart), chart[-1]) == (7, (20_001, 2))
    assert max(norm for _, norm in steps.get("points=20&attempt=1")) == 99
