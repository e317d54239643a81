"""What a joint save stores, and what each reader fetches of it."""

import warnings

import numpy as np
import pytest
import safetensors.numpy

import milepost
from milepost import RemoteCheckpointRecorder
from milepost._distributed import joint
from milepost.integrations import dcp
from milepost_core.engine.reader import ManifestReader
from milepost_core.format import manifest, members, summaries
from tests.ranks.states import blank, same, shard, whole
from tests.storage.collector import nudged


@pytest.fixture
def parts_read(monkeypatch):
    counts, parts = [], ManifestReader.parts
    monkeypatch.setattr(
        ManifestReader, "parts", lambda self, digests: (counts.append(len(digests)), parts(self, digests))[1]
    )
    return counts


@pytest.fixture
def alone(open_run):
    return lambda: RemoteCheckpointRecorder(open_run(mode="read"))


def test_shards_load_in_any_other_layout_and_download_whole(any_database, new_job, alone, project):
    def state(rank):
        few = shard(whole(3, (2, 5)), rank, 4)  # two ranks have none of it
        return {
            "rows": shard(whole(1), rank, 4),
            "columns": shard(whole(2), rank, 4, axis=1),
            "few": few,
            "lr": 0.1,
        }

    entries = new_job(any_database, 4).all(
        lambda rank, recorder: dcp.save(state(rank), recorder, step=3, metrics={"rank": rank})
    )
    assert {(each.version, each.step, each.num_tensors, each.metrics["rank"]) for each in entries} == {
        (1, 3, 3, 0)
    }
    assert entries[2].full_bytes == 2 * whole(1).nbytes + 40
    assert entries[2].tensor_names == ["rows", "columns", "few"]

    def load(rank, recorder):
        into = {"rows": blank(rank, 3, axis=1), "columns": blank(rank, 3), "lr": None}
        dcp.load(into, recorder)
        return (
            same(into["rows"], shard(whole(1), rank, 3, axis=1)),
            same(into["columns"], shard(whole(2), rank, 3)),
            into["lr"],
        )

    assert new_job(any_database, 3).all(load) == [(True, True, 0.1)] * 3
    reply = any_database.request("GET", f"/v1/projects/{project}/runs/run/checkpoints/1/download")
    for loaded in (alone().load(), safetensors.numpy.load(reply.data)):
        for name, expected in {"rows": whole(1), "columns": whole(2), "few": whole(3, (2, 5))}.items():
            assert np.array_equal(loaded[name], expected)


def test_a_rank_reads_only_the_parts_that_it_needs(service, new_job, parts_read):
    new_job(service, 12).all(lambda rank, recorder: dcp.save({"w": shard(whole(1), rank, 12)}, recorder))
    # Its own; or else the first, for the tree, and those under its shard.
    for size, expected in [(12, 12), (6, 6 + 11)]:
        parts_read.clear()
        new_job(service, size).all(
            lambda rank, recorder, size=size: dcp.load({"w": blank(rank, size)}, recorder)
        )
        assert sum(parts_read) == expected


def test_values_that_differ_are_kept_apart_and_never_mixed_up_in_silence(service, new_job, alone):
    """Two stages of a pipeline have other tensors under one name, and two replicas have equal ones."""

    def state(rank):
        first = rank - rank % 2
        stage, replica = (shard(whole(seed), rank % 2, 2, group=first) for seed in (first, 7))
        return {
            "stage": stage,
            "replica": shard(whole(7, (4, 4)), rank % 2, 2, group=first),
            "odd": rank == 3,
        } | {f"only{first}": replica}

    new_job(service, 4).all(lambda rank, recorder: dcp.save(state(rank), recorder))

    def load(rank, recorder):
        dcp.load(into := {"stage": blank(rank % 2, 2), "odd": None}, recorder)
        return same(into["stage"], state(rank)["stage"]), into["odd"]

    assert new_job(service, 4).all(load) == [(True, False)] * 3 + [(True, True)]
    with pytest.warns(UserWarning, match="4 ranks saved different values in 'odd', 'stage'. With 1"):
        loaded = alone().load()
    assert np.array_equal(loaded["stage"], whole(0))
    assert np.array_equal(loaded["only2"], whole(7))


