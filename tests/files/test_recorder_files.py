import dataclasses
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors.torch import load_file, save_file

from milepost import (
    DeserializeError,
    IntegrityError,
    InvalidRequest,
    RemoteCheckpointRecorder,
    ServiceUnavailable,
)
from milepost_core.format.manifest import Manifest
from milepost_core.format.members import Files, Member, Piece
from tests.rig.proxy import Reply, flipped


def listing(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
    }


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "saved"
    for inner in ("deep/er", "empty"):
        (root / inner).mkdir(parents=True)
    flat = torch.randn(3_000_000)
    torch.save(
        {"flat": flat, "view": flat[10:70].view(6, 10).T, "overlap": flat[5:500], "epoch": 3},
        root / "optimizer.pt",
    )
    save_file({"w": torch.randn(300, 300).bfloat16()}, root / "model.safetensors")
    (root / "deep/er/naïve notes.txt").write_text("hello")
    (root / "cut.safetensors").write_bytes((root / "model.safetensors").read_bytes()[:-1])
    (root / "run.sh").touch(0o755)
    (root / "link").symlink_to("deep/er/naïve notes.txt")
    return root


def test_a_folder_returns_byte_for_byte_and_its_tensors_load(any_service, open_run, folder, tmp_path):
    entry = RemoteCheckpointRecorder(open_run()).record_files(folder, "all", step=3)
    assert (entry.kind, entry.full_bytes) == (
        "folder",
        sum(len(held[0]) for held in listing(folder).values() if held),
    )
    files = {file.name: file for file in entry.files}
    assert (files["optimizer.pt"].format, files["cut.safetensors"].format) == ("torch", None)
    assert "safetensors" in files["cut.safetensors"].note

    shutil.rmtree(os.environ["MILEPOST_CACHE_DIR"])
    reader = RemoteCheckpointRecorder(open_run(mode="read"))
    assert reader.latest().files == entry.files
    assert reader.load_files(tmp_path / "new/place") == entry
    assert listing(tmp_path / "new/place") == listing(folder)
    loaded, original = reader.load(), torch.load(folder / "optimizer.pt")
    assert loaded["optimizer.pt"].pop("epoch") == original.pop("epoch")
    assert all(torch.equal(loaded["optimizer.pt"][name], tensor) for name, tensor in original.items())
    assert loaded["model.safetensors"]["w"].shape == (300, 300)


