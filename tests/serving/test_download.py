import os
import sys

import numpy as np
import pytest
import torch
import transformers

import milepost
from milepost import InvalidRequest, NotFound, RemoteCheckpointRecorder
from tests.rig import forking


def fetched(proxy):
    return sum(each.received_bytes for each in proxy.chunks("GET"))


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def saved(recorder, tmp_path):
    """A folder of which the optimizer is most."""
    folder, random = tmp_path / "saved", np.random.default_rng(0)
    (folder / "extra [1]").mkdir(parents=True)
    (folder / "empty").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "extra [1]" / "notes.txt").write_text("notes")
    np.save(folder / "model.npy", random.bytes(1 << 21))
    (folder / "optimizer.pt").write_bytes(random.bytes(1 << 23))
    recorder.record_files(folder, step=1)
    return folder


def test_from_pretrained_loads_the_best_checkpoint_without_its_optimizer(recorder, tmp_path):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=1, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    models = [transformers.GPT2LMHeadModel(config) for _ in range(3)]
    for model, score in zip(models, (0.1, 0.9, 0.5), strict=True):
        model.save_pretrained(tmp_path / "out")
        torch.save({}, tmp_path / "out" / "optimizer.pt")
        recorder.record_files(tmp_path / "out", metrics={"eval/f1:macro": score})
    folder = milepost.download(f"{recorder.run.name}@best:eval/f1:macro:max", exclude=["optimizer.pt"])
    assert "optimizer.pt" not in names(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert milepost.download(recorder.run.name, exclude="*.pt", best=("eval/f1:macro", "max")) == folder


def test_each_file_is_fetched_once_whatever_the_processes_and_the_globs(
    saved, recorder, proxy, monkeypatch, tmp_path
):
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "server"))
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "0")  # no chunk is cached
    script = f"import milepost; print(milepost.download('{recorder.run.name}', exclude='optimizer.pt'))"
    workers = [forking.Popen([sys.executable, "-c", script], stdout=-1, text=True) for _ in range(4)]
    (printed,) = {worker.communicate()[0] for worker in workers}
    assert 1 << 21 < fetched(proxy) < 1 << 22
    whole = milepost.download(recorder.run.name)
    assert fetched(proxy) < 11 << 20
    assert names(whole) == names(saved) and (whole / "empty").is_dir()
    assert all((whole / name).read_bytes() == (saved / name).read_bytes() for name in names(saved))
    some = milepost.download(recorder.run.name, exclude=["optimizer.pt"])
    assert f"{some}\n" == printed and "optimizer.pt" not in names(some)


def test_a_file_that_was_changed_or_deleted_in_the_cache_is_fetched_again(saved, recorder):
    folder = milepost.download(recorder.run.name, files=["*.json", "extra [1]/"])
    (folder / "config.json").write_text("[]")
    (folder / "extra [1]" / "notes.txt").unlink()
    for again in (
        milepost.download(recorder.run.name),
        milepost.download(recorder.run.name, files=["*.json", "*.txt"]),
    ):
        assert (again / "config.json").read_text() == "{}"
        assert (again / "extra [1]" / "notes.txt").read_text() == "notes"


def test_a_namesake_run_does_not_get_the_files_of_a_deleted_one(service, open_run, tmp_path):
    for text in ("one", "two"):
        (tmp_path / "file").write_text(text)
        with open_run() as run:
            RemoteCheckpointRecorder(run).record_files(tmp_path / "file")
        assert (milepost.download(f"{run.name}@1") / "file").read_text() == text
        assert service.request("DELETE", f"/v1/projects/{run.name.replace('/', '/runs/')}").status == 204


def test_old_downloads_make_way_and_recent_ones_stay(recorder, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "1MB")
    for value in range(3):
        recorder.record({"w": np.full(100_000, value)})
    old, recent = (milepost.download(f"{recorder.run.name}@{version}") for version in (1, 2))
    os.utime(old.parent, (0, 0))
    assert names(milepost.download(recorder.run.name)) == ["run-3.safetensors"]
    assert (old.exists(), recent.exists()) == (False, True)


