import json
import os
import re
import subprocess

import msgpack
import numpy as np
from safetensors.numpy import load_file, save_file

from milepost import ExperimentRun, RemoteCheckpointRecorder
from tests.rig.process import ROOT


def burn_record(item):
    metadata = {
        "float": "f32",
        "int": "i32",
        "format": "burn_core::record::file::NamedMpkFileRecorder",
        "version": "0.17.0",
        "settings": "",
    }
    return msgpack.packb({"metadata": metadata, "item": item, "_b": None})


def test_the_walk_through_does_what_it_says(new_service, tmp_path):
    service = new_service()
    folder = tmp_path / "work"
    (folder / "checkpoint").mkdir(parents=True)
    for value, name in enumerate(("model", "later")):
        save_file({"body.w": np.full(9000, value), "head.w": np.ones(2)}, folder / f"{name}.safetensors")
    (folder / "resumed.safetensors").write_bytes((folder / "later.safetensors").read_bytes()[:1000])
    tensor = {"bytes": np.arange(2, dtype="<f4").tobytes(), "shape": [2], "dtype": "F32"}
    items = {
        "model": {"weight": {"id": "a", "param": tensor}},
        "optim": {"a": {"moment": tensor}},
        "scheduler": None,
    }
    for name, item in items.items():
        (folder / f"checkpoint/{name}-7.mpk").write_bytes(burn_record(item))

    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/curl.md").read_text(), re.DOTALL))
    token = service.cli("token", "create", "vision").stdout.strip()
    output = subprocess.check_output(
        ["bash", "-euc", script], cwd=folder, env=os.environ | {"MILEPOST_TOKEN": token}, text=True
    )

    answers = []
    while output:
        answer, end = json.JSONDecoder().raw_decode(output)
        answers, output = [*answers, answer], output[end:]
    first, _, listed, latest, _, best, tagged, _, analysis, attempt, run, burn = answers
    assert (first["files"][0]["format"], sorted(first["tensor_names"])) == (
        "safetensors",
        ["body.w", "head.w"],
    )
    assert (len(listed["items"]), latest["step"], best["step"], tagged["tags"]) == (2, 200, 100, ["baseline"])
    assert (analysis["last_healthy_version"], attempt["from_version"], run["state"]) == (1, 1, "finished")
    assert run["attempt"] == 3
    assert (burn["kind"], burn["num_tensors"]) == ("folder", 2)
    copies = {
        "best.safetensors": "model.safetensors",
        "resumed.safetensors": "later.safetensors",
        "only-model.mpk": "checkpoint/model-7.mpk",
    }
    for copy, original in (
        copies | {f"restored/{name}-7.mpk": f"checkpoint/{name}-7.mpk" for name in items}
    ).items():
        assert (folder / copy).read_bytes() == (folder / original).read_bytes()
    assert list(load_file(folder / "head.safetensors")) == ["head.w"]
    with ExperimentRun("vision/burn", mode="read") as reader:
        assert RemoteCheckpointRecorder(reader).load()["model-7.mpk"]["weight"].tolist() == [0, 1]