def test_replicas_go_up_once_and_come_down_once(any_database, new_job):
    weights = {f"w{n}": whole(n, (1200, 1000)) for n in range(6)}
    job = new_job(any_database, 3)
    (entry, *_) = job.all(lambda rank, recorder: dcp.save(weights | {"own": rank}, recorder))
    sent = sum(each.sent_bytes for proxy in job.proxies for each in proxy.chunks("PUT"))
    assert sent <= entry.stored_bytes < entry.full_bytes == 6 * 4_800_000
    weights = {name: nudged(each) for name, each in weights.items()}
    (delta, *_) = job.all(lambda rank, recorder: dcp.save(weights | {"own": rank}, recorder))
    assert (delta.delta_from, delta.stored_bytes < entry.stored_bytes / 2) == (1, True)

    def resume(rank, recorder):
        recorder.resume(into := dict.fromkeys([*weights, "own"]))
        return all(np.array_equal(into[name], weights[name]) for name in weights), into["own"]

    job = new_job(any_database, 3)
    assert job.all(resume) == [(True, 0), (True, 1), (True, 2)]
    if "MILEPOST_S3_ENDPOINT" not in any_database.env:  # or else the bytes pass no proxy
        assert max(job.received()) < sum(job.received()) / 2
        assert sum(job.received()) < 1.01 * (entry.stored_bytes + delta.stored_bytes)
    # The bases have been passed on too.
    assert job.recorders[0].record({name: nudged(each, 2) for name, each in weights.items()}).delta_from == 1


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (lambda rank: {"w": shard(whole(1), rank, 3)}, "'w': the ranks' shards do not make up its shape"),
        (lambda rank: {"w": shard(whole(1), 0, 2)}, "do not make up"),
        (
            lambda rank: {"fine": shard(whole(1), rank, 2), f"w{rank}": shard(whole(1), rank, 2)},
            "'w.': the ranks'",
        ),
        (lambda rank: {"w": elsewhere()} if rank else {}, "do not make up"),
        (lambda rank: {"w": object() if rank else 1}, "only pickle"),
    ],
)
def test_parts_that_do_not_fit_are_refused_on_every_rank_before_any_byte(wrong, error, service, new_job):
    job = new_job(service, 2)
    for raised in job.each(lambda rank, recorder: dcp.async_save(wrong(rank), recorder)):
        with pytest.raises(milepost.UnsupportedRecord, match=error):
            raise raised
    assert not [each for proxy in job.proxies for each in proxy.exchanges if "/uploads/" in each.path]


def elsewhere():
    array = shard(whole(1), 9, 2)
    array.is_elsewhere = True
    return array


def test_a_rank_may_name_a_tensor_that_only_others_hold(service, new_job, alone):
    job = new_job(service, 3)
    job.all(
        lambda rank, recorder: dcp.save(
            {"w": shard(whole(1), rank, 2) if rank < 2 else elsewhere()}, recorder
        )
    )
    assert np.array_equal(alone().load()["w"], whole(1))


def test_the_service_too_refuses_shards_that_leave_a_gap(service, new_job, alone, monkeypatch):
    monkeypatch.setattr(joint, "_refuse", lambda _: None)
    for raised in new_job(service, 2).each(
        lambda rank, recorder: dcp.save({"w": shard(whole(1), rank, 3)}, recorder)
    ):
        assert "do not make up their tensors" in str(raised)
    assert alone().entries() == []


@pytest.mark.parametrize(
    ("module", "limit", "value", "error"),
    [
        (manifest, "MAX_FULL_BYTES", 1_000_000, "a checkpoint may hold"),
        (summaries, "MAX_BOXES", 1, "shards of different shapes"),
        (joint, "MAX_PARTS", 1, "a save may have 1 parts"),
    ],
)
def test_a_limit_on_the_whole_is_checked_before_any_byte(
    module, limit, value, error, service, new_job, monkeypatch
):
    job = new_job(service, 2)
    monkeypatch.setattr(module, limit, value)
    for raised in job.each(lambda rank, recorder: dcp.save({"w": shard(whole(1), rank, 2)}, recorder)):
        assert (type(raised), error in str(raised)) == (milepost.TooLarge, True)
    assert not [each for proxy in job.proxies for each in proxy.chunks("PUT")]


