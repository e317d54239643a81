import concurrent.futures
import contextlib
import shutil
import sqlite3
from pathlib import Path

import fsspec
import pytest
import safetensors.numpy

import milepost
from milepost import (
    AuthError,
    CheckpointNotFound,
    Conflict,
    InvalidRequest,
    RemoteCheckpointRecorder,
    Retention,
)


def test_an_alias_names_one_checkpoint_wherever_a_reference_is_taken(
    service, save, team, project, open_run, tmp_path
):
    first, second = save("first", 0.1, 0.2), save("second", 0.3)
    alias = f"{project}@production"
    team().set_alias("production", f"{project}/first@best:acc:min")
    assert team().set_alias("production", team().best("acc", "max")).checkpoint == f"{project}/second@1"
    assert milepost.load(alias)["w"][0] == 0.3
    assert [path.name for path in milepost.download(alias).iterdir()] == ["second-1.safetensors"]
    assert first.diff(1, alias).changed == ["w"]
    assert service.cli("pull", alias, tmp_path / "out").returncode == 0
    sent = service.request("GET", f"/v1/projects/{project}/aliases/production/download").data
    assert sent == fsspec.filesystem("milepost").cat(f"{alias}/second-1.safetensors")
    assert fsspec.filesystem("milepost").ls(alias, detail=False) == [f"{alias}/second-1.safetensors"]
    assert safetensors.numpy.load(sent)["w"][0] == 0.3
    assert RemoteCheckpointRecorder(open_run("fork", parent=alias)).resume({"w": None}).run == second.run.name
    team().set_alias("production", f"{project}/first@1")
    assert open_run("fork", parent=alias).info().parent == f"{project}/second@1"
    with pytest.raises(CheckpointNotFound, match="no alias staging"):
        milepost.load(f"{project}@staging")
    for name, reference in (
        ("best", f"{project}/first@1"),
        ("12", f"{project}/first@1"),
        ("x", "other/first@1"),
    ):
        with pytest.raises(InvalidRequest):
            team().set_alias(name, reference)


def test_of_moves_that_expect_the_same_place_one_wins(any_database, save, team, project, new_token):
    save("run", *range(9))
    release = team(token=new_token(any_database, "write", name="release bot")["token"])
    start = team().set_alias("production", f"{project}/run@1", expected="none").checkpoint

    def move(version):
        with contextlib.suppress(Conflict):
            return release.set_alias("production", f"{project}/run@{version}", expected=start).checkpoint

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(move, range(2, 10)))
    assert (
        any_database.cli("alias", "rollback", f"{project}@production", "--expected", winner).returncode == 0
    )
    with pytest.raises(Conflict, match=f"names {start}"):
        team().remove_alias("production", expected=winner)
    team().remove_alias("production")
    moves = team().alias_history("production")
    assert [(move.previous, move.checkpoint, move.moved_by) for move in moves] == [
        (None, start, "admin"),
        (start, winner, "release bot"),
        (winner, start, "admin"),
        (start, None, "admin"),
    ]
    assert team().aliases() == {} and team().rollback_alias("production").checkpoint == start
    with pytest.raises(AuthError):
        team(token=new_token(any_database, "read")["token"]).set_alias("production", winner)


def test_a_move_whose_answer_was_lost_is_made_once(service, save, team, project, proxy):
    save("run", 1, 2)
    for version in (1, 2):
        team().set_alias("production", f"{project}/run@{version}")
    proxy.fault(
        lambda exchange: exchange.method == "PUT", lambda exchange, forward: forward() and None, times=1
    )
    assert team().rollback_alias("production").checkpoint == f"{project}/run@1"
    assert len(team().alias_history("production")) == 3


def test_nothing_deletes_what_an_alias_names(any_database, save, team, project):
    recorder = save("run", 1, 2, 3, 4)
    for version in (1, 2, 3):
        team().set_alias("production", f"{project}/run@{version}")
    kept = {each.version: each.reasons[0] for each in recorder.run.prune(Retention(keep_last=1)) if each.keep}
    assert kept == {
        2: "the alias production may be rolled back to it",
        3: "the alias production names it",
        4: "the latest",
    }
    recorder.run.rewind(2)
    assert milepost.load(f"{project}@production")["w"][0] == 3
    with pytest.raises(Conflict, match="has the alias production"):
        recorder.delete(3, force=True)
    assert any_database.request("DELETE", f"/v1/projects/{project}/runs/run?force=true").status == 409
    recorder.delete(2)
    with pytest.raises(CheckpointNotFound, match="has been deleted"):
        team().rollback_alias("production")
    team().remove_alias("production")
    recorder.delete(3)


