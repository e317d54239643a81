import asyncio
import contextlib
import http.client
import json
import sqlite3
import sys
import threading

import pytest

from milepost import AuthError, InvalidRequest, Retention, RunNotFound
from milepost_server.api.waiting import Waiting
from milepost_server.db.database import Database, announce
from tests.rig import forking
from tests.rig.service import Service
from tests.rig.waiting import eventually

HOLDER = """
import sys, time, milepost
recorder = milepost.RemoteCheckpointRecorder(milepost.ExperimentRun(sys.argv[1], mode="attach"))
for entry in recorder.follow(hold=True):
    time.sleep(600)
"""
HELD = "a follower holds it"


def versions(entries):
    return [entry.version for entry in entries]


def is_held(recorder, version):
    return any(HELD in v.reasons for v in recorder.run.prune(dry_run=True) if v.version == version)


@pytest.fixture
def ask(project):
    """Sends a request that waits, and gives a function that reads its answer."""
    with contextlib.ExitStack() as connections:

        def send(service, query="", token=None):
            connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=120)
            connections.callback(connection.close)
            path = f"/v1/projects/{project}/runs/run/follow?wait_secs=30{query}"
            connection.request("GET", path, headers={"Authorization": f"Bearer {token or service.token}"})
            return lambda: json.loads(connection.getresponse().read())

        yield send


def test_it_yields_every_entry_in_order_until_the_end(any_database, open_recorder, threads):
    trainer, reader = open_recorder(), open_recorder(mode="read")
    trainer.record(0, "model")
    seen = [threads.submit(versions, reader.follow(name, timeout=60)) for name in (None, "model")]
    for step in range(6):
        trainer.record_async(step, "model" if step % 2 else "optimizer")
    trainer.run.finish()
    assert [each.result() for each in seen] == [[1, 2, 3, 4, 5, 6, 7], [1, 3, 5, 7]]
    assert (versions(reader.follow(after=5)), versions(reader.follow(after=99))) == ([6, 7], [])


def test_a_timeout_is_an_error_and_a_wrong_argument_is_one_at_the_call(recorder):
    recorder.record(1)
    for timeout in (0, 0.2):
        entries = recorder.follow(timeout=timeout)
        assert next(entries).version == 1
        with pytest.raises(TimeoutError, match="no new checkpoint"):
            next(entries)
    for bad in ({"after": -1}, {"after": "1"}, {"timeout": -1}, {"name": 3}):
        with pytest.raises(InvalidRequest):
            recorder.follow(**bad)


def test_it_goes_on_through_a_resume_and_a_rewind_and_ends_with_a_failure(service, open_recorder):
    first = open_recorder()
    entries = open_recorder(mode="read").follow(timeout=60)
    for step in (1, 2, 3):
        first.record({"step": step}, step=step)
    assert next(entries).version == 1
    first.run.fail("preempted")
    second = open_recorder()
    second.resume({"step": 0})
    second.run.rewind(2)
    second.record({"step": 3}, step=3)
    second.run.fail("for good")
    assert versions(entries) == [2, 4]


def test_it_waits_for_the_last_save_of_a_cancelled_job(recorder, service, project):
    service.request("PATCH", f"/v1/projects/{project}/runs/run", json={"state": "cancelled"})
    with pytest.raises(TimeoutError):
        next(recorder.follow(timeout=0))
    recorder.record(1)
    recorder.run.finish()
    assert (versions(recorder.follow()), recorder.run.info().state) == ([1], "cancelled")


def test_a_deleted_run_is_an_error_even_if_it_has_a_namesake(service, open_recorder, project, ask):
    open_recorder()
    entries, waiting = open_recorder(mode="read").follow(), ask(service)
    service.request("DELETE", f"/v1/projects/{project}/runs/run")
    assert waiting()["code"] == "run_not_found"
    open_recorder().record(1)
    with pytest.raises(RunNotFound, match="deleted"):
        next(entries)


def test_a_page_has_not_ended_while_entries_remain(recorder, service, ask):
    recorder.record(1)
    recorder.record(2)
    recorder.run.finish()
    assert [ask(service, f"&limit={limit}")()["ended"] for limit in (0, 1, 2)] == [False, False, True]
    assert "not a known parameter" in ask(service, "&aftr=1")()["detail"]


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-minio"])
def test_hundreds_wait_at_another_replica_and_none_delays_its_stop(
    backend, shared_service, open_recorder, ask, tmp_path
):
    service, trainer = shared_service(backend), open_recorder()
    with Service(tmp_path / "replica", service.env, forked=True) as replica:
        # More than the service has threads or connections to the database.
        waiting, last = [ask(replica) for _ in range(200)], ask(replica, "&after=1")
        assert replica.request("GET", "/readyz").status == 200
        trainer.record(1)
        assert {answer()["items"][0]["version"] for answer in waiting} == {1}
    # A request that was still waiting when the service's patience ended would have been cut off.
    assert last() == {"items": [], "state": "running", "ended": False, "hold": None}