def test_the_shards_of_a_model_load_as_one_dict(recorder, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for number, name in enumerate("ab", 1):
        save_file({name: torch.full([2], number)}, shards / f"model-0000{number}-of-00002.safetensors")
    torch.save({"lr": 0.1}, shards / "training_args.bin")
    (shards / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    assert recorder.record_files(shards).tensor_names == ["a", "b"]
    assert {name: array.tolist() for name, array in recorder.load().items()} == {"a": [1, 1], "b": [2, 2]}


def test_a_model_that_lacks_a_shard_does_not_pass_for_whole(recorder, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    save_file({"a": torch.ones(2)}, first := shards / "model-00001-of-00002.safetensors")
    recorder.record_files(shards)
    with pytest.warns(UserWarning, match="only 1 of its 2 shards"):
        assert list(recorder.load()) == ["a"]
    (shards / "model-00002-of-00002.safetensors").write_bytes(first.read_bytes()[:-1])
    recorder.record_files(shards)
    with pytest.raises(DeserializeError, match=r"cannot be loaded whole .*00002-of-00002.*cut short"):
        recorder.load()
    with pytest.warns(UserWarning, match="cut short"):
        assert list(recorder.load(strict=False)) == ["a"]


def test_a_file_that_is_only_partly_read_says_so_and_returns_whole(recorder, tmp_path):
    with (path := tmp_path / "two.npy").open("wb") as file:
        np.save(file, np.arange(2))
        np.save(file, np.arange(3))
    recorder.record_files(path)
    with pytest.warns(UserWarning, match="more npy data follows"):
        assert recorder.load().tolist() == [0, 1]
    recorder.load_files(tmp_path / "out")
    assert (tmp_path / "out/two.npy").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_safetensors_load_as_torch_tensors_on_a_device_and_otherwise_as_arrays(metadata, recorder, tmp_path):
    state = {"weight": torch.randn(2, 3).bfloat16(), "bias": torch.randn(2).bfloat16()}
    save_file(state, path := tmp_path / "model.safetensors", metadata)
    recorder.record_files(path)
    for device in ("cpu", torch.device("cpu")):
        torch.testing.assert_close(recorder.load(device=device), state, rtol=0, atol=0)
    assert {type(recorder.load(device=device)["bias"]) for device in (None, "numpy")} == {np.ndarray}
    lazy = recorder.load(into=torch.nn.LazyLinear(2, dtype=torch.bfloat16))
    assert torch.equal(lazy.weight, state["weight"])


def test_safetensors_of_another_framework_stay_arrays(recorder, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, path := tmp_path / "model.safetensors", {"format": "flax"})
    recorder.record_files(path)
    assert type(recorder.load(device="cpu")["w"]) is np.ndarray


@pytest.mark.parametrize("data", [b"", b"\0" * 9, os.urandom(9 << 20)], ids=len)
def test_an_unknown_file_is_plain_bytes_and_says_so(data, recorder, tmp_path):
    (tmp_path / "state.bin").write_bytes(data)
    entry = recorder.record_files(tmp_path / "state.bin")
    assert (entry.kind, entry.tensor_names, entry.files[0].format, bool(entry.files[0].note)) == (
        "file",
        [],
        None,
        True,
    )
    recorder.load_files(tmp_path / "out")
    assert listing(tmp_path / "out") == {"state.bin": (data, False)}
    with pytest.raises(DeserializeError, match="load_files"):
        recorder.load()


def test_files_are_deduplicated_against_records_and_follow_their_predecessors_as_deltas(recorder, tmp_path):
    weight = torch.randn(1_000_000)
    recorder.record({"w": weight})
    entries = []
    for epoch in (9, 10):
        (epoch_folder := tmp_path / str(epoch)).mkdir()
        torch.save({"w": weight + (epoch - 9) * 1e-6}, epoch_folder / f"model-{epoch}.pt")
        entries.append(recorder.record_files(epoch_folder))
    assert entries[0].stored_bytes < 5000
    assert (entries[1].delta_from, entries[1].stored_bytes < 0.3 * weight.nbytes) == (2, True)


def test_a_background_save_holds_the_files_as_they_were_even_through_the_spool(
    proxy, open_run, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.2")
    recorder, expected = RemoteCheckpointRecorder(open_run()), listing(folder)
    proxy.go_down()
    recorder.record_files_async(folder)
    shutil.rmtree(folder)
    with pytest.raises(ServiceUnavailable, match="1 save"):
        recorder.run.finish()
    proxy.mend()
    heir = RemoteCheckpointRecorder(open_run())
    heir.wait()
    heir.load_files(tmp_path / "out")
    assert listing(tmp_path / "out") == expected


def test_a_file_that_changes_while_it_is_saved_is_not_stored(proxy, open_run, folder):
    recorder = RemoteCheckpointRecorder(open_run())
    proxy.fault(
        lambda e: "/uploads/" in e.path,
        lambda _, forward: ((folder / "link").write_text("other"), forward())[1],
        1,
    )
    with pytest.raises(InvalidRequest, match="changed while"):
        recorder.record_files(folder)
    assert recorder.entries() == []


@pytest.mark.parametrize("fault", ["missing", "empty", "loop", "pipe", "backslash"])
def test_what_cannot_be_saved_as_files_is_named(fault, recorder, tmp_path):
    root = tmp_path / "root"
    if fault != "missing":
        root.mkdir()
    makers = {
        "loop": lambda: (root / "up").symlink_to(root),
        "pipe": lambda: os.mkfifo(root / "pipe"),
        "backslash": (root / "a\\root").touch,
    }
    makers.get(fault, lambda: None)()
    with pytest.raises(InvalidRequest, match="root"):
        recorder.record_files(root)


def test_a_load_that_fails_leaves_the_folder_as_it_was(proxy, open_run, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")
    recorder = RemoteCheckpointRecorder(open_run())
    recorder.record_files(folder)
    (out := tmp_path / "place/out").mkdir(parents=True)
    (out / "run.sh").write_text("mine")
    before = listing(out.parent)
    with pytest.raises(InvalidRequest, match=r"run\.sh exists"):
        recorder.load_files(out)
    proxy.fault(
        lambda e: e.is_chunk,
        lambda _, forward: Reply(200, flipped(b) if len(b := forward().body) > 1e6 else b),
    )
    for target in (out, out.parent / "new"):
        with pytest.raises(IntegrityError):
            recorder.load_files(target, overwrite=True)
    assert listing(out.parent) == before
    proxy.mend()
    recorder.load_files(out, overwrite=True)
    assert listing(out) == listing(folder)


def test_a_load_does_not_write_through_a_link_out_of_the_folder(recorder, folder, tmp_path):
    recorder.record_files(folder)
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/deep").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidRequest, match="in the way"):
        recorder.load_files(tmp_path / "out", overwrite=True)
    assert listing(tmp_path / "elsewhere") == {}


@pytest.mark.parametrize(
    "names", [["../x"], ["/etc/x"], ["a/../../x"], ["a\\b"], ["a", "a"], ["a", "a/b"], ["."], [""]]
)
def test_a_manifest_whose_files_could_reach_outside_is_refused(names):
    manifest = Manifest(None, [], [], 0, Files(True, [Member(name, []) for name in names]))
    with pytest.raises(DeserializeError, match="malformed"):
        Manifest.unpack(manifest.pack())
    with pytest.raises(DeserializeError, match="malformed"):
        Manifest.unpack(
            dataclasses.replace(manifest, files=Files(True, [Member("a", [Piece(0, 0, 1)])])).pack()
        )


def test_a_record_becomes_safetensors_and_that_file_the_same_record(recorder, tmp_path):
    tied = torch.randn(3, 2)
    state = {
        "a.b": tied,
        "a": {"b": np.arange(3), 7: (tied, {1.5}, 2**90)},
        "z": np.ones(1, np.complex128),
        "raw": b"x" * 5000,
    }
    entry = recorder.record(state)
    recorder.load_files(tmp_path / "out")
    tensors = load_file(path := tmp_path / "out/run-1.safetensors")
    assert set(entry.tensor_names) <= tensors.keys()
    assert torch.equal(tensors["a.7.0"], tied)
    recorder.record_files(path)
    again = recorder.load(version=2)
    assert repr(again) == repr(state)
    assert again["a.b"] is again["a"][7][0]


def test_a_diff_pairs_the_files_of_two_epochs_and_names_those_that_differ(recorder, tmp_path):
    for epoch in (1, 2):
        (folder := tmp_path / str(epoch)).mkdir()
        save_file({"w": torch.full([4], float(epoch))}, folder / f"model-{epoch}.safetensors")
        save_file({"m": torch.ones(2)}, folder / f"optim-{epoch}.safetensors")
        (folder / "same.txt").write_text("same")
        (folder / "notes.txt").write_text(str(epoch))
        recorder.record_files(folder)
    diff = recorder.diff(1, 2, distances=True)
    assert (diff.added, diff.unchanged) == ([], ["optim-2.safetensors.m"])
    assert diff.distances["model-2.safetensors.w"].l2 == 2
    assert [name for name in diff.files if name.endswith(".txt")] == ["notes.txt"]


@pytest.mark.filterwarnings("ignore:.*(beta state|invariant checks)")
def test_a_file_with_sparse_buffers_and_a_pickled_scheduler_loads_into_live_objects(recorder, tmp_path):
    def make(size):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("coo", torch.rand(2, 2).to_sparse())
        model.register_buffer("csr", torch.rand(2, 2).to_sparse_csr())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, size),
        }

    source, own = make(3), make(9)
    torch.save(source | {"model": source["model"].state_dict()}, tmp_path / "state.pt")
    recorder.record_files(tmp_path / "state.pt")
    with pytest.raises(DeserializeError, match=r"'optimizer': the file holds a pickled object"):
        recorder.load(into=own)
    recorder.load(into={name: own[name] for name in ("model", "scheduler")})
    assert (own["scheduler"].step_size, own["scheduler"].optimizer) == (3, own["optimizer"])
    for name in ("coo", "csr"):
        assert torch.equal(*(getattr(each["model"], name).to_dense() for each in (source, own)))
