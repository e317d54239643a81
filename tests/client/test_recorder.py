import copy
import dataclasses
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import milepost
from milepost import (
    CheckpointNotFound,
    Conflict,
    ExperimentRun,
    HalfPrecisionSettings,
    InvalidRequest,
    RemoteCheckpointRecorder,
    Retention,
    RunNotFound,
    UnsupportedRecord,
)
from milepost_core.protocol.references import Address


@milepost.record
@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    name: str


def test_a_record_returns_exactly_on_every_backend(any_service, open_run):
    tied = torch.randn(3_000_000)
    state = {
        "tied": (tied, tied),
        "turned": torch.randn(700, 900).T.to(torch.bfloat16),
        "small": [np.arange(n, dtype=np.int16) for n in range(4)],
        "zeros": np.zeros(5_000_000, np.float32),
        7: {"7": 2**100, "blob": bytes(range(256)) * 5000, "empty": {}},
    }
    entry = RemoteCheckpointRecorder(open_run()).record(state)
    assert entry.full_bytes == 12_000_000 + 1_260_000 + 12 + 20_000_000 + 1_280_000
    loaded = RemoteCheckpointRecorder(open_run(mode="read")).load()
    assert loaded["tied"][0] is loaded["tied"][1]
    assert torch.equal(loaded["tied"][0], tied)
    assert torch.equal(loaded["turned"], state["turned"])
    assert [array.tolist() for array in loaded["small"]] == [[], [0], [0, 1], [0, 1, 2]]
    assert not loaded["zeros"].any()
    assert loaded[7] == state[7]


