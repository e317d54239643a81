import contextlib
import json
import shutil
import sqlite3
import time
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa

from milepost import (
    IntegrityError,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
    StepRecord,
    TooLarge,
)
from milepost_core.format import journal
from milepost_server.db import tables
from milepost_server.db.catalog import holders, projects
from tests.storage.collector import EAGER, Collector, nudged, weights

BIG = 400_000
RELEASED = Path(__file__).parents[1] / "frozen/0.1.0/data/blobs"


def admin(service, *arguments, code=0):
    done = service.cli("admin", *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if done.stdout else done.stderr


def catalogue(service, project):
    """All that the API says of a project, except what changes with the clock."""

    def items(path):
        return service.request("GET", f"/v1/projects/{project}/runs{path}").json()["items"]

    return [
        (
            run | {"heartbeat_at": 0},
            items(f"/{run['name']}/attempts"),
            items(f"/{run['name']}/checkpoints?superseded=1"),
        )
        for run in items("")
    ]


def wait_until_ready(service):
    deadline = time.monotonic() + 30
    while service.request("GET", "/readyz").status != 200:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def lose_database(service, backend_env, backend):
    service.kill()
    for path in (service.folder / "data").glob("milepost.db*"):
        path.unlink()
    if "postgres" in backend:
        service.env |= backend_env("postgres-folder")


def purge(service, project):
    """Collect as if outdated records had lain for long. Returns how many records are left."""
    with contextlib.closing(Collector(service, project)) as collector:
        collector.collect()
        with collector.replica.database.write() as sql:
            sql.execute(
                sa.update(tables.records).where(tables.records.c.outdated_at > 0).values(outdated_at=1)
            )
        collector.collect()
        return len(list(collector.replica.store.listing(journal.PREFIX)))


def copy_sqlite(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as old,
        contextlib.closing(sqlite3.connect(target)) as new,
    ):
        old.backup(new)


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio", "postgres-seaweedfs"])
def test_the_store_alone_brings_back_projects_runs_entries_and_tags(
    backend, new_service, backend_env, open_run, project, empty_cache
):
    service, first = new_service(backend, **EAGER), weights(1, BIG)
    with open_run(config={"lr": 0.1}, retention=Retention(keep_last=9)) as run:
        recorder = RemoteCheckpointRecorder(run)
        for step in range(1, 6):
            recorder.record(nudged(first, step), "w", step=step, metrics={"loss": 1 / step, "odd": np.nan})
        recorder.tag(2, "good")
        recorder.tag(3, "good", move=True)
        recorder.delete(1)  # the base of the others
        recorder.delete(5)
        run.rewind(3)
    with open_run("gone") as doomed:
        RemoteCheckpointRecorder(doomed).record(weights(2))
    service.request("DELETE", f"/v1/projects/{project}/runs/gone")
    upload = ("POST", f"/v1/projects/{project}/runs/files/checkpoints")
    service.request(*upload, body=b"a file", headers={"Idempotency-Key": "once"})
    before, objects = catalogue(service, project), service.store().sizes()

    lose_database(service, backend_env, backend)
    service.start()
    for path in ("/readyz", f"/v1/projects/{project}/runs/run/checkpoints/latest"):
        assert service.request("GET", path).json()["code"] == "needs_recovery"
    assert "admin recover" in admin(service, "gc", code=5)
    done = admin(service, "recover")
    assert (done["runs"], done["checkpoints"], service.store().sizes()) == (2, 4, objects)

    wait_until_ready(service)
    assert catalogue(service, project) == before
    assert not admin(service, "recover")["needed"]
    assert (
        service.request(*upload, body=b"a file", headers={"Idempotency-Key": "once"}).json()["version"] == 1
    )
    with contextlib.closing(Collector(service, project)) as collector:
        collector.collect()
        empty_cache()
        recorder = RemoteCheckpointRecorder(open_run())
        assert np.array_equal(recorder.load(best=("loss", "min")), nudged(first, 3))
        assert np.array_equal(recorder.load(version=4), nudged(first, 4))
        assert recorder.record(first).version == 6
        for name in ("run", "files"):
            service.request("DELETE", f"/v1/projects/{project}/runs/{name}?force=true")
        collector.assert_nothing_is_left()
    assert service.request("GET", "/v1/projects").json()["items"][0]["used_bytes"] == 0


def test_the_store_alone_knows_the_best_by_a_logged_metric_and_who_got_the_run_back(
    new_service, backend_env, open_run, project
):
    service = new_service(**EAGER)
    trainer = RemoteCheckpointRecorder(open_run(retention=Retention(keep_best=1, metric="m")))
    for step, value in enumerate([5, 1, 4]):
        if step == 2:
            (idle := RemoteCheckpointRecorder(open_run())).resume({})
        trainer.run.log_metrics(step, {"m": value})
        trainer.record({"step": step}, step=step)
    idle.run.finish()
    assert idle.record({}, step=9).superseded
    before = catalogue(service, project)

    lose_database(service, backend_env, "sqlite")
    admin(service, "recover")
    service.start()
    assert (catalogue(service, project), trainer.run.metrics()) == (before, {})
    trainer.run.log_metrics(3, {"m": 3})
    trainer.record({"step": 3}, step=3)
    trainer.run.finish()
    assert ([entry.step for entry in trainer.entries()], trainer.run.info().state) == ([1, 3], "finished")


@pytest.mark.parametrize("under_a_running_service", [False, True])
def test_an_old_backup_is_mended_without_reusing_a_version(
    under_a_running_service, new_service, open_run, project, tmp_path, monkeypatch, empty_cache
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    service, run = new_service(**EAGER), open_run()
    recorder, database = RemoteCheckpointRecorder(run), service.folder / "data/milepost.db"
    token = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).json()
    run.log_step(StepRecord(1, 0.5))
    recorder.record(weights(1), tags=["old"])
    recorder.record(weights(2))
    recorder.record(weights(1))  # its chunks will outlive it
    copy_sqlite(database, tmp_path / "backup")

    recorder.untag(1, "old")
    recorder.delete(2)
    recorder.delete(3)
    recorder.record(weights(3), tags=["new"])
    recorder.delete(recorder.record(weights(4)).version)
    service.request("DELETE", f"/v1/projects/{project}/tokens/{token['id']}")
    assert purge(service, project) == 9  # the project, the run, two entries and five audit events
    before = catalogue(service, project)

    copy_sqlite(tmp_path / "backup", database)
    if not under_a_running_service:
        service.restart()
    with pytest.raises(ServiceUnavailable):
        recorder.record(weights(2))  # the old database believes that these bytes are stored
    with contextlib.closing(Collector(service, project)) as collector:
        late = collector.replica.database  # as used by a request that was let in before the restore was seen
        with pytest.raises(ServiceUnavailable):
            holders.ensure_run(late, projects.find(late, project), "late", None, 300)
    admin(service, "recover")
    wait_until_ready(service)
    assert catalogue(service, project) == before
    assert recorder.record(weights(2)).version == 6
    empty_cache()
    assert [np.array_equal(recorder.load(version=v), weights(s)) for v, s in [(1, 1), (4, 3), (6, 2)]] == [
        True
    ] * 3
    assert run.steps() == [StepRecord(1, 0.5)]
    assert service.request("GET", "/v1/projects", token=token["token"]).status == 401


def test_records_have_the_fields_of_the_first_release_whatever_becomes_of_the_columns(new_service, open_run):
    def shapes(blobs):
        found = set()
        for fields in (journal.unpack(path.read_bytes()) for path in (blobs / journal.PREFIX).iterdir()):
            for part in filter(None, [fields, fields.get("retention"), *fields.get("attempts", [])]):
                found.add(frozenset(part) - added)
        return found

    added = {"holding", "contested", "job", "returned_to", "contact_at", "logged_metrics", "num_parts"}
    added |= {"late_metrics", "labels", "notes", "provenance", "created_by", "deleted_at", "alias_moves"}
    added |= {"diverged_step", "diverged_attempt", "lost_at"}
    service, recorder = new_service(), RemoteCheckpointRecorder(open_run())
    recorder.tag(recorder.record(1).version, "good")
    assert len(shapes(RELEASED)) == 5
    assert shapes(service.store().root) == shapes(RELEASED)


def test_recovery_names_what_is_damaged_and_frees_nothing_that_it_cannot_account_for(
    new_service, backend_env, open_run, project, empty_cache
):
    service = new_service(**EAGER)
    with open_run() as run:
        recorder, store, added = RemoteCheckpointRecorder(run), service.store(), []
        for seed in (1, 2, 3):
            known = store.sizes()
            recorder.record(weights(seed))
            added.append(max(store.sizes().keys() - known, key=store.sizes().get))
    store.delete(added[0])
    store.write(f"{added[1].rpartition('/')[0]}/{'0' * 16}", store.read(added[1])[:-1] + b"?")  # a bad twin
    (record,) = store.root.glob("_milepost/records/*-3-*")
    record.write_bytes(record.read_bytes()[:-1])
    lose_database(service, backend_env, "sqlite-folder")

    done = admin(service, "recover", code=1)
    assert (done["checkpoints_hit"], len(done["damaged_records"])) == ([f"{project}/run@1"], 1)
    service.start()
    with contextlib.closing(Collector(service, project)) as collector:
        collector.collect()
    assert added[2] in store.sizes()
    recorder = RemoteCheckpointRecorder(open_run())
    assert recorder.record(weights(1)).version == 4
    empty_cache()
    assert [np.array_equal(recorder.load(version=seed), weights(seed)) for seed in (1, 2)] == [True, True]


def test_objects_that_are_put_back_after_a_recovery_are_taken_up(
    new_service, backend_env, open_run, project, empty_cache
):
    service, state = new_service(**EAGER), {"a": weights(1), "b": weights(2)}
    with open_run() as run:
        RemoteCheckpointRecorder(run).record(state)
    store = service.store()
    manifest, chunk, _ = sorted(store.sizes(), key=store.sizes().get)
    away = {key: store.read(key) for key in (manifest, chunk)}
    for key in away:
        store.delete(key)
    lose_database(service, backend_env, "sqlite-folder")
    admin(service, "recover", code=1)
    with contextlib.closing(Collector(service.start(), project)) as collector:
        collector.collect()
        for key, code in [(manifest, 1), (chunk, 0)]:
            store.write(key, away[key])
            admin(service, "scrub", code=code)
        collector.collect()
    empty_cache()
    assert all(
        np.array_equal(state[name], each)
        for name, each in RemoteCheckpointRecorder(open_run()).load().items()
    )


def test_a_store_restored_from_a_copy_is_scrubbed_and_the_catalogue_stays(
    new_service, open_run, project, tmp_path
):
    service, recorder = new_service(**EAGER), RemoteCheckpointRecorder(open_run())
    recorder.record(weights(1))
    blobs = service.store().root
    shutil.copytree(blobs, tmp_path / "copy")
    recorder.tag(1, "keep")
    recorder.record(weights(2))
    purge(service, project)
    service.kill()
    shutil.rmtree(blobs)
    (tmp_path / "copy").rename(blobs)

    assert "admin scrub" in service.start().request("GET", "/readyz").json()["detail"]
    assert "admin scrub" in admin(service, "recover", code=6)
    assert admin(service, "scrub", "--quick", code=1)["checkpoints_hit"] == [f"{project}/run@2"]
    wait_until_ready(service)
    assert [(entry.tags, entry.damaged) for entry in recorder.entries()] == [(["keep"], False), ([], True)]
    assert recorder.record(weights(2)).stored_bytes > 300_000


def test_with_the_wrong_store_nothing_is_served_and_nothing_is_recovered(new_service, open_run, tmp_path):
    for service in [new_service(), new_service()]:
        with open_run(url=service.url) as run:
            RemoteCheckpointRecorder(run).record(1)
        service.kill()
    for wrong, words in [
        (tmp_path / "empty", "does not hold"),
        (tmp_path / "service-0/data/blobs", "another"),
    ]:
        service.env["MILEPOST_STORAGE_URL"] = wrong.as_uri()
        reply = service.restart().request("GET", "/v1/projects")
        assert (reply.status, words in reply.json()["detail"]) == (503, True)
        assert "holds nothing of this database" in admin(service, "recover", code=6)


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_scrub_names_the_checkpoints_hit_and_the_same_bytes_heal_them(
    backend, shared_service, open_run, project, empty_cache
):
    service = shared_service(backend, **EAGER)
    recorder, store, added = RemoteCheckpointRecorder(open_run()), service.store(), []
    saved = [weights(1, BIG), nudged(weights(1, BIG)), weights(2), weights(3)]
    for each in saved:
        known = store.sizes()
        recorder.record(each)
        sizes = store.sizes()
        added.append(max(sizes.keys() - known, key=sizes.get))
    assert admin(service, "scrub", project)["checkpoints_hit"] == []

    data = store.read(added[0])
    store.write(added[0], data[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    store.delete(added[2])
    with contextlib.closing(Collector(service, project)) as collector:
        uid, mirror = added[0].partition("/")[0], collector.replica.store
        mirror.delete([key for key, _ in mirror.listing(journal.PREFIX) if f"-{uid}--0-" in key])
    quick = admin(service, "scrub", project, "--quick", code=1)
    assert (quick["missing"], quick["damaged"], quick["records_rewritten"]) == ([added[2]], [], 1)
    full = admin(service, "scrub", project, code=1)
    assert (full["missing"], full["damaged"], full["records_rewritten"]) == ([added[2]], [added[0]], 0)
    assert full["checkpoints_hit"] == [f"{project}/run@{version}" for version in (1, 2, 3)]
    empty_cache()
    with pytest.raises(IntegrityError):
        recorder.load(version=2)

    other = RemoteCheckpointRecorder(open_run("other"))
    other.record({"a": saved[0], "b": saved[2]})
    assert admin(service, "scrub", project)["checkpoints_hit"] == []
    empty_cache()
    assert all(np.array_equal(recorder.load(version=at + 1), each) for at, each in enumerate(saved))


def test_an_embedded_installation_is_copied_to_postgres_and_s3(new_service, open_run, project, empty_cache):
    old = new_service()
    token = old.request("POST", f"/v1/projects/{project}/tokens", json={"role": "write"}).json()["token"]
    with open_run() as run:
        recorder = RemoteCheckpointRecorder(run)
        run.log_step(StepRecord(1, 0.5))
        recorder.record(weights(1, BIG), tags=["good"])
        recorder.record(nudged(weights(1, BIG)))
        recorder.delete(recorder.record(weights(2)).version)
    before = catalogue(old, project)
    old.stop()

    new, folder = new_service("postgres-minio", **EAGER).restart(), str(old.folder / "data")
    assert admin(new, "copy", folder)["objects"] > 6
    assert "not empty" in admin(new, "copy", folder, code=6)
    shutil.rmtree(folder)
    assert catalogue(new.restart(), project) == before
    empty_cache()
    recorder = RemoteCheckpointRecorder(open_run(token=token))
    assert recorder.record(weights(3)).version == 4
    with contextlib.closing(Collector(new, project)) as collector:
        collector.collect()
    assert np.array_equal(recorder.load(version=2), nudged(weights(1, BIG)))
    assert recorder.run.steps() == [StepRecord(1, 0.5)]
    assert admin(new, "scrub")["checkpoints_hit"] == []


def test_a_save_past_the_quota_is_refused_until_there_is_room(collector, open_run, project):
    service, recorder = collector.service, RemoteCheckpointRecorder(open_run())
    assert "may hold 500.0 kB" in service.cli("quota", project, "0.5MB").stdout
    recorder.record(weights(1))
    with pytest.raises(TooLarge, match="quota") as refusal:
        recorder.record(weights(2))
    assert refusal.value.code == "quota_exceeded"
    plain = service.request("POST", f"/v1/projects/{project}/runs/run/checkpoints", body=weights(2).tobytes())
    assert plain.status == 413
    assert np.array_equal(recorder.load(), weights(1))

    own = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "admin"}).json()["token"]
    assert service.cli("quota", project, "none", env={"MILEPOST_TOKEN": own}).returncode == 4
    recorder.delete(1)
    collector.collect()
    assert recorder.record(weights(2)).version == 2
