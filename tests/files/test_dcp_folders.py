"""Folders that torch.distributed.checkpoint wrote by itself."""

import contextlib
import dataclasses
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from milepost import DeserializeError, RemoteCheckpointRecorder
from milepost.integrations import dcp
from milepost_core.files import local
from milepost_core.files.gathering import Input, gather
from milepost_core.files.source import Source
from milepost_core.format.members import Files
from tests.files import dcp_job
from tests.files.test_parsers_fuzz import ROUNDS, damaged
from tests.files.test_recorder_files import listing
from tests.files.test_routes import Checkpoints
from tests.ranks.conftest import new_job  # noqa: F401
from tests.state.memory import exact

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

SHARDED = {"model": dcp_job.tensors(), "step": 7, "rank0": torch.tensor(0), "rank1": torch.tensor(1)}


@pytest.fixture(scope="module")
def by_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, dcp_job.__file__, folder], check=True, env=environment, timeout=120)
    return folder


@pytest.fixture
def sharded(by_two_ranks, tmp_path):
    return shutil.copytree(by_two_ranks / "together", tmp_path / "sharded")


def assert_same(loaded, expected):
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def training(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(
        [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]
    )
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": torch.nn.MSELoss()}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(6.0).reshape(2, 3)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def test_values_of_every_kind_load_under_their_names(recorder, tmp_path):
    state = {
        "a.b": torch.arange(6.0).reshape(2, 3).T,
        "edge": {"scalar": torch.tensor(3), "empty": torch.empty(0, 2), "none": None},
        "mixed": [torch.ones(2, dtype=torch.bfloat16), {}, {"lr": 0.5}, (torch.ones(1), "text")],
    }
    torch_dcp.save(state, storage_writer=torch_dcp.FileSystemWriter(tmp_path / "saved", thread_count=2))
    entry = recorder.record_files(tmp_path / "saved")
    assert entry.tensor_names == ["a.b", "edge.scalar", "edge.empty", "mixed.0", "mixed.3.0"]
    assert {(file.format, file.note) for file in entry.files} == {
        ("torch-dcp-metadata", None),
        ("torch-distcp", None),
    }
    assert exact(recorder.load()) == exact(state)


@pytest.mark.parametrize(("by_name", "steps"), [(False, 0), (False, 2), (True, 2)])
def test_training_resumes_exactly(by_name, steps, recorder, tmp_path):
    saved, fresh = training(0, steps), training(1, 0)
    named = (
        dict(zip(("model", "optimizer"), get_state_dict(saved["model"], saved["optimizer"]), strict=True))
        if by_name
        else {}
    )
    torch_dcp.save(saved | named, checkpoint_id=tmp_path / "saved")
    entry = recorder.record_files(tmp_path / "saved", step=steps)
    assert recorder.resume(fresh) == entry
    for state in (saved, fresh):
        train(state, 3)
    assert_same(fresh["model"].state_dict(), saved["model"].state_dict())
    assert fresh["scheduler"].state_dict() == saved["scheduler"].state_dict()


def test_shards_load_whole_and_the_files_return(recorder, sharded, tmp_path):
    with (sharded / "__0_0.distcp").open("ab") as file:
        file.write(b"\n")
    (sharded / "__2_0.distcp").write_bytes(b"left from an earlier save")
    assert recorder.record_files(sharded).num_tensors == 7
    assert_same(recorder.load(), SHARDED)
    recorder.load_files(tmp_path / "out")
    assert listing(tmp_path / "out") == listing(sharded)


def test_only_shards_that_are_not_runs_of_their_tensor_are_stored_twice(sharded):
    with local.reading(sharded) as snapshot:
        extra = snapshot.nbytes - sum(member.size for member in snapshot.files.members)
    assert extra == SHARDED["model"]["columns"].nbytes + SHARDED["model"]["middle"].nbytes


def test_a_folder_that_is_posted_keeps_its_other_files_beside_the_keys(service, project, open_run, sharded):
    torch.save({"cpu": torch.ones(2)}, sharded / "rng.pt")
    reply = Checkpoints(service, project).post_parts(
        [(each.name, each.read_bytes()) for each in sharded.iterdir()]
    )
    assert reply.status == 201
    assert_same(RemoteCheckpointRecorder(open_run()).load(), SHARDED | {"rng.pt": {"cpu": torch.ones(2)}})


def test_checkpoints_within_a_folder_go_by_their_folders_names(recorder, tmp_path):
    states = {name: {"w": torch.randn(2), "v": torch.randn(3)} for name in ("model_0", "deep/optimizer_0")}
    for name, state in states.items():
        torch_dcp.save(state, checkpoint_id=tmp_path / "saved" / name)
    recorder.record_files(tmp_path / "saved")
    assert_same(recorder.load(), states)


@pytest.mark.skipif(not dcp_job.CAN_SAVE_APART, reason="this torch always uses collectives")
def test_ranks_that_wrote_an_index_each_are_joined(recorder, by_two_ranks):
    recorder.record_files(by_two_ranks / "apart")
    with pytest.warns(UserWarning, match="several ranks saved"):
        assert_same(recorder.load(), SHARDED)


def test_files_that_ranks_saved_jointly_load_whole(service, new_job, open_run, sharded, tmp_path):  # noqa: F811
    entry, _ = new_job(service, 2).all(lambda _, recorder: dcp.async_save_files(sharded, recorder).result())
    assert (entry.num_tensors, len(entry.tensor_names)) == (7, 7)
    reader = RemoteCheckpointRecorder(open_run(mode="read"))
    assert_same(reader.load(), SHARDED)
    reader.load_files(tmp_path / "out")
    assert listing(tmp_path / "out") == listing(sharded)


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_folder_that_lacks_anything_is_refused(name, fault, recorder, sharded):
    (sharded / name).unlink() if fault == "missing" else os.truncate(
        sharded / name, (sharded / name).stat().st_size - 30
    )
    assert recorder.record_files(sharded).tensor_names == []
    with pytest.raises(DeserializeError, match=r"looks like .*use load_files"):
        recorder.load()
    torch.save({"cpu": torch.ones(2)}, sharded / "rng.pt")
    recorder.record_files(sharded)
    with pytest.raises(DeserializeError, match="cannot be loaded whole"):
        recorder.load()


def test_a_file_that_an_earlier_release_took_for_one_archive_is_a_gap(sharded):
    with contextlib.ExitStack() as scratch:
        files = gather(
            [Input("a.pt", Source.of_bytes((sharded / "__0_0.distcp").read_bytes()))], True, scratch
        ).files
    earlier = Files(True, [dataclasses.replace(files.members[0], name="__0_0.distcp")])
    assert ([gap.kind for gap in earlier.gaps()], files.gaps()) == (["broken"], [])


def test_whatever_the_index_says_the_files_are_kept(tmp_path):
    torch_dcp.save({"a": {"w": torch.ones(2, 3)}, "b": [torch.ones(1), 2]}, checkpoint_id=tmp_path / "saved")
    index, values = ((tmp_path / "saved" / name).read_bytes() for name in (".metadata", "__0_0.distcp"))
    rng, formats = random.Random(0), set()
    for _ in range(ROUNDS):
        inputs = [
            Input(".metadata", Source.of_bytes(damaged(index, rng))),
            Input("__0_0.distcp", Source.of_bytes(values)),
        ]
        with contextlib.ExitStack() as scratch:
            members = gather(inputs, True, scratch).files.members
        assert [member.size for member in members] == [each.source.size for each in inputs]
        assert "unexpectedly" not in (members[0].note or "")
        formats.add(members[1].format)
    assert formats == {None, "torch-distcp"}
