import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from milepost import IntegrityError, RemoteCheckpointRecorder, ServiceUnavailable
from milepost_core.format.chunk import digest_of
from milepost_server.jobs.collect import collect
from tests.rig.proxy import flipped
from tests.rig.waiting import eventually
from tests.storage.collector import EAGER, Collector, nudged, weights

OLD = weights(0)


def recorder_of(run):
    return RemoteCheckpointRecorder(run, delta_threshold_bytes=0)


def key_of(collector, array):
    (key,) = (key for key in collector.objects() if digest_of(array.tobytes()) in key)
    return key


@pytest.mark.parametrize("paused_at", ["/offers", "/urls", "/confirmations", "/commit"])
def test_an_upload_that_counts_on_old_chunks_survives_their_collection(
    paused_at, collector, new_proxy, open_run, empty_cache
):
    proxy = new_proxy(collector.service.url)
    direct, slow = recorder_of(open_run()), recorder_of(open_run(url=proxy.url))
    slow.record({"reused": OLD, "base": weights(1)})
    state = {"reused": OLD, "base": nudged(weights(1))}
    reached, release = proxy.stall(lambda exchange: exchange.path.endswith(paused_at), times=1)
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(slow.record, state)
        assert reached.wait(30)
        direct.delete(1)
        collector.collect()
        release.set()
        assert saving.result().version == 2
    collector.collect()
    empty_cache()
    assert {name: array.tobytes() for name, array in direct.load().items()} == {
        n: a.tobytes() for n, a in state.items()
    }
    direct.delete(2)
    collector.assert_nothing_is_left()


@pytest.mark.parametrize("tensors", [1, 16], ids=["the lease brings the URLs", "they are asked for"])
def test_a_load_outlives_the_deletion_of_its_checkpoint_and_its_run(
    collector, new_proxy, open_run, empty_cache, tensors
):
    def delete_once_leased(exchange, forward):
        answer = forward()
        statuses.append(
            collector.service.request("DELETE", f"/v1/projects/{collector.project}/runs/run").status
        )
        collector.collect()
        return answer

    statuses, proxy = [], new_proxy(collector.service.url)
    writer = recorder_of(open_run())
    writer.record({seed: {"w": weights(seed, 50_000)} for seed in range(tensors)})
    writer.record(saved := {seed: {"w": nudged(weights(seed, 50_000))} for seed in range(tensors)})
    empty_cache()
    proxy.fault(lambda exchange: "/leases" in exchange.path, delete_once_leased, 1)
    loaded = recorder_of(open_run(url=proxy.url, mode="read")).load()
    assert statuses == [204]
    assert all(np.array_equal(loaded[seed]["w"], saved[seed]["w"]) for seed in saved)
    assert any(each.path.endswith("/urls") for each in proxy.exchanges) == (tensors > 1)
    collector.assert_nothing_is_left()


def test_a_fork_loads_after_its_parent_is_deleted(collector, open_run, empty_cache):
    parent = recorder_of(open_run())
    parent.record({"w": OLD})
    fork = recorder_of(open_run("fork", parent=f"{parent.run.name}@latest"))
    assert fork.record({"w": nudged(OLD)}).is_delta()
    assert collector.service.request("DELETE", f"/v1/projects/{collector.project}/runs/run").status == 204
    collector.collect()
    empty_cache()
    state = {"w": None}
    recorder_of(open_run("fork", parent=f"{parent.run.name}@latest")).resume(state)
    assert np.array_equal(state["w"], nudged(OLD))


