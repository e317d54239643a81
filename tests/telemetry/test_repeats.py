import pytest


@pytest.fixture
def run(any_database, project):
    """Calls a route of a new run."""
    any_database.request("PUT", f"/v1/projects/{project}/runs/run")

    def call(method, route, root="v1", **options):
        reply = any_database.request(method, f"/{root}/projects/{project}/runs/run/{route}", **options)
        assert reply.status < 300
        return reply.json()

    return call


def log(run, steps, value):
    run("POST", "metrics", json=[{"name": "m", "steps": list(steps), "values": [value] * len(steps)}])
    return [tuple(span.values()) for each in run("GET", "repeats", "ui") for span in each["spans"]]


def test_ordinary_logging_repeats_nothing(run):
    for steps, value in ((range(0, 3000, 2), "NaN"), (range(0, 3000, 2), "NaN"), ([2998], 1), ([7], 1)):
        assert log(run, steps, value) == []


def test_each_rerun_leaves_one_span_that_ends_where_the_older_values_go_on(run):
    log(run, range(3000), 1)
    assert log(run, [0], 2) == [(0, 0, True)]
    assert log(run, range(1, 2000), 2) == [(0, 1999, True)]
    assert log(run, range(500), 3) == [(0, 499, True), (0, 1999, True)]
    assert log(run, range(500, 2999), 3) == [(0, 2998, True)]
    assert log(run, range(2999, 3100), 3) == [(0, 2999, False)]
    assert log(run, [3099], 4) == [(0, 2999, False)]


def test_a_rerun_that_ends_with_the_last_step_alone_leaves_no_splice(run):
    log(run, range(3), 1)
    assert [log(run, [step], 2) for step in range(3)][-1] == [(0, 2, False)]


def test_a_resume_repeats_nothing_but_a_rerun_after_it_does(run):
    log(run, range(100), 1)
    run("POST", "checkpoints?step=50&filename=f", body=b"bytes")
    run("POST", "attempts", json={"version": 1})
    assert log(run, range(50, 100), 2) == []
    assert log(run, range(20), 3) == [(0, 19, True)]
    run("POST", "attempts", json={})
    assert log(run, range(20), 4) == []
