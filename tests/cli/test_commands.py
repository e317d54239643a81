import json
import os
import pty
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from milepost import (
    InvalidRequest,
    RecorderError,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
    StepRecord,
)
from milepost._client.settings import remember_local_server
from milepost.cli.main import app
from milepost.cli.names import complete
from tests.rig import forking
from tests.rig.process import free_ports


def milepost(*arguments, stdin=None):
    """In this process, for speed. Returns what the command printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def as_json(*arguments):
    return json.loads(milepost(*arguments, "--json"))


@pytest.fixture
def run(service, project, tmp_path):
    """Three pushed checkpoints."""
    for step in (1, 2, 3):
        np.savez(tmp_path / "state.npz", w=np.full(200_000, step / 10), **{f"only{step}": np.ones(1)})
        milepost(
            "push",
            tmp_path / "state.npz",
            f"{project}/run",
            "--step",
            step,
            "--metric",
            f"loss={abs(step - 2)}",
        )
    return f"{project}/run"


def test_ls_show_and_du_describe_what_was_pushed(run, project):
    assert project in milepost("ls")
    assert milepost("ls", f"{project}/").splitlines()[1].split()[:2] == [run, "finished"]
    assert [entry["delta_from"] for entry in as_json("ls", run)] == [None, 1, 1]
    assert "file, delta of 1" in milepost("ls", run).splitlines()[3]
    assert {"name": "w", "dtype": "float64", "shape": [200_000]} in as_json("show", f"{run}@2")["tensors"]
    shown = milepost("show", run)
    assert all(words in shown for words in (f"{run}@3", "loss=1", "state.npz  1.6 MB  npz", "[200000]"))
    assert [(row["name"], row["num_delta"]) for row in as_json("du", project)] == [(run, 2), (project, 2)]
    assert milepost("du", run).splitlines()[1].split()[:5] == [run, "1", "2", "4.8", "MB"]


def test_one_kind_of_name_serves_for_tag_pull_diff_and_rewind(run, open_run, tmp_path):
    open_run(retention=Retention(metric="loss"))
    assert as_json("tag", f"{run}@best", "good")["version"] == 2
    assert as_json("pull", f"{run}@tag:good", tmp_path / "out")["step"] == 2
    with np.load(tmp_path / "out/state.npz") as pulled:
        assert pulled["w"][0] == 0.2
    assert milepost("diff", f"{run}@1", "@latest").startswith(
        "1 added, 1 removed, 0 reshaped, 1 changed, 0 unchanged"
    )
    assert as_json("diff", f"{run}@1", f"{run}@3", "--distances")["distances"]["w"][
        "max_abs"
    ] == pytest.approx(0.2)
    milepost("rewind", f"{run}@tag:good")
    assert [len(as_json("ls", run, *more)) for more in ([], ["--superseded"], ["--tag", "good"])] == [2, 3, 1]
    assert [each["name"] for each in as_json("ls", run.split("/")[0], "--superseded")] == ["run"]
    assert as_json("tag", f"{run}@2", "good", "--remove")["tags"] == []


def test_a_push_leaves_a_running_job_running(run, open_run, tmp_path):
    job = open_run()
    job.log_step(StepRecord(9, 1.0))
    job.flush()
    milepost("push", tmp_path / "state.npz", run)
    assert job.info().state == "running"


def test_nothing_is_destroyed_without_a_yes(run, tmp_path):
    for command in (
        ["rm", f"{run}@1"],
        ["rm", run],
        ["prune", run, "--keep-last", 1],
        ["pull", f"{run}@1", tmp_path],
    ):
        with pytest.raises(RecorderError, match="pass --yes"):
            milepost(*command)
    assert [v["keep"] for v in as_json("prune", run, "--keep-last", 2, "--dry-run")] == [False, True, True]
    for metric, words in ((["loss"], "--mode"), (["los", "--mode", "min"], "has the metric los")):
        with pytest.raises(RecorderError, match=words):
            milepost("prune", run, "--yes", "--keep-best", 1, "--metric", *metric)
    assert len(as_json("ls", run)) == 3
    assert "no rule keeps it" in milepost("prune", run, "--keep-last", 2, "--yes")
    milepost("tag", f"{run}@2", "good")
    with pytest.raises(RecorderError, match="tagged"):
        milepost("rm", f"{run}@2", "--yes")
    milepost("rm", f"{run}@2", "--yes", "--force")
    assert [entry["version"] for entry in as_json("ls", run)] == [3]
    milepost("rm", run, "--yes")
    assert as_json("ls", run.partition("/")[0]) == []


@pytest.mark.parametrize(("answer", "left"), [(b"n\n", 3), (b"y\n", 2)])
def test_on_a_terminal_it_asks(answer, left, run):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(answer)
        result = forking.run([sys.executable, "-m", "milepost", "rm", f"{run}@1"], stdin=stdin)
    assert f"Delete {run}@1 (step 1) for good?" in result.stderr
    assert (len(as_json("ls", run)), result.returncode) == (left, left - 2)


def test_login_checks_the_token_and_later_commands_need_no_variables(service, project, monkeypatch):
    for name in service.client_env():
        monkeypatch.delenv(name)
    config = Path(os.environ["MILEPOST_CONFIG_DIR"], "config.toml")
    with pytest.raises(RecorderError, match="does not know"):
        milepost("login", service.url, "--token", "mp_wrong")
    assert not config.exists()
    assert service.token not in milepost("login", service.url, stdin=f"{service.token}\n")
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    assert as_json("token", "create", project)["project"] == project


def test_names_complete_part_by_part(run, project):
    milepost("tag", f"{run}@1", "good")
    assert [complete(start) for start in (project, f"{project}/r", f"{run}@t", "no/such@")] == [
        [run],
        [run],
        [f"{run}@tag:good"],
        [],
    ]


def test_an_error_is_one_line_with_an_exit_code_of_its_kind(run, service):
    dead = {"MILEPOST_URL": f"http://127.0.0.1:{free_ports()}", "MILEPOST_RETRY_SECS": "0"}
    cases = [(["push", "no-such-file", run], {}, 2), (["pull", f"{run}@9"], {}, 3), (["ls"], dead, 5)]
    for arguments, env, code in cases:
        result = service.cli(*arguments, env=env)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (code, "", 1)
        assert result.stderr.startswith("milepost: ")


def test_a_config_file_with_no_url_is_an_error_and_login_replaces_a_broken_one(service, monkeypatch):
    for name in service.client_env():
        monkeypatch.delenv(name)
    remember_local_server(service.url, service.token)
    config = Path(os.environ["MILEPOST_CONFIG_DIR"], "config.toml")
    for text, problem in [('[default]\nurl = "x"', "has no line url"), ("url = x", "cannot read")]:
        config.write_text(text)
        with pytest.raises(InvalidRequest, match=problem):
            milepost("ls")
    milepost("login", service.url, "--token", service.token)
    milepost("ls")


def test_prune_does_not_fall_back_on_the_runs_rules_when_given_half_a_rule():
    with pytest.raises(InvalidRequest, match="go with --keep-best"):
        milepost("prune", "project/run", "--metric", "accuracy", "--mode", "max", "--yes")


def test_sync_sends_a_save_that_a_quota_had_refused(proxy, open_run, project, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    recorder, weights = RemoteCheckpointRecorder(open_run()), np.random.default_rng(0).random(10_000)
    milepost("quota", project, "1kB")
    proxy.go_down()
    recorder.record_async(weights, step=7)
    with pytest.raises(ServiceUnavailable):
        recorder.run.finish()
    proxy.mend()
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "20")
    assert CliRunner().invoke(app, ["sync"]).exit_code == 1
    assert [waiting["refused"] for waiting in as_json("sync", "--list")] == [1]
    milepost("quota", project, "none")
    assert as_json("sync") == []
    assert (RemoteCheckpointRecorder(open_run(mode="read")).load(step=7) == weights).all()
