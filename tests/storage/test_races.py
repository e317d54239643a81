"""Real threads, real transactions and a real store, with collection running flat out in another replica."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import sqlalchemy as sa

from milepost import RemoteCheckpointRecorder
from milepost_core.format.chunk import digest_of
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.references import Address
from milepost_core.protocol.uploads import Offer
from milepost_server.db.catalog import runs
from milepost_server.db.chunks import leases, uploads
from milepost_server.db.chunks.uploads import UploadKey
from tests.storage.collector import EAGER, nudged, weights


@pytest.fixture
def collector(collector_of, shared_service, project, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    return collector_of(shared_service("postgres-minio", **EAGER)).begin(project)


def test_an_offer_races_the_collection_of_the_same_chunks(collector, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "1GB")
    writers = [
        RemoteCheckpointRecorder(open_run(f"w{n}"), delta_threshold_bytes=0, full_every=3) for n in range(2)
    ]
    monkeypatch.setenv("MILEPOST_CACHE_DIR", "/dev/null/none")
    readers = [RemoteCheckpointRecorder(open_run(f"w{n}", mode="read")) for n in range(2)]
    done = threading.Event()

    def collect_flat_out():
        while not done.is_set():
            collector.collect()

    def churn(writer, reader):
        """Each save offers just what the last deletion has released. Returns which ones had to send it."""
        sent = []
        for turn in range(30):
            state = {"same": weights(0), "moving": nudged(weights(1), turn % 2)}
            entry = writer.record(state)
            assert {n: a.tobytes() for n, a in reader.load().items()} == {
                n: a.tobytes() for n, a in state.items()
            }
            writer.delete(entry.version)
            sent.append(entry.stored_bytes > 300_000)
        return sent

    with ThreadPoolExecutor(4) as pool:
        collecting = [pool.submit(collect_flat_out) for _ in range(2)]
        try:
            sent = [flag for flags in pool.map(churn, writers, readers) for flag in flags]
        finally:
            done.set()
        for each in collecting:
            each.result()
    assert set(sent) == {True, False}
    collector.assert_nothing_is_left()


def test_two_uploaders_of_one_chunk_end_with_one_object_that_serves_both(collector, new_proxy, open_run):
    proxy = new_proxy(collector.service.url)
    recorders = [RemoteCheckpointRecorder(open_run(name, url=proxy.url)) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        for seed in range(10):
            # Both have sent their object before either confirms it, and then they confirm at once.
            both = threading.Barrier(2, timeout=30)
            proxy.fault(
                lambda e: e.path.endswith("/confirmations"),
                lambda _, on, both=both: (both.wait(), on())[1],
                2,
            )
            entries = list(pool.map(lambda recorder, seed=seed: recorder.record(weights(seed)), recorders))
            assert sorted(entry.stored_bytes > 1000 for entry in entries) == [False, True]
            winner = max(range(2), key=lambda index, entries=entries: entries[index].stored_bytes)
            recorders[winner].delete(entries[winner].version)
            collector.collect()
            assert np.array_equal(recorders[1 - winner].load(), weights(seed))
            assert len(collector.objects()) == 2  # with the manifest
            recorders[1 - winner].delete(entries[1 - winner].version)
    collector.assert_nothing_is_left()


def test_collection_cannot_mark_a_chunk_whose_pin_is_just_being_committed(collector, open_run):
    """What chance rarely finds: the offer has seen the chunk, but its pin is not yet visible."""
    recorder, database = RemoteCheckpointRecorder(open_run()), collector.replica.database
    recorder.delete(recorder.record(weights(0)).version)
    digest, offering = digest_of(weights(0).tobytes()), threading.current_thread()
    upload = UploadKey(runs.find(database, Address.parse(recorder.run.name)), "paused")
    uploads.open_or_renew(database, upload, 300)

    with ThreadPoolExecutor(1) as pool:

        def collect_first(_):
            if threading.current_thread() is offering:
                wait([pool.submit(collector.collect)], timeout=1.5)

        sa.event.listen(sa.Engine, "commit", collect_first)
        try:
            assert uploads.offer(database, upload, Offer([digest])).missing == []
        finally:
            sa.event.remove(sa.Engine, "commit", collect_first)
    assert [key.split("/")[1] for key in collector.objects()] == [digest]


def test_a_load_waits_for_no_lock_and_a_writer_for_no_other_writer(collector, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")  # a request that waited would fail, and not be sent again
    recorder, database = RemoteCheckpointRecorder(open_run()), collector.replica.database
    recorder.record(weights(0))
    project = collector.run("run").project
    with database.exclusive(project.id):
        assert np.array_equal(RemoteCheckpointRecorder(open_run(mode="read")).load(), weights(0))
    with database.shared(project.id, "another-run"):
        assert recorder.record(weights(1)).version == 2


def test_a_lease_is_not_granted_on_an_entry_that_is_collected_meanwhile(collector, open_run):
    recorder, run = RemoteCheckpointRecorder(open_run()), collector.run("run")
    for seed in range(2):
        recorder.record(weights(seed))

    def delete_first(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO leases") and len(recorder.entries()) == 2:
            recorder.delete(2)
            collector.collect()

    sa.event.listen(sa.Engine, "before_cursor_execute", delete_first)
    try:
        assert leases.take(collector.replica.database, run, Selector(), 60).lease.entry.version == 1
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", delete_first)


def test_writers_side_by_side_keep_to_the_quota(collector, open_run, project):
    recorders = [RemoteCheckpointRecorder(open_run(f"w{n}")) for n in range(8)]
    collector.service.request("PUT", f"/v1/projects/{project}/quota", json={"quota_bytes": 1_100_000})
    with ThreadPoolExecutor(8) as pool:
        saves = [pool.submit(each.record, weights(seed)) for seed, each in enumerate(recorders)]
    assert (
        sorted(getattr(save.exception(), "code", "") for save in saves) == [""] * 3 + ["quota_exceeded"] * 5
    )
    for _ in range(2):  # before and after the charges are folded
        (listed,) = collector.service.request("GET", "/v1/projects").json()["items"]
        assert listed["used_bytes"] == sum(
            save.result().stored_bytes for save in saves if not save.exception()
        )
        collector.collect()
