"""What the paths mean: listing, errors, moving and removing."""

import errno
import pickle
import subprocess
import sys
import urllib.request

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from milepost import InvalidRequest, RemoteCheckpointRecorder, Retention, ServiceUnavailable
from tests.rig.proxy import Reply


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder/sub").mkdir(parents=True)
    (tmp_path / "folder/empty").mkdir()
    (tmp_path / "folder/config.json").write_text("{}")
    (tmp_path / "folder/sub/notes.txt").write_text("first")
    return tmp_path / "folder"


def names(recorder):
    return [entry.name for entry in recorder.entries()]


def test_importing_milepost_does_not_import_fsspec():
    subprocess.run(
        [sys.executable, "-c", "import milepost, sys; sys.exit('fsspec' in sys.modules)"], check=True
    )


def test_a_run_is_a_folder_of_its_newest_checkpoints_by_name(fs, recorder, project, run, folder):
    recorder.record({"w": np.zeros(3)}, "a/model", metrics={"loss": 1.0})
    recorder.record({"w": np.arange(4.0)}, "a/model", tags=["good"], metrics={"loss": 2.0})
    recorder.record_files(folder, "a/b/saved")
    for name in (None, "../outside", "/top", "a//b"):
        recorder.record_files(folder / "config.json", name)
    fs.pipe(f"milepost://{run}/log.txt", b"text")

    assert (project in fs.ls("", False), fs.ls(project, False)) == (True, [run])
    assert fs.ls(run, False) == [f"{run}/a", f"{run}/log.txt"]
    assert fs.ls(f"{run}/log.txt") == [fs.info(f"{run}/log.txt")]
    inside = ["config.json", "empty", "sub", "sub/notes.txt"]
    assert fs.find(f"{run}/a/b/saved", withdirs=True)[1:] == [f"{run}/a/b/saved/{name}" for name in inside]
    assert fs.find(f"{run}@3", withdirs=True)[1:] == [f"{run}@3/{name}" for name in inside]
    assert fs.ls(f"{run}/a/b/saved/empty") == []
    assert fs.glob(f"{project}/*/**/*.txt") == [f"{run}/a/b/saved/sub/notes.txt", f"{run}/log.txt"]
    files = fs.find(project, detail=True)
    assert sorted(f"{top}/{name}" for top, _, found in fs.walk(project) for name in found) == list(files)
    assert [info["size"] for info in files.values()] == [len(fs.cat_file(path)) for path in files]

    assert safetensors.numpy.load(fs.cat(f"{run}/a/model"))["w"].tolist() == [0, 1, 2, 3]
    assert fs.cat(f"{run}@tag:good/run-2.safetensors") == fs.cat(f"{run}/a/model")
    assert fs.ls(f"{run}@best:loss:min", False) == [f"{run}@best:loss:min/run-1.safetensors"]
    assert fs.cat(f"{run}@latest/log.txt") == b"text"
    assert fs.modified(f"{run}/log.txt") > fs.modified(f"{run}@1")


def test_errors_are_those_of_files(fs, recorder, project, run, folder):
    recorder.record_files(folder, "saved")
    fs.pipe(f"{run}/a/file", b"x")
    missing = ["/a/f", "/a/file/more", "/saved/none", "@9", "@1/none", "@bset/x", "/a/../a/file", "2/a"]
    for path in ["no-such-project", *(run + each for each in missing)]:
        for call in (fs.info, fs.ls, fs.cat_file, fs.sign):
            with pytest.raises(FileNotFoundError):
                call(path)
        assert (fs.exists(path), fs.find(path)) == (False, [])
    for error, mode, paths in [
        (IsADirectoryError, "rb", ["", "/a", "/saved", "/saved/sub", "/saved/empty", "@1"]),
        (IsADirectoryError, "wb", ["", "/a", "/saved"]),
        (NotADirectoryError, "wb", ["/a/file/more"]),
        (PermissionError, "wb", ["@1/new", "/saved/config.json"]),
        (FileExistsError, "xb", ["/a/file"]),
        (InvalidRequest, "wb", ["/a/../b", " b/c"]),
        (NotImplementedError, "r+b", ["/a/file"]),
    ]:
        for path in paths:
            with pytest.raises(error):
                fs.open(run + path, mode)
    with pytest.raises(FileExistsError):
        fs.mkdir(f"{run}/a/file")
    with pytest.raises(OSError, match="not empty"):
        fs.rmdir(f"{run}/a")
    assert names(recorder) == ["saved", "a/file"]


def test_could_not_look_is_never_nothing_there(fs, run, proxy, monkeypatch):
    fs.pipe(path := f"{run}/file", b"x")
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0")
    stranger = fsspec.filesystem("milepost", token="not-the-token")
    for system, error in ((stranger, PermissionError), (fs, ServiceUnavailable)):
        for call in (system.exists, system.isdir, system.isfile, system.find, system.glob, system.open):
            with pytest.raises(error) as caught:
                call(path)
            assert "not-the-token" not in f"{caught.value} {system!r}"
        with pytest.raises(error):
            list(system.walk(run))
        proxy.rule = lambda *_: Reply(404)
    assert "not-the-token" not in stranger.to_json(include_password=False)