def test_a_change_in_the_same_process_needs_no_probe(tmp_path):
    marks, has_looked = iter(["unchanged", None]), threading.Event()

    def look():
        has_looked.set()
        return (mark := next(marks)) is None, mark

    def change():
        has_looked.wait()
        with database.write() as sql:
            announce(sql, ("kind", 1))

    async def both():
        waiting = Waiting(database, {"kind": lambda keys: dict.fromkeys(keys, "unchanged")})
        return await asyncio.gather(waiting.wait(("kind", 1), 60, look), asyncio.to_thread(change))

    with contextlib.closing(Database(tmp_path / "db")) as database:
        assert asyncio.run(both())[0]


def test_a_slow_evaluator_that_holds_sees_eight_of_eight(any_database, open_recorder):
    trainer, evaluator = open_recorder(retention=Retention(keep_last=2)), open_recorder(mode="attach")
    entries, seen = evaluator.follow(hold=True), []
    for step in range(8):
        trainer.record(step, step=step)
    trainer.run.finish()
    for entry in entries:
        trainer.run.prune()
        assert is_held(trainer, entry.version)
        assert versions(trainer.entries())[0] == min(entry.version, 7)
        seen.append(evaluator.load(version=entry.version))
    assert (seen, versions(trainer.entries())) == (list(range(8)), [7, 8])


def test_a_hold_covers_its_name_and_ends_with_its_loop(service, open_recorder):
    recorder = open_recorder(retention=Retention(keep_last=1))
    other = recorder.follow(after=3, hold=True)
    recorder.record(0, "model")
    for _ in recorder.follow("model", hold=True):
        for name in ("last", "model", "last", "last"):
            recorder.record(0, name)
        assert versions(recorder.entries()) == [1, 3, 4, 5]
        break
    assert versions(recorder.entries()) == [4, 5]
    other.close()
    assert versions(recorder.entries()) == [5]


def test_a_read_token_follows_but_does_not_hold(recorder, service, project, open_recorder):
    token = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).json()["token"]
    recorder.record(1)
    reader = open_recorder(mode="read", token=token)
    assert next(reader.follow()).version == 1
    with pytest.raises(AuthError, match="write role"):
        reader.follow(hold=True)


def test_a_hold_is_renewed_while_its_process_lives_and_lapses_when_it_dies(new_service, open_recorder):
    service = new_service(MILEPOST_LEASE_SECS="2", MILEPOST_GC_INTERVAL_SECS="0.2")
    trainer = open_recorder(retention=Retention(keep_last=1))
    trainer.record(1)
    holder = forking.Popen([sys.executable, "-c", HOLDER, trainer.run.name], preload=forking.SERVICE)
    try:
        eventually(lambda: is_held(trainer, 1))
        # The first two requests took the hold and fetched the entry. The others come from the loop's body.
        eventually(lambda: service.log().count("/followers/") > 7)
        eventually(lambda: is_held(trainer, 1))
        trainer.record(2)
        trainer.run.finish()
    finally:
        holder.kill()
        holder.wait()
    eventually(lambda: versions(trainer.entries()) == [2])


@pytest.mark.slow
def test_an_outage_ends_no_follower_and_no_hold_but_a_lost_job_does(
    new_service, open_recorder, project, threads
):
    service, path = new_service(), f"/v1/projects/{project}/runs/run"
    service.request("PUT", path, json={"retention": {"keep_last": 1}})
    service.request("PUT", f"{path}/followers/never-renewed?limit=0")
    seen = threads.submit(versions, open_recorder(mode="read").follow(timeout=120))
    service.kill()
    with contextlib.closing(sqlite3.connect(service.folder / "data/milepost.db")) as sql:
        # As if the service had been down for longer than any lease.
        sql.executescript("UPDATE runs SET heartbeat_at = 1; UPDATE followers SET renewed_at = 1")
    service.start()
    for _ in range(2):
        service.request(
            "POST", f"{path}/checkpoints?filename=f", body=b"x", headers={"Milepost-Job": "visitor"}
        )
    assert seen.result() == [1, 2]
    assert service.request("GET", path).json()["state"] == "lost"
