"""Joint saves through outages, dead ranks and lost databases."""

import json

import numpy as np
import pytest

import milepost
from milepost import RemoteCheckpointRecorder
from milepost._save import waiting
from milepost.integrations import dcp
from milepost_core.protocol import wire
from milepost_core.protocol.uploads import PartCommit
from milepost_server.db import tables
from milepost_server.usecases import joining
from tests.ranks.states import blank, same, shard, whole
from tests.rig.proxy import Reply
from tests.rig.waiting import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "1")
    monkeypatch.setattr(waiting, "_GRACE_SECS", 0.5)


def save_later(job, step):
    def save(rank, recorder):
        state = {"w": shard(whole(step), rank, len(job.recorders)), "replica": whole(-step % 9, (1100, 1000))}
        future = dcp.async_save(state, recorder, step=step)
        state["w"].shards[0][1].value[:] = 0  # training goes on
        return future

    return job.all(save)


def spooled(disk):
    return list(disk.glob("spool/*/*.save"))


def end_with_a_part_in_the_spool(job, step):
    job.proxies[1].go_down()
    save_later(job, step)
    with pytest.raises(milepost.ServiceUnavailable, match=r"1 save\(s\).* wait in"):
        job.recorders[1].run.finish()
    with pytest.raises(milepost.ServiceUnavailable, match="the part of rank 1 did not arrive") as raised:
        job.recorders[0].run.finish()
    assert raised.value.code == "rank_lost"


@pytest.mark.parametrize("cut_off", [[1], [0, 1]])
def test_an_outage_is_spooled_and_every_save_is_committed_in_order(cut_off, any_database, new_job, open_run):
    job = new_job(any_database, 2)
    for rank in cut_off:
        job.proxies[rank].go_down()
    futures = [save_later(job, step) for step in (1, 2, 3)]
    eventually(lambda: len(spooled(job.disks[1])) == 3)
    reader = RemoteCheckpointRecorder(open_run(mode="read"))
    assert reader.entries() == []
    assert [each.run.pending().saves for each in job.recorders] == [3, 3]
    for proxy in job.proxies:
        proxy.mend()
    assert [[future.result(60).version for future in each] for each in futures] == [[1, 1], [2, 2], [3, 3]]
    for step in (1, 2, 3):
        loaded = reader.load(step=step)
        assert np.array_equal(loaded["w"], whole(step))
        assert np.array_equal(loaded["replica"], whole(-step % 9, (1100, 1000)))
    assert not spooled(job.disks[1])


def test_a_lone_save_after_a_joint_one_is_committed_after_it(service, new_job, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "20")
    job = new_job(service, 2)
    reached, release = job.proxies[1].stall(lambda exchange: "/parts/" in exchange.path)
    joint = save_later(job, 1)[0]
    lone = job.recorders[0].record_async({"w": 1}, step=2)
    assert reached.wait(30)
    eventually(lambda: sum(each.path.endswith("/parts") for each in job.proxies[0].exchanges) > 3)
    release.set()
    assert (joint.result(30).version, lone.result(30).version) == (1, 2)


def test_the_next_job_on_those_machines_completes_the_save_and_resumes_from_it(collector, new_job):
    end_with_a_part_in_the_spool(first := new_job(collector.service, 2), 5)
    collector.expire_leases_by(3600)
    collector.collect()

    def resume(rank, recorder):
        entry = recorder.resume(into := {"w": blank(rank, 2)})
        return entry.step, same(into["w"], shard(whole(5), rank, 2))

    assert new_job(collector.service, 2, first.disks).all(resume) == [(5, True), (5, True)]