def test_an_abandoned_upload_is_cleared_once_its_lease_expires(collector, new_proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    proxy = new_proxy(collector.service.url)
    recorder = recorder_of(open_run(url=proxy.url))
    for seed, last_call in enumerate(("/confirmations", "/commit")):
        proxy.fault(lambda e, last=last_call: e.path.endswith(last) or e.method == "DELETE", lambda *_: None)
        with pytest.raises(ServiceUnavailable):
            recorder.record(weights(seed))
    collector.collect()
    assert (recorder.entries(), len(collector.objects())) == ([], 4)
    collector.expire_leases()
    collector.assert_nothing_is_left()


def test_an_upload_whose_lease_has_expired_starts_over(collector, new_proxy, open_run, empty_cache):
    proxy = new_proxy(collector.service.url)
    recorder = recorder_of(open_run(url=proxy.url))

    def expire_first(exchange, forward):
        collector.expire_leases()
        collector.assert_nothing_is_left()
        return forward()

    proxy.fault(lambda exchange: exchange.path.endswith("/commit"), expire_first, times=1)
    assert recorder.record(OLD).version == 1
    empty_cache()
    assert np.array_equal(recorder.load(), OLD)


def test_a_long_transfer_renews_its_lease(collector, new_proxy, open_run):
    proxy, renewals = new_proxy(collector.service.url), []

    def signings():
        return sum(each.path.endswith("/urls") for each in proxy.exchanges)

    def rule(exchange, forward):
        if exchange.path.endswith("/urls") and signings() == 1:
            collector.expire_leases()
            count = len(renewals)
            eventually(lambda: len(renewals) > count + 1)  # the first may have been under way
            collector.collect()
        reply = forward()
        if exchange.method == "PUT" and "/uploads/" in exchange.path:  # have the client renew often
            reply.body = json.dumps(json.loads(reply.body) | {"lease_secs": 0.4}).encode()
            renewals.append(exchange)
        return reply

    proxy.rule = rule
    recorder_of(open_run(url=proxy.url)).record(OLD)
    assert [each.status for each in proxy.exchanges if each.path.endswith("/urls")] == [200, 200]


def test_nothing_is_deleted_while_a_url_could_still_write_it(collector, open_run):
    recorder = recorder_of(open_run())
    recorder.record(OLD)
    recorder.delete(1)
    assert collect(collector.replica).objects_waiting >= len(collector.objects()) == 2
    assert recorder.record(OLD).stored_bytes > 0  # marking is final, so the bytes are sent anew


def test_admin_gc_frees_the_bytes_and_says_how_many(new_service, open_run, project):
    service = new_service(**EAGER)
    recorder = recorder_of(open_run())
    recorder.record(OLD)
    recorder.delete(1)
    held = service.store().sizes()
    with contextlib.closing(Collector(service, project)) as collector:
        collector.expire_urls()
    report = json.loads(service.cli("admin", "gc", "--json").stdout)
    assert (report["objects_deleted"], report["bytes_freed"]) == (len(held), sum(held.values()))
    assert service.store().sizes() == {}


@pytest.mark.parametrize("fault", ["flipped", "missing", "swapped"])
def test_a_damaged_chunk_is_an_error_until_a_save_of_its_bytes_heals_it(
    fault, collector, open_run, empty_cache
):
    recorder, store = recorder_of(open_run()), collector.service.store()
    for state in (OLD, nudged(OLD), {"other": weights(1)}):
        recorder.record(state)
    key = key_of(collector, OLD)
    if fault == "missing":
        store.delete(key)
    else:
        store.write(
            key, flipped(store.read(key)) if fault == "flipped" else store.read(key_of(collector, weights(1)))
        )
    empty_cache()
    with pytest.raises(IntegrityError, match="run@2"):
        recorder.load(version=2)
    assert [entry.damaged for entry in recorder.entries()] == [True, True, False]

    assert recorder_of(open_run("healer")).record(OLD).stored_bytes > OLD.nbytes / 2
    collector.collect()
    empty_cache()
    assert not any(entry.damaged for entry in recorder.entries())
    assert np.array_equal(recorder.load(version=2), nudged(OLD))
    assert key not in collector.objects()


def test_a_base_known_to_be_damaged_is_not_built_upon(collector, open_run, empty_cache, monkeypatch):
    recorder = recorder_of(open_run())
    recorder.record(OLD)
    collector.service.store().delete(key_of(collector, OLD))
    monkeypatch.setenv("MILEPOST_CACHE_DIR", "/dev/null/elsewhere")
    reader = recorder_of(open_run(mode="read"))
    with pytest.raises(IntegrityError):
        reader.load()
    recorder.record(nudged(OLD))
    assert np.array_equal(reader.load(), nudged(OLD))
