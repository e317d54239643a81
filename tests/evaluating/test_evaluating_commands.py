import json
import shlex
import sys

import pytest


@pytest.fixture
def run(service, project, tmp_path):
    """Only pushes write to it, so it has always ended."""
    (file := tmp_path / "weights").write_text("x")
    for step in "12":
        service.cli("push", str(file), f"{project}/run", "--step", step)
    return f"{project}/run"


def test_follow_prints_each_checkpoint_and_runs_a_command_on_it(service, run):
    done = service.cli("follow", run, "--json")
    assert [json.loads(line)["step"] for line in done.stdout.splitlines()] == [1, 2]
    assert (done.returncode, done.stderr) == (0, f"{run} has ended: finished.\n")
    done = service.cli("follow", run, "--after", "1", "--hold", "--exec", "echo 'now at'")
    assert done.stdout.splitlines() == [f"{run}@2 (step 2)", f"now at {run}@2"]
    done = service.cli("follow", run, "--exec", shlex.join([sys.executable, "-c", "exit(7)"]))
    assert (done.returncode, done.stdout, "status 7" in done.stderr) == (1, f"{run}@1 (step 1)\n", True)


def test_follow_fails_in_one_line(service, recorder):
    done = service.cli("follow", recorder.run.name, "--timeout", "0.1s")
    assert (done.returncode, done.stderr.count("\n"), "no new checkpoint" in done.stderr) == (6, 1, True)
    assert service.cli("follow", f"{recorder.run.name}-absent").returncode == 3


def test_update_merges_metrics_and_metadata(service, run):
    pairs = ("--metric", "acc=0.9", "--metadata", "suite=a=b", "--metadata", "shots=[1, 5]")
    entry = json.loads(service.cli("update", f"{run}@1", *pairs, "--json").stdout)
    assert (entry["metrics"], entry["metadata"]) == ({"acc": 0.9}, {"suite": "a=b", "shots": [1, 5]})
    for bad in ([], ["--metric", "acc=high"], ["--metadata", "suite"]):
        assert service.cli("update", f"{run}@1", *bad).returncode == 2
