"""Open files: what a write stores, and what a read fetches."""

import contextlib
import gzip
import multiprocessing
import os
import pickle
import random
import shutil
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from milepost import ExperimentRun, InvalidRequest, RemoteCheckpointRecorder
from tests.rig.waiting import eventually

MIB = 1 << 20


def entries(run):
    with ExperimentRun(run, mode="read") as opened:
        return RemoteCheckpointRecorder(opened).entries()


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def test_a_file_is_a_checkpoint_once_it_is_closed(fs, run, open_run):
    job = open_run()
    with fs.open(f"{run}/d/weights.npy", "wb", step=3, tags=["a"], metadata={"by": "me"}) as file:
        np.save(file, np.arange(5))
        assert not fs.exists(f"{run}/d")
    (entry,) = entries(run)
    assert (entry.name, entry.step, entry.tags, entry.metadata["by"]) == ("d/weights.npy", 3, ["a"], "me")
    assert (entry.num_tensors, job.info().state, job.cancelled) == (1, "running", False)
    with pytest.raises(InvalidRequest, match="step"):
        fs.open(f"{run}/other", "wb", step=-1)


def test_text_appending_seeking_and_compression(fs, run):
    for mode in ("a", "a"):
        with fsspec.open(f"milepost://{run}/log.txt", mode) as file:
            file.write("é\n")
    with fs.open(f"{run}/log.txt") as file:
        assert list(file) == ["é\n".encode()] * 2
    with fs.open(f"{run}/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner", "text")
    with fsspec.open(f"zip://inner::milepost://{run}/a.zip") as file:
        assert file.read() == b"text"
    for opener in (fs.open, fsspec.open):
        with opener(f"milepost://{run}/a.gz", "wt", compression="infer") as file:
            file.write(opener.__module__)
        assert gzip.decompress(fs.cat(f"{run}/a.gz")).decode() == opener.__module__


@pytest.mark.parametrize("options", [{"mode": "wb"}, {"mode": "w"}, {"mode": "wb", "compression": "gzip"}])
def test_a_write_that_does_not_end_well_stores_nothing(fs, run, options, caplog):
    fs.pipe(path := f"milepost://{run}/file", b"whole")
    half = b"half" if "b" in options["mode"] else "half"
    for opener in (fs.open, fsspec.open):
        with pytest.raises(KeyboardInterrupt), opener(path, **options) as file:
            file.write(half)
            raise KeyboardInterrupt
    fs.open(path, **options).write(half)
    assert caplog.text.count("is not stored") == 3
    with pytest.raises(KeyError), fs.transaction:
        with fs.open(path, **options) as file:
            file.write(half)
        raise KeyError
    assert (fs.cat(path), len(entries(run))) == (b"whole", 1)


def test_a_file_that_is_written_while_an_error_is_handled_is_stored(fs, run):
    try:
        raise KeyError
    except KeyError:
        with fsspec.open(f"milepost://{run}/rescued", "wb") as file:
            file.write(b"state")
    assert fs.cat(f"{run}/rescued") == b"state"


def test_a_file_is_not_stored_after_the_disk_has_refused_some_of_it(fs, run):
    file = fs.open(f"{run}/file", "wb")
    file.seek(2**63 - 2)
    with contextlib.suppress(OSError):
        file.write(bytes(MIB))
    with pytest.raises(OSError, match="not stored"):
        file.close()
    assert not fs.exists(run)


def test_a_transaction_stores_at_its_end(fs, run, tmp_path):
    (tmp_path / "local").write_bytes(b"b")
    with fs.transaction:
        fs.pipe(f"{run}/a", b"a")
        fs.put(str(tmp_path / "local"), f"{run}/b")
        assert fs.find(run) == []
    assert fs.cat(f"{run}/*") == {f"{run}/a": b"a", f"{run}/b": b"b"}


def test_an_exclusive_file_gives_way_to_one_that_came_first(fs, run):
    with pytest.raises(FileExistsError), fs.open(f"{run}/a", "xb"):
        fs.pipe(f"{run}/a", b"first")
    assert fs.cat(f"{run}/a") == b"first"


