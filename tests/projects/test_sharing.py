import json
import subprocess
import sys

import numpy as np
import pytest

from milepost import (
    AuthError,
    Conflict,
    ExperimentRun,
    NotFound,
    Project,
    RemoteCheckpointRecorder,
    Retention,
)
from milepost._session.provenance import without_secrets
from tests.rig import forking
from tests.rig.waiting import eventually


def test_a_job_forks_from_a_shared_project(any_database, save, team, project, new_token):
    base, own = save("base", 0.5), f"{project}-own"
    team().set_alias("llama", f"{project}/base@1")
    token = new_token(any_database, "write", of=own, name="ada", also={project: "read"})
    with ExperimentRun(f"{own}/tuned", parent=f"{project}@llama", token=token["token"]) as run:
        recorder, state = RemoteCheckpointRecorder(run), {"w": np.zeros(2)}
        team().remove_alias("llama")
        with pytest.raises(Conflict, match="the fork in another project must"):
            base.delete(1)
        assert recorder.resume(state).run == base.run.name and state["w"][0] == 0.5
        assert (recorder.record(state).created_by, run.info().created_by) == ("ada", "ada")
    assert [(fork.project, fork.name) for fork in base.run.forks()] == [(own, "tuned")]
    assert (
        ExperimentRun(base.run.name, mode="read", token=new_token(any_database, "read")["token"]).forks()
        == []
    )
    reached = any_database.request("GET", "/v1/projects", token=token["token"]).json()["items"]
    assert [each["name"] for each in reached] == [project, own]
    with pytest.raises(AuthError, match="write role"):
        ExperimentRun(f"{project}/mine", token=token["token"])

    assert any_database.cli("token", "grant", project, token["id"], "--role", "write").returncode == 0
    ExperimentRun(f"{project}/mine", token=token["token"]).finish()
    assert any_database.cli("token", "revoke", project, token["id"]).returncode == 0
    with pytest.raises(AuthError):
        team(token=token["token"]).runs()
    assert len(Project(own, token=token["token"]).runs()) == 1


def test_a_fork_restarts_without_its_parents_project_but_not_as_anothers_fork(
    service, save, team, project, new_token
):
    save("base", 1, 2)
    for version, alias in enumerate(("llama", "mistral"), 1):
        team().set_alias(alias, f"{project}/base@{version}")
    token = new_token(service, "write", of=f"{project}-own", also={project: "read"})["token"]

    def start(parent, name="tuned"):
        with ExperimentRun(f"{project}-own/{name}", parent=f"{project}{parent}", token=token) as run:
            return run.info().parent

    assert start("@llama") == f"{project}/base@1"
    with pytest.raises(Conflict, match="is a fork of"):
        start("@mistral")
    team().delete(force=True)
    assert start("@llama") == start("/base@latest") == f"{project}/base@1"
    for parent in ("@llama", "/base@1"):
        with pytest.raises(AuthError):
            start(parent, "new")