def test_an_entry_holds_what_was_said_of_it(any_database, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    entry = recorder.record(
        {"model": {"w": np.ones((2, 2), np.float32)}, "moments": [torch.ones(1)]},
        Path("../out/model-1.pt"),
        step=np.int64(5),
        tags={"b", "a"},
        metrics={"loss": torch.tensor(0.5, requires_grad=True), "acc": np.float32(1), "odd": -math.inf},
        metadata={"seed": 7, "sizes": (1, 2)},
        timestamp_secs=0,
    )
    assert (entry.version, entry.name, entry.step, entry.tags) == (1, "../out/model-1.pt", 5, ["a", "b"])
    assert entry.metrics == {"loss": 0.5, "acc": 1.0, "odd": -math.inf}
    assert entry.metadata == {"seed": 7, "sizes": [1, 2]}
    assert (entry.timestamp_secs, entry.full_bytes, entry.attempt, entry.is_delta()) == (0, 20, 1, False)
    assert entry.tensor_names == recorder.entries()[0].tensor_names == ["model.w", "moments.0"]
    assert recorder.entries() == [entry] == [recorder.latest()] == [pickle.loads(pickle.dumps(entry))]


def test_selectors_pick_the_newest_entry_that_matches(any_database, open_run):
    recorder = RemoteCheckpointRecorder(open_run(retention=Retention(metric="loss")))
    for version, (name, step, loss) in enumerate(
        [("a", 1, 3), ("b", 1, 1), ("a", 2, 2), ("b", 2, math.nan)], 1
    ):
        recorder.record(version, name, step=step, metrics={"loss": loss}, tags=["odd"] if version % 2 else [])
    assert [recorder.load(), recorder.load("a"), recorder.load(step=1), recorder.load(version=1)] == [
        4,
        3,
        2,
        1,
    ]
    assert [recorder.load(tag="odd"), recorder.load(tag="odd", step=1)] == [3, 1]
    assert [recorder.load(best=True), recorder.load("a", best=True), recorder.load(best=("loss", "max"))] == [
        2,
        3,
        1,
    ]
    assert [entry.version for entry in recorder.entries("b")] == [2, 4]
    with pytest.raises(CheckpointNotFound, match="name 'c'"):
        recorder.load("c")
    with pytest.raises(FileNotFoundError, match="version 1 and name 'b'"):
        recorder.entry("b", version=1)


def test_tags_mark_many_versions_move_and_guard_against_deletion(any_database, open_run):
    recorder = RemoteCheckpointRecorder(open_run())
    for value in range(3):
        recorder.record(value)
    recorder.tag(1, "good")
    assert recorder.tag(2, "good").tags == ["good"]
    assert [entry.version for entry in recorder.entries(tag="good")] == [1, 2]
    recorder.tag(3, "good", move=True)
    assert [entry.tags for entry in recorder.entries()] == [[], [], ["good"]]
    with pytest.raises(Conflict, match="tagged good"):
        recorder.delete(3)
    recorder.delete(3, force=True)
    recorder.tag(2, "x")
    assert recorder.untag(2, "x").tags == []
    recorder.delete(2)
    assert recorder.record(None).version == 4
    with pytest.raises(CheckpointNotFound):
        recorder.delete(2)


def test_records_are_converted_and_items_are_not(recorder):
    recorder.record(Layer(np.ones(2), "first"), "layer")
    assert type(recorder.load("layer")) is Layer
    recorder.save_item({"w": np.arange(3)}, "item")
    assert recorder.load_item("item")["w"].tolist() == [0, 1, 2]
    with pytest.raises(UnsupportedRecord, match="state_dict"):
        recorder.save_item(torch.nn.Linear(1, 1), "module")
    assert recorder.file_extension() == "safetensors"


def test_half_precision_halves_the_bytes_and_loads_as_the_original_dtype(recorder):
    half = RemoteCheckpointRecorder(recorder.run, settings=HalfPrecisionSettings())
    weight = torch.randn(1000)
    assert half.record({"w": weight}).full_bytes == 2000
    assert torch.equal(recorder.load()["w"], weight.half().float())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"record": {"a": [1, {"f": print}]}}, r"a\.1\.f"),
        ({"step": -1}, "step must be"),
        ({"step": 1.5}, "step must be a whole number"),
        ({"tags": ["a/b"]}, "tags must be.*'a-b' would do"),
        ({"metrics": [0.5]}, "metrics must be a dict"),
        ({"metadata": "text"}, "metadata must be a dict"),
        ({"timestamp_secs": math.nan}, "timestamp_secs"),
        ({"name": ""}, "name must be"),
        ({"name": 3}, "name must be a string"),
    ],
)
def test_bad_input_names_its_field_and_stores_nothing(recorder, arguments, words):
    for save in (recorder.record, recorder.record_async):
        with pytest.raises((InvalidRequest, UnsupportedRecord), match=words):
            save(**{"record": np.ones(10)} | arguments)
    assert recorder.entries() == []
    assert recorder.run.project_stats().other_bytes == 0


def test_a_label_does_not_cost_the_checkpoint(recorder, caplog):
    metrics = {"loss": 0.5, "dice": {"liver": torch.tensor(0.25), 2: 1}, "f1": None, "iou": np.arange(2)}
    entry = recorder.record(1, metrics=metrics)
    assert entry.metrics == {"loss": 0.5, "dice/liver": 0.25, "dice/2": 1, "iou/0": 0, "iou/1": 1}
    assert caplog.text == ""
    recorder.run.log_metrics(1, {"dice": {"liver": 0.5}, "f1": None})
    assert recorder.run.metrics() == {"dice/liver": {1: 0.5}}

    metrics = {"curve": torch.zeros(5000), "phase": "val", "confusion": np.eye(2), "": 1, "loss": 0.5}
    metadata = {
        "text": "x" * 2**21,
        "graph": torch.eye(2).to_sparse(),
        "dtype": torch.float16,
        "config": OmegaConf.create({"lr": "???"}),
    }
    entry = recorder.record_async(2, metrics=metrics, metadata=metadata).result()
    assert (len(entry.metrics), entry.metrics["loss"], recorder.load()) == (1000, 0.5, 2)
    assert entry.metadata == {"dtype": "torch.float16", "config": {"lr": "???"}}
    assert all(word in caplog.text for word in ("'phase'", "'confusion'", "'curve/999'", "metadata['text']"))


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("tune/org/model-7b", "tune/org-model-7b"),
        ("my project/run #1", "my-project/run-1"),
        ("run", "default/run"),
    ],
)
def test_the_refusal_of_a_name_offers_one_that_works(name, offered):
    with pytest.raises(InvalidRequest, match=f"'{offered}' would do"):
        ExperimentRun(name)
    assert str(Address.parse(offered)) == offered