def test_a_manifest_that_would_be_too_large_is_refused_before_any_byte(proxy, recorder, open_run):
    with pytest.raises(milepost.UnsupportedRecord, match="outside its tensors"):
        RemoteCheckpointRecorder(open_run("big")).record({"w": whole(1), "text": "x" * (257 << 20)})
    assert not proxy.chunks("PUT")


@pytest.mark.parametrize("shared", [False, True])
def test_each_rank_adds_its_own_files_with_or_without_a_shared_disk(
    shared, service, new_job, alone, tmp_path
):
    def save(rank, recorder):
        folder = tmp_path / f"disk-{0 if shared else rank}"
        (folder / "empty").mkdir(parents=True, exist_ok=True)
        if rank < 2:  # the last has nothing
            safetensors.numpy.save_file(
                {f"w{rank}": whole(rank)}, folder / f"model-{rank + 1}-of-2.safetensors"
            )
        return dcp.async_save_files(folder, recorder, step=1).result()

    job = new_job(service, 3)
    (entry, *_) = job.all(save)
    assert sum(each.sent_bytes for proxy in job.proxies for each in proxy.chunks("PUT")) < entry.full_bytes
    assert [each.name for each in entry.files] == [
        "empty/",
        "model-1-of-2.safetensors",
        "model-2-of-2.safetensors",
    ]
    assert (entry.num_tensors, entry.full_bytes) == (2, sum(each.size for each in entry.files))
    assert np.array_equal(alone().load()["w1"], whole(1))
    alone().load_files(tmp_path / "back")
    for rank in range(2):
        name = f"model-{rank + 1}-of-2.safetensors"
        assert (tmp_path / "back" / name).read_bytes() == (
            tmp_path / f"disk-{0 if shared else rank}" / name
        ).read_bytes()


def test_of_files_with_one_name_each_rank_gets_its_own_and_others_a_warning(
    service, new_job, alone, tmp_path
):
    def save_and_load(rank, recorder):
        (folder := tmp_path / f"disk-{rank}").mkdir()
        (folder / "state").write_text(f"of rank {rank}")
        dcp.async_save_files(folder, recorder).result()
        recorder.load_files(folder / "back")
        return (folder / "back/state").read_text()

    assert new_job(service, 2).all(save_and_load) == ["of rank 0", "of rank 1"]
    with pytest.warns(UserWarning, match="ranks saved different files as state"):
        alone().load_files(tmp_path / "back")
    assert (tmp_path / "back/state").read_text() == "of rank 0"


def test_too_many_files_or_none_are_refused(service, new_job, tmp_path, monkeypatch):
    def save(rank, recorder, count):
        (folder := tmp_path / f"disk-{rank}").mkdir(exist_ok=True)
        for number in range(count):
            (folder / f"{rank}-{number}").write_text("text")
        return dcp.async_save_files(folder, recorder)

    job = new_job(service, 2)
    assert all("no rank has any file" in str(each) for each in job.each(lambda *given: save(*given, 0)))
    monkeypatch.setattr(members, "MAX_FILES", 3)
    assert all("3 files at most" in str(each) for each in job.each(lambda *given: save(*given, 2)))


def test_two_joint_saves_can_be_compared(service, new_job):
    job = new_job(service, 2)
    for seed in (1, 2):
        job.all(
            lambda rank, recorder, seed=seed: dcp.save(
                {"a": shard(whole(seed), rank, 2), "b": shard(whole(0), rank, 2)}, recorder
            )
        )
    with warnings.catch_warnings(action="error"):
        found = job.recorders[0].diff(1, 2, distances=True)
    assert (found.changed, found.unchanged) == (["a"], ["b"])
    assert found.distances["a"].l2 == pytest.approx(np.linalg.norm(whole(1) - whole(2)), rel=1e-4)