def test_nobody_gives_a_role_in_a_project_that_is_not_theirs(service, project, new_token):
    mine, theirs = new_token(service, "admin"), new_token(service, "admin", of=f"{project}-b")
    body = {"role": "read", "also": {f"{project}-b": "read"}}
    assert (
        service.request("POST", f"/v1/projects/{project}/tokens", json=body, token=mine["token"]).status
        == 403
    )
    path = f"/v1/projects/{project}/tokens/{theirs['id']}"
    assert service.request("DELETE", path, token=mine["token"]).status == 404
    assert service.request("PUT", path, json={"role": "read"}, token=theirs["token"]).status == 403


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_a_deleted_project_frees_its_bytes_and_its_name_and_keeps_its_log(
    backend, new_service, save, team, project, new_token
):
    service = new_service(backend, MILEPOST_GC_GRACE_SECS="0", MILEPOST_URL_TTL_SECS="2")
    recorder, token = save("run", 1, 2, 3, 4), new_token(service, "admin", name="grace")
    recorder.delete(1)
    recorder.run.prune(Retention(keep_last=2))
    recorder.run.rewind(3)
    team().set_alias("production", f"{project}/run@3")
    save("other").run.finish()
    assert service.cli("rm", f"{project}/other", "--yes").returncode == 0
    assert service.cli("rm", f"{project}/", "--yes").returncode == 2
    with pytest.raises(Conflict, match="alias production"):
        team().delete()
    team(token=token["token"]).delete(force=True)
    with pytest.raises(NotFound):
        recorder.record({"a": 1})
    assert json.loads(service.cli("ls", "--json").stdout) == []
    eventually(lambda: service.cli("admin", "gc").returncode == 0 and not service.store().sizes())
    logged = [
        (each["action"], each["by"]) for each in json.loads(service.cli("audit", project, "--json").stdout)
    ]
    actions = (
        "token.created",
        "checkpoint.deleted",
        "run.pruned",
        "run.rewound",
        "alias.moved",
        "run.deleted",
    )
    assert logged == [*((action, "admin") for action in actions), ("project.deleted", "grace")]

    save("run")
    with pytest.raises(AuthError, match="revoked"):
        team(token=token["token"]).runs()
    heir = team(token=new_token(service, "admin")["token"])
    assert heir.aliases() == {} and [each.action for each in heir.audit_log()] == ["token.created"]


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_run_records_where_it_came_from(service, project, tmp_path, monkeypatch, mode):
    (repository := tmp_path / "code").mkdir()
    (repository / "train.py").write_text(
        "import milepost, numpy, sys\n"
        "run = milepost.ExperimentRun(sys.argv[1], labels=['sweep'], notes='a first try')\n"
        "run.annotate(labels='kept')\n"
    )

    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@test.invalid", *arguments]
        return subprocess.check_output(command, cwd=repository, text=True).strip()

    for command in ("init -qb work", "add .", "commit -qm start"):
        git(*command.split())
    monkeypatch.setenv("MILEPOST_MODE", mode)
    for name, switch in (("told", ""), ("silent", "off")):
        monkeypatch.setenv("MILEPOST_PROVENANCE", switch)
        done = forking.run(
            [sys.executable, repository / "train.py", f"{project}/{name}", "--hf-token", "abc"]
        )
        assert done.returncode == 0, done.stderr
    monkeypatch.delenv("MILEPOST_MODE")
    assert service.cli("sync", "--from", tmp_path / "cache").returncode == 0 or mode == "online"
    silent, told = Project(project).runs(labels=["sweep", "kept"])
    found = told.provenance
    assert (found.git_commit, found.git_branch, found.git_dirty) == (git("rev-parse", "HEAD"), "work", False)
    assert found.command[2:] == ["--hf-token", "***"] and found.versions["numpy"] == np.__version__
    assert (silent.provenance, told.notes) == (None, "a first try")

    assert service.cli("annotate", f"{project}/told", "--notes", "\x1b[2Jbetter").returncode == 0
    ExperimentRun(f"{project}/told", notes="a first try").finish()
    shown = service.cli("info", f"{project}/told").stdout
    assert "\\x1b[2Jbetter" in shown and f"{found.git_commit} on work" in shown


@pytest.mark.parametrize(
    "line",
    [
        "--token SECRET",
        "--hf_token=SECRET",
        "--wandb-api-key SECRET",
        "--apiKey=SECRET",
        "--aws-secret-access-key SECRET",
        "+db.password=SECRET",
        "HF_TOKEN=SECRET",
        "--data s3://key:SECRET@bucket/x",
        "--url https://host/file?X-Amz-Signature=SECRET",
        """--options {"lr":1,"api_key":"SECRET"}""",
        "--env A=1,PASSWORD=SECRET",
        "--login hf_SECRETabcdefghijklmnop",
        "--notify https://hooks.slack.com/services/SECRET",
        "--x SECRET-of-the-environment",
        "--api-keys SECRET",
        "--hf_token_write SECRET",
        "--opts wandb.api_key SECRET",
        "--db postgres://user:a/SECRET@host/name",
        "--notify https://discord.com/api/webhooks/1/SECRET",
        "--x eyJhbGciOiJIUzI1NiJ9.e30.SECRET",
        r"""--options {"password":"a\"SECRET"}""",
        ["--header", "Authorization: token SECRET"],
        ["-c", "python train.py --token SECRET"],
    ],
)
def test_secrets_in_arguments_are_hidden(line, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_KEY", "SECRET-of-the-environment")
    assert "SECRET" not in str(without_secrets(line.split() if isinstance(line, str) else line))


def test_other_arguments_stay():
    line = "train.py --tokenizer gpt2 --max_tokens=5 --pad_token <pad> --use-auth --lr 0.1"
    line += " hf_trainer_sharded_example.py milepost://p/run@1 http://host:80/a@b monkey island"
    assert without_secrets(line.split()) == line.split()
    assert len(without_secrets(["a" * 20_000] * 5)) == 2