@pytest.mark.parametrize(
    "name", ["run", "a/b/c", "../run", "project/..", "project/", "project/a b", "a/b@1", None]
)
def test_a_run_name_that_could_reach_elsewhere_is_refused(name):
    with pytest.raises(InvalidRequest, match="name"):
        ExperimentRun(name)


def test_read_mode_creates_and_changes_nothing(service, open_run, project):
    with pytest.raises(RunNotFound):
        open_run(mode="read")
    assert service.request("GET", f"/v1/projects/{project}/runs").status == 404
    with open_run() as run:
        RemoteCheckpointRecorder(run).record(1)
    before = run.info()
    with open_run(mode="read") as reader:
        recorder = RemoteCheckpointRecorder(reader)
        assert recorder.load() == 1
        changes = [lambda: recorder.record(2), lambda: recorder.delete(1), lambda: recorder.tag(1, "t")]
        changes += [
            lambda: recorder.resume({}),
            lambda: reader.log_info("x"),
            lambda: reader.rewind(1),
            reader.prune,
        ]
        for change in changes:
            with pytest.raises(InvalidRequest, match="mode='read'"):
                change()
    assert run.info() == before


def test_a_recorder_without_a_run_opens_the_one_in_the_environment(service, project, monkeypatch):
    with pytest.raises(InvalidRequest, match="MILEPOST_RUN"):
        RemoteCheckpointRecorder()
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/given")
    with RemoteCheckpointRecorder().run as run:
        assert run.name == f"{project}/given"


def test_copies_share_the_connection_and_nothing_shows_the_token(recorder, service):
    for twin in (copy.copy(recorder), copy.deepcopy(recorder)):
        assert twin.run is recorder.run
    entry = recorder.record(1)
    assert service.token not in f"{recorder!r} {entry!r} {vars(recorder._client)}"
    assert service.token.encode() not in pickle.dumps(recorder.latest())


def test_eight_clients_write_at_once_and_no_version_is_doubled(any_database, open_run):
    def work(client):
        recorder = RemoteCheckpointRecorder(open_run())
        return [(recorder.record(np.full(9, 10 * client + n)).version, 10 * client + n) for n in range(4)]

    with ThreadPoolExecutor(8) as pool:
        saved = dict(pair for pairs in pool.map(work, range(8)) for pair in pairs)
    assert sorted(saved) == list(range(1, 33))
    reader = RemoteCheckpointRecorder(open_run(mode="read"))
    assert {version: reader.load(version=version)[0] for version in saved} == saved


def test_a_machine_without_torch_loads_a_torch_record_as_arrays(recorder):
    recorder.record({"w": torch.tensor([1.5, -2]).bfloat16()})
    script = f"""
import sys
sys.modules["torch"] = None
import milepost
w = milepost.RemoteCheckpointRecorder(milepost.ExperimentRun({recorder.run.name!r}, mode="read")).load()["w"]
print(type(w).__name__, w.dtype, w.tolist())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "ndarray bfloat16 [1.5, -2.0]\n"
    )


def test_importing_the_client_imports_no_framework():
    script = "import sys, milepost; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"torch", "jax", "ml_dtypes", "rich", "typer"}
    heavy |= {"fastapi", "pydantic", "sqlalchemy", "boto3", "milepost_server"}
    assert "milepost" in imported
    assert not imported & heavy