def test_globs_that_pick_nothing_are_an_error(saved, recorder, tmp_path):
    with pytest.raises(NotFound, match=r"no file matches 'modle.npy'; the checkpoint has config.json"):
        milepost.download(recorder.run.name, files=["config.json", "modle.npy"])
    with pytest.raises(NotFound, match="leave no file"):
        recorder.load_files(tmp_path / "out", exclude="*")
    with pytest.raises(InvalidRequest, match="exclude"):
        milepost.download(recorder.run.name, exclude=[1])
    assert not (tmp_path / "out").exists()


def test_load_takes_a_reference_and_selectors_that_agree_with_it(recorder):
    for step, name in enumerate(("model", "optimizer")):
        recorder.record({"w": np.full(3, step)}, name, step=step)
    run, into = recorder.run.name, {"w": np.ones(3, int)}
    assert milepost.load(run)["w"][0] == 1
    assert milepost.load(f"{run}@latest", name="model", into=into) is into and into["w"][0] == 0
    with pytest.raises(InvalidRequest, match="name one version"):
        milepost.load(f"{run}@1", version=2)
    with pytest.raises(milepost.RunNotFound):
        milepost.load(f"{run}-not")


@pytest.mark.parametrize("first_version", [1, 2])
def test_a_reader_fetches_only_what_each_update_added(
    recorder, proxy, open_run, monkeypatch, tmp_path, first_version
):
    torch.manual_seed(0)
    weights, states, entries = {"w": torch.randn(1 << 21).bfloat16()}, [], []
    for _ in range(4):
        weights["w"][torch.randint(1 << 21, (2000,))] += 1
        entries.append(recorder.record(weights))
        states.append(weights["w"].clone())
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "worker"))
    worker, own = RemoteCheckpointRecorder(open_run(mode="read")), {"w": torch.empty_like(weights["w"])}
    worker.load(version=first_version, into=own)
    for entry, state in zip(entries[2:], states[2:], strict=True):
        before = fetched(proxy)
        worker.load(version=entry.version, into=own)
        assert torch.equal(own["w"], state)
        assert fetched(proxy) - before <= entry.stored_bytes < entry.full_bytes / 50


def test_an_excluded_file_of_small_tensors_is_not_fetched_however_many_files_there_are(
    recorder, proxy, monkeypatch, tmp_path
):
    (folder := tmp_path / "saved").mkdir()
    for name in ("adapter.bin", "optimizer.pt"):
        torch.save({f"w{at}": torch.randn(10_000) for at in range(20)}, folder / name)
    for rank in range(20):
        torch.save({"cpu": torch.get_rng_state()}, folder / f"rng_state_{rank}.pth")
    recorder.record_files(folder)
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "server"))
    before, wanted = fetched(proxy), (folder / "adapter.bin").read_bytes()
    assert (milepost.download(recorder.run.name, exclude="opt*") / "adapter.bin").read_bytes() == wanted
    assert fetched(proxy) - before < 1.2 * len(wanted)


def test_a_cache_folder_that_cannot_be_used_names_its_setting(saved, recorder, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(saved / "config.json" / "cache"))
    with pytest.raises(InvalidRequest, match="Set MILEPOST_CACHE_DIR"):
        milepost.download(recorder.run.name)


def test_a_killed_downloads_draft_goes_and_a_saved_folder_of_such_a_name_stays(recorder, tmp_path):
    (saved := tmp_path / "saved" / ".milepost-old").mkdir(parents=True)
    for path in (saved / "a", saved.parent / "b"):
        path.write_text("text")
    recorder.record_files(saved.parent)
    folder = milepost.download(recorder.run.name)
    (folder / ".milepost-killed").mkdir()
    (folder / "b").rename(folder / ".milepost-killed" / "b")
    assert names(milepost.download(recorder.run.name)) == [".milepost-old/a", "b"]