def test_differences_follow_each_large_file_of_a_folder_whatever_lies_between(fs, run):
    rng = np.random.default_rng(0)
    shards = [rng.standard_normal(MIB, np.float32) for _ in range(2)]

    def save(step):
        for rank, shard in enumerate(shards):
            fs.pipe(f"{run}/{step}/rank{rank}.safetensors", safetensors.numpy.save({f"w{rank}": shard}))
        fs.pipe({f"{run}/{step}/{number}.txt": b"small" for number in range(5)})

    child = multiprocessing.get_context("fork").Process(target=save, args=[1])
    child.start()
    child.join()
    for shard in shards:
        shard[::100] += 1
    save(2)
    shards[1][::100] += 1
    fs.pipe(f"{run}/renamed.safetensors", data := safetensors.numpy.save({"w1": shards[1]}))
    fs.copy(f"{run}/renamed.safetensors", f"{run}/copy.safetensors")
    added = [entry.stored_bytes for entry in entries(run) if entry.name.endswith(".safetensors")]
    assert min(added[:2]) > 3 * MIB > 10 * max(added[2:5]) and added[5] < 2000
    assert fs.cat(f"{run}/copy.safetensors") == data


def test_a_range_fetches_only_its_chunks(fs, run, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    fs.pipe(path := f"{run}/file", data := noise(26 * MIB))
    proxy.exchanges.clear()
    assert fs.cat_file(path, 9 * MIB, 10 * MIB) == data[9 * MIB : 10 * MIB]
    assert len(proxy.chunks("GET")) == 2  # with the manifest
    proxy.exchanges.clear()
    fs.get(path, str(tmp_path / "got"))
    assert (len(proxy.chunks("GET")), (tmp_path / "got").read_bytes() == data) == (5, True)
    for start, end in [(-5, None), (-9, -4), (7, 3), (len(data) - 1, len(data) + 9), (len(data) + 1, None)]:
        assert fs.cat_file(path, start, end) == data[start:end]


def test_any_ranges_of_a_file_of_tensors_are_exact(fs, run):
    rng = random.Random(0)
    sizes = [0, 1, 9 * MIB, *(rng.randrange(400_000) for _ in range(40))]
    tensors = {f"t{at}": np.frombuffer(noise(size, at), np.uint8) for at, size in enumerate(sizes)}
    fs.pipe(path := f"{run}/a.safetensors", data := safetensors.numpy.save(tensors))
    with fs.open(path) as file:
        for _ in range(200):
            start, length = file.seek(rng.randrange(len(data) + 9)), int(2 ** rng.uniform(0, 22))
            assert file.read(length) == data[start : start + length]
            out, start = bytearray(length), file.tell()
            assert out[: file.readinto(out)] == data[start : start + length]


def test_memory_is_bounded(fs, run, monkeypatch):
    monkeypatch.setenv("MILEPOST_BUFFER_BYTES", "64MB")
    block = np.zeros(MIB, np.uint8)
    tracemalloc.start()
    try:
        with fs.open(f"{run}/large", "wb") as file:
            for at in range(200):
                block[0] = at
                file.write(block)
        with fs.open(f"{run}/large") as file:
            assert [file.read(MIB)[0] for _ in range(200)] == list(range(200))
        assert tracemalloc.get_traced_memory()[1] < 100 * MIB
    finally:
        tracemalloc.stop()


def test_an_open_file_stays_on_its_version(new_service, run, tmp_path):
    service = new_service(
        MILEPOST_GC_INTERVAL_SECS="0.1", MILEPOST_GC_GRACE_SECS="0", MILEPOST_URL_TTL_SECS="2"
    )
    fs = fsspec.filesystem("milepost")

    def objects():
        return sum(size > MIB // 2 for size in service.store().sizes().values())

    fs.pipe(path := f"{run}/file", data := noise(MIB))
    with fs.open(path) as file:
        fs.pipe(path, noise(MIB, 1))
        file.seek(5)
        with pickle.loads(pickle.dumps(file)) as twin:
            assert twin.read() == data[5:]
        child = multiprocessing.get_context("fork").Process(target=lambda: (file.close(), fs.rm(path)))
        child.start()
        child.join()
        eventually(lambda: objects() < 2)
        shutil.rmtree(os.environ["MILEPOST_CACHE_DIR"])
        assert (child.exitcode, file.read()) == (0, data[5:])
    eventually(lambda: objects() == 0)
