import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from milepost import RemoteCheckpointRecorder, Retention, ServiceUnavailable, SpoolFull, StepRecord
from tests.rig.proxy import flipped
from tests.rig.waiting import eventually


@pytest.fixture(autouse=True)
def impatient(isolated, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.3")


def spooled(pattern):
    return sorted(Path(os.environ["MILEPOST_CACHE_DIR"]).rglob(pattern))


def train(recorder, steps):
    for step in steps:
        recorder.run.log_step(StepRecord(step, float(step)))
        recorder.run.log_metrics(step, {"lr": 0.5})
        future = recorder.record_async({"w": np.full(100_000, step)}, step=step)
    return future


def assert_all_arrived(recorder, steps):
    assert (
        [entry.step for entry in recorder.entries()]
        == [record.step for record in recorder.run.steps()]
        == steps
    )
    assert list(recorder.run.metrics()["lr"]) == steps
    assert [set(recorder.load(step=step)["w"]) for step in steps] == [{step} for step in steps]


def leave_a_spool(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    last = train(recorder, [1, 2])
    with pytest.raises(ServiceUnavailable, match=r"step 1 is not stored.* 2 save.*milepost sync"):
        recorder.run.finish()
    assert isinstance(last.exception(0), ServiceUnavailable)
    proxy.mend()


@pytest.mark.parametrize("failing", ["service", "store"])
def test_training_goes_on_through_an_outage_and_all_arrives_in_order(
    failing, new_service, open_run, minio, caplog
):
    service = new_service("sqlite-minio")
    recorder = RemoteCheckpointRecorder(open_run())
    train(recorder, [1]).result()
    server = service if failing == "service" else minio
    server.kill()
    try:
        last = train(recorder, [2, 3, 4])
        with pytest.raises(ServiceUnavailable, match="step 2"):
            recorder.wait()
        pending = recorder.run.pending()
        assert (pending.saves, "cannot reach" in pending.problem, last.done()) == (3, True, False)
        assert pending.spooled_bytes > 3 * 800_000
        assert not any(service.token.encode() in path.read_bytes() for path in spooled("*.*"))
    finally:
        server.start()
    assert last.result(60).version == 4
    assert_all_arrived(recorder, [1, 2, 3, 4])
    assert not recorder.run.pending()
    assert sum("Training goes on" in message for message in caplog.messages) == 1


def test_the_next_process_sends_the_spool_before_it_resumes(proxy, open_run):
    leave_a_spool(proxy, open_run)
    recorder, state = RemoteCheckpointRecorder(open_run()), {"w": None}
    assert (recorder.resume(state).step, state["w"][0]) == (2, 2)
    assert_all_arrived(recorder, [1, 2])
    recorder.run.finish()
    assert spooled("spool/*") == []


def test_sync_shows_and_sends_the_spool(proxy, service, open_run):
    leave_a_spool(proxy, open_run)
    env = {"MILEPOST_CACHE_DIR": os.environ["MILEPOST_CACHE_DIR"]}
    (waiting,) = json.loads(service.cli("sync", "--list", "--json", env=env).stdout)
    assert (waiting["saves"], waiting["url"]) == (2, proxy.url)
    assert service.cli("sync", env=env | {"MILEPOST_TOKEN": "mp_wrong"}).returncode == 1
    assert service.cli("sync", env=env).returncode == 0
    assert_all_arrived(RemoteCheckpointRecorder(open_run(mode="read")), [1, 2])
    assert spooled("spool/*") == []


def test_a_save_whose_answer_was_lost_is_not_doubled_by_the_spool(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.fault(lambda e: e.path.endswith("/commit"), lambda _, forward: (forward(), proxy.go_down())[1])
    train(recorder, [1])
    with pytest.raises(ServiceUnavailable):
        recorder.run.finish()
    assert len(spooled("*.save")) == 1
    proxy.mend()
    again = RemoteCheckpointRecorder(open_run())
    again.resume({"w": None})
    assert_all_arrived(again, [1])


def test_what_arrives_from_a_spool_after_another_machine_has_resumed_is_superseded(
    proxy, open_run, monkeypatch, tmp_path
):
    train(RemoteCheckpointRecorder(open_run()), [0]).result()
    leave_a_spool(proxy, open_run)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "elsewhere"))
        assert RemoteCheckpointRecorder(open_run()).resume({"w": None}).step == 0
    late = RemoteCheckpointRecorder(open_run())
    late.wait()
    assert_all_arrived(late, [0])
    assert [(entry.step, entry.superseded) for entry in late.entries(superseded=True)[1:]] == [
        (1, True),
        (2, True),
    ]


def test_a_damaged_spool_file_is_set_aside_and_never_committed(proxy, service, open_run, caplog):
    leave_a_spool(proxy, open_run)
    last = spooled("*.save")[-1]
    last.write_bytes(flipped(last.read_bytes()))
    with open_run() as run:
        assert RemoteCheckpointRecorder(run).resume({"w": None}).step == 1
    assert f"{last} is damaged" in caplog.text
    env = {"MILEPOST_CACHE_DIR": os.environ["MILEPOST_CACHE_DIR"]}
    assert service.cli("sync", "--discard", run.name, env=env).returncode == 2  # nobody to ask
    assert len(spooled("*.refused")) == 1
    assert service.cli("sync", "--discard", run.name, "--yes", env=env).returncode == 0
    assert spooled("spool/*") == []


def test_a_spool_is_not_sent_to_a_new_run_of_the_same_name(proxy, service, open_run, project):
    leave_a_spool(proxy, open_run)
    service.request("DELETE", f"/v1/projects/{project}/runs/run")
    assert RemoteCheckpointRecorder(open_run()).resume({"w": None}) is None
    assert len(spooled("*.save")) == 2


def test_a_full_spool_raises_and_what_it_had_taken_still_arrives(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "2MB")
    recorder = RemoteCheckpointRecorder(open_run(), delta_threshold_bytes=0)
    train(recorder, [1]).result()
    assert spooled("chunks/*")
    proxy.go_down()
    last = train(recorder, [2, 3, 4])  # two in the spool, and one in memory
    with pytest.raises(SpoolFull, match="MILEPOST_CACHE_BYTES"):
        recorder.record_async({"w": np.zeros(100_000)})
    assert (spooled("chunks/*"), len(spooled("*.save"))) == ([], 2)
    proxy.mend()
    last.result(30)
    assert_all_arrived(recorder, [1, 2, 3, 4])


def test_with_no_usable_disk_logging_raises_past_its_bound_and_the_end_says_what_is_lost(
    proxy, open_run, monkeypatch
):
    monkeypatch.setenv("MILEPOST_CACHE_DIR", "/dev/null/cache")
    monkeypatch.setattr("milepost._telemetry.queue._MEMORY_BYTES", 2000)
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    train(recorder, [1])
    steps = itertools.count(2)
    with pytest.raises(SpoolFull, match="telemetry is being lost"):
        eventually(lambda: recorder.run.log_step(StepRecord(next(steps), 1.0)))
    with pytest.raises(ServiceUnavailable, match=r"lost.*the save at step 1, a batch of telemetry"):
        recorder.run.finish()


def test_a_save_larger_than_the_spool_needs_none_while_the_service_is_up(service, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    recorder = RemoteCheckpointRecorder(open_run())
    train(recorder, [1, 2, 3]).result()
    assert_all_arrived(recorder, [1, 2, 3])


def test_finishing_again_raises_again_until_all_is_stored(proxy, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.go_down()
    train(recorder, [1])
    for ending in (recorder.run.finish, recorder.run.finish, recorder.wait):
        with pytest.raises(ServiceUnavailable):
            ending()
    proxy.mend()
    recorder.run.finish()
    assert_all_arrived(recorder, [1])
    assert recorder.run.info().state == "finished"


def test_an_old_spooled_save_does_not_displace_a_later_one(proxy, open_run, monkeypatch, tmp_path):
    leave_a_spool(proxy, open_run)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "elsewhere"))
        train(RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1))), [9]).result()
    recorder = RemoteCheckpointRecorder(open_run())
    assert recorder.resume({"w": None}).step == 9
    assert [(entry.step, entry.superseded) for entry in recorder.entries(superseded=True)] == [
        (9, False),
        (1, True),
        (2, True),
    ]


def test_a_commit_repeated_after_its_entry_has_gone_adds_nothing(proxy, open_run):
    slow, quick = (RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1))) for _ in range(2))
    proxy.fault(
        lambda e: e.path.endswith("/commit"),
        lambda _, forward: (forward(), quick.record(2), None)[2],
        times=1,
    )
    assert slow.record_async(1).result(30).version == 1
    assert ([entry.version for entry in slow.entries()], slow.load()) == ([2], 2)