def test_a_server_follows_an_alias_that_another_replica_moves(new_service, save, team, project):
    first = new_service("postgres-minio")
    second = new_service(**{name: value for name, value in first.env.items() if "_DIR" not in name})
    save("run", 1, 2, 3)
    followed = team(url=first.url).follow_alias("production", timeout=60)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for version in (2, 1):
            waiting = pool.submit(next, followed)
            team(url=second.url).set_alias("staging", f"{project}/run@3")
            team(url=second.url).set_alias("production", f"{project}/run@{version}")
            assert waiting.result().version == version
    done = first.cli("follow", f"{project}@production", "--timeout", "0.1")
    assert (done.stdout, "has not moved" in done.stderr) == (f"{project}/run@1 (step 1)\n", True)


@pytest.mark.parametrize("backup", [False, True])
def test_the_store_alone_restores_aliases_the_log_and_the_search(
    new_service, save, team, project, new_token, tmp_path, backup
):
    service = new_service()
    data, recorder = Path(service.env["MILEPOST_DATA_DIR"]), save("run", 1, 2, 3, labels=["x"], notes="why")
    guest = new_token(service, "write", of="other", also={project: "write"})
    team().set_alias("staging", f"{project}/run@1")
    with milepost.ExperimentRun("doomed/run") as run:
        RemoteCheckpointRecorder(run).record({"a": 1})
    recorder.run.finish()
    service.kill()
    shutil.copytree(data, tmp_path / "backup", ignore=shutil.ignore_patterns("blobs"))
    service.start()
    for version in (1, 2):
        team().set_alias("production", f"{project}/run@{version}")
    team().remove_alias("staging")
    service.request("DELETE", f"/v1/projects/{project}/tokens/{guest['id']}")
    milepost.Project("doomed").delete()
    milepost.ExperimentRun("doomed/namesake").finish()

    def state():
        found = team().runs(labels="x", sort="acc")
        about = [(run.notes, run.metrics, run.created_by, run.provenance) for run in found]
        others = (
            [run.name for run in milepost.Project("doomed").runs()],
            milepost.Project("doomed").audit_log(),
        )
        return team().aliases(), team().alias_history("production"), team().audit_log(), about, others

    before = state()
    service.kill()
    for path in data.glob("milepost.db*"):
        path.unlink()
    assert service.cli("admin", "extract", f"{project}@production", tmp_path / "out").stdout.startswith(
        f"Wrote {project}/run@2"
    )
    assert "doomed" not in service.cli("admin", "extract").stdout
    if backup:
        shutil.copytree(tmp_path / "backup", data, dirs_exist_ok=True)
    assert service.cli("admin", "recover").returncode == 0
    service.start()
    assert state() == before
    assert team().rollback_alias("production").checkpoint == f"{project}/run@1"
    with pytest.raises(AuthError):
        team(token=guest["token"]).runs()
    assert service.cli("admin", "scrub").returncode == 0


def test_a_damaged_journal_entry_sends_no_alias_to_another_checkpoint(
    new_service, save, team, project, tmp_path
):
    service = new_service()
    data, run = Path(service.env["MILEPOST_DATA_DIR"]), save("run", 1, 2).run
    uid = run.info().id
    run.finish()
    for version in (1, 2):
        team().set_alias("production", f"{project}/run@{version}")
    service.kill()
    for path in data.glob("milepost.db*"):
        path.unlink()
    records = data / "blobs/_milepost/records"
    (last_move,) = records.glob("*--2-*")
    last_move.write_bytes(b"damaged")
    extracted = service.cli("admin", "extract", f"{project}@production", tmp_path / "out")
    assert extracted.stdout.startswith(f"Wrote {project}/run@2")
    for path in records.glob(f"*-{uid}-0-*"):  # the run loses its name
        path.write_bytes(b"damaged")
    service.cli("admin", "recover")
    with contextlib.closing(sqlite3.connect(data / "milepost.db")) as sql:
        assert sql.execute("SELECT retention_due_at FROM runs").fetchall() == [(None,)]
    service.start()
    save("run", 8, 9)
    assert milepost.load(f"{project}@production")["w"][0] == 2
    assert team().rollback_alias("production").checkpoint == f"{project}/recovered-{uid}@1"


def test_a_follower_goes_on_in_a_project_that_was_made_anew(service, save, team, project):
    save("old", 1, 2)
    for version in (1, 2):
        team().set_alias("production", f"{project}/old@{version}")
    followed = team().follow_alias("production", timeout=20)
    assert next(followed).run == f"{project}/old"
    team().delete(force=True)
    save("new", 1)
    team().set_alias("production", f"{project}/new@1")
    assert next(followed).run == f"{project}/new"