def test_a_token_that_may_only_read(fs, service, project, run, monkeypatch, caplog):
    fs.pipe(path := f"{run}/file", b"x")
    issued = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).json()
    monkeypatch.setenv("MILEPOST_URL", "")
    monkeypatch.setenv("MILEPOST_TOKEN", "")
    reader = pickle.loads(pickle.dumps(fsspec.filesystem("milepost", url=service.url, token=issued["token"])))
    for call in (reader.touch, reader.rm, reader.mkdir):
        with pytest.raises(PermissionError):
            call(path)
    assert reader.cat(path) == b"x"
    assert "is not stored" in caplog.text


def test_removing_a_name_removes_all_its_versions_or_none(fs, recorder, run):
    for name, tags in [("d/a", []), ("d/a", []), ("d/b", ["kept"]), ("d/b", []), ("d/c", [])]:
        fs.pipe(f"{run}/{name}", b"x", tags=tags)
    for path in ("d/b", "d", "d/*"):
        with pytest.raises(PermissionError, match="tagged kept"):
            fs.rm(f"{run}/{path}", recursive=True)
    with pytest.raises(FileNotFoundError):
        fs.rm([f"{run}/d/a", f"{run}/d/none"])
    assert len(names(recorder)) == 5
    fs.rm(f"{run}/d/a")
    assert (fs.exists(f"{run}/d/a"), names(recorder)) == (False, ["d/b", "d/b", "d/c"])


def test_removing_does_no_more_than_it_is_told(fs, recorder, project, run, folder):
    recorder.record({"w": np.zeros(3)})
    recorder.record_files(folder, "saved")
    fs.pipe({f"{run}/{name}": b"x" for name in ("a[1]", "a1", "d/e/f", "d/g", "dd", "last")})
    for path in ("", project, f"{run}/saved/sub", f"{run}/saved/*", f"{run}@2/config.json"):
        with pytest.raises(PermissionError):
            fs.rm(path, recursive=True)
    for path in ("", "/d", "/saved", "@1"):
        with pytest.raises(IsADirectoryError):
            fs.rm(run + path)
    fs.rm(f"{run}/a[1]")
    fs.rm(f"{run}/d", recursive=True, maxdepth=1)
    fs.rm(f"{run}@latest", recursive=True)
    assert names(recorder) == [None, "saved", "a1", "d/e/f", "dd"]
    fs.rm(f"{run}/d", recursive=True)
    assert names(recorder) == [None, "saved", "a1", "dd"]
    fs.rm(run, recursive=True)
    assert (names(recorder), fs.ls(run)) == ([None], [])


def test_moving_loses_nothing(fs, recorder, run, folder):
    fs.pipe(
        {f"{run}/d/{name}": name[-1].encode() for name in ("a", "c", "e/b")}, step=7, metrics={"loss": 1.0}
    )
    fs.mv(f"milepost://{run}/d/a", f"{run}/d//a")
    fs.mv(f"{run}/d/a", f"{run}/d")
    fs.mv(f"{run}/d", f"{run}/new", recursive=True, maxdepth=1)
    assert fs.cat(f"{run}/**/[ab]") == {f"{run}/new/a": b"a", f"{run}/d/e/b": b"b"}
    assert (recorder.entries()[-1].step, recorder.entries()[-1].metrics) == (7, {"loss": 1.0})
    with pytest.raises(OSError, match="onto one another") as caught:
        fs.mv([f"{run}/new/a", f"{run}/d/e/b"], [f"{run}/d/e/b", f"{run}/c"])
    assert caught.value.errno == errno.EINVAL

    recorder.record({"w": np.zeros(3)}, "record")
    recorder.record_files(folder, "saved")
    for name in ("record", "saved"):
        with pytest.raises(PermissionError):
            fs.mv(f"{run}/{name}", f"{run}/other", recursive=True)
    assert names(recorder) == ["d/e/b", "new/a", "new/c", "record", "saved"]


@pytest.mark.parametrize("path", ["@latest", "/saved"])
def test_a_folder_is_fetched_from_one_version(fs, recorder, run, folder, tmp_path, path):
    class Saving(fsspec.Callback):
        def branched(self, *_):
            (folder / "sub/notes.txt").write_text("second")
            recorder.record_files(folder, "saved")
            return fsspec.Callback()

    recorder.record_files(folder, "saved")
    fs.get(run + path, str(tmp_path / "got"), recursive=True, callback=Saving())
    assert (tmp_path / "got/sub/notes.txt").read_text() == "first"
    assert fs.cat(f"{run}{path}/sub/notes.txt") == b"second"


def test_retention_applies_to_files_and_says_so(fs, open_run, run, caplog):
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(keep_last=1)))
    for step in (1, 2):
        fs.pipe({f"{run}/{step}/model": b"m", f"{run}/{step}/optimizer": b"o"}, step=step)
    assert (names(recorder), caplog.text) == (["2/model", "2/optimizer"], "")
    fs.pipe({f"{run}/a": b"a", f"{run}/b": b"b"})
    assert caplog.text.count("has retention rules") == 1


def test_a_signed_link_needs_no_token_and_stays_on_its_version(fs, recorder, run):
    recorder.record({"w": np.arange(3)}, "record")
    fs.pipe(f"{run}/d/a b.txt", b"first")
    links = {fs.sign(path, expiration=300): fs.cat(path) for path in fs.find(run)}
    fs.pipe(f"{run}/d/a b.txt", b"second")
    for link, data in links.items():
        with urllib.request.urlopen(link) as reply:
            assert reply.read() == data