@pytest.mark.parametrize("why", ["time", "a later attempt"])
def test_a_part_that_never_arrives_is_reported_and_collected(why, collector, new_job, open_run, caplog):
    end_with_a_part_in_the_spool(job := new_job(collector.service, 2), 5)
    recorder = RemoteCheckpointRecorder(open_run())
    assert recorder.resume({"w": None}) is None
    assert "the save at step 5 is not a checkpoint" in caplog.text
    assert "it lacks the part of rank 1" in caplog.text
    if why != "time":
        recorder.record({"w": 1})
    collector.expire_leases_by(3600 if why != "time" else 90_000)
    collector.collect()
    (message,) = recorder.run.messages()
    assert (message.level, message.text) == (
        "error",
        "the save at step 5 was given up: the part of rank 1 never arrived",
    )

    late = collector.service.cli("sync", env={"MILEPOST_CACHE_DIR": str(job.disks[1])})
    assert "was given up" in late.stdout + late.stderr
    for entry in recorder.entries():
        assert entry.step is None
        recorder.delete(entry.version)
    collector.assert_nothing_is_left()


def test_a_rank_that_fails_for_good_tells_the_others(collector, new_job):
    job = new_job(collector.service, 2)
    problem = b'{"title": "", "status": 413, "detail": "past the quota", "code": "quota_exceeded"}'
    job.proxies[1].fault(lambda exchange: "/parts/" in exchange.path, lambda *_: Reply(413, problem))
    for future in save_later(job, 5):
        assert "past the quota" in str(future.exception(30))
    for recorder in job.recorders:
        with pytest.raises(milepost.RecorderError, match=r"at step 5 failed: .*past the quota"):
            recorder.wait()
    for raised in job.each(lambda rank, recorder: dcp.save({"w": shard(whole(1), rank, 2)}, recorder)):
        assert (type(raised), raised.code) == (milepost.TooLarge, "quota_exceeded")
    collector.assert_nothing_is_left()


def test_a_blocking_save_that_one_rank_cannot_send_raises_on_all_and_leaves_nothing(collector, new_job):
    job = new_job(collector.service, 2)
    job.proxies[1].go_down()
    for raised in job.each(lambda rank, recorder: dcp.save({"w": shard(whole(1), rank, 2)}, recorder)):
        assert isinstance(raised, milepost.ServiceUnavailable)
    collector.assert_nothing_is_left()


def test_a_future_does_not_wait_for_ever_for_a_silent_rank(new_service, new_job):
    job = new_job(new_service(MILEPOST_LEASE_SECS="1"), 2)
    job.proxies[1].go_down()
    assert save_later(job, 5)[0].exception(30).code == "rank_lost"
    save_later(job, 6)  # training goes on all the same
    job.proxies[1].mend()
    for recorder in reversed(job.recorders):
        recorder.wait()
    assert [entry.step for entry in recorder.entries()] == [5, 6]


def test_collection_commits_a_save_whose_last_request_was_cut_off(collector, new_job, monkeypatch):
    job = new_job(collector.service, 2)
    held = []
    job.proxies[1].fault(
        lambda exchange: "/parts/" in exchange.path, lambda exchange, _: held.append(exchange.body)
    )
    futures = save_later(job, 5)
    eventually(lambda: held and job.recorders[0]._connection.session().outbox.saves.waiting)
    (upload,) = collector.rows(tables.uploads)
    key = joining.UploadKey(collector.run("run"), upload.request_id)
    with monkeypatch.context() as patch:
        patch.setattr(joining, "_finish", lambda *_: None)
        joining.add_part(collector.replica, key, 1, wire.parse(PartCommit, json.loads(held[0])))
    assert not futures[0].done()
    eventually(lambda: (collector.expire_leases_by(3600), collector.collect(), futures[0].done())[2])
    assert np.array_equal(job.recorders[0].load()["w"], whole(5))


def test_the_bucket_alone_brings_a_joint_save_back(new_service, new_job, open_run, tmp_path):
    service = new_service()
    job = new_job(service, 3)
    save_later(job, 5)[0].result(30)
    service.kill()
    for file in (service.folder / "data").glob("*.db*"):
        file.unlink()
    assert service.cli("admin", "recover").returncode == 0
    service.start()
    assert service.cli("admin", "gc", env={"MILEPOST_GC_GRACE_SECS": "0"}).returncode == 0
    assert service.cli("admin", "scrub").returncode == 0
    assert np.array_equal(RemoteCheckpointRecorder(open_run(mode="read")).load()["w"], whole(5))
