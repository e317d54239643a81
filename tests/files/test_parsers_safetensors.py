import base64
import collections

import ml_dtypes
import msgpack
import numpy as np
import pytest
import safetensors.torch
import torch

from milepost.errors import InvalidRequest
from milepost_core.files.parsers import safetensors_header, safetensors_writer
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Node
from tests.files.makers import Opened, download, safetensors_with_header
from tests.state.memory import Saved, exact

TIED = torch.arange(6.0)
RECORD = {
    "odd": np.arange(3, dtype="u1"),
    "model": collections.OrderedDict(embed=TIED, head=TIED, half=torch.ones(3, dtype=torch.bfloat16)),
    "__metadata__": np.arange(2),
    "lacking": [np.array([1j]), np.array(["abc"]), np.ones(3, ml_dtypes.int4), np.array(2j)],
    "blob": b"x" * 5000,
    "plain": {1: 2**70, "empty": np.zeros((0, 2))},
}


@pytest.fixture
def on_disk(tmp_path):
    def write(data):
        (path := tmp_path / "file.safetensors").write_bytes(data)
        return path

    return write


def test_every_dtype_of_the_library_is_read_in_place():
    names = [*safetensors_writer.CODES, "float4_e2m1fn_x2"]
    state = {name: (torch.arange(32, dtype=torch.uint8) % 2).view(getattr(torch, name)) for name in names}
    opened = Opened(safetensors.torch.save(state, {"format": "pt"}))
    assert (opened.format, opened.note) == ("safetensors", None)
    for name, array in opened.load().items():
        assert (opened[name].dtype, array.shape) == (name, state[name].shape)
        assert opened[name].offset and array.tobytes() == bytes([0, 1] * 16)
    assert opened.indexes.keys() == state.keys()


def test_an_unknown_dtype_is_listed_as_bytes():
    header = {"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}
    opened = Opened(safetensors_with_header(header, b"abc"))
    assert opened.load()["w"].tobytes() == b"abc"
    assert opened.note.endswith("listed as bytes: 'w'")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [3]}, "do not match its shape"),
        ({"shape": [True, 2]}, "not a whole number"),
        ({"shape": [4], "data_offsets": [0, 16]}, "cut short"),
        ({"data_offsets": [8, 0]}, "cut short"),
        ({"data_offsets": None}, "no tensor"),
        ({"shape": [0, 2**60], "data_offsets": [0, 0]}, "too large"),
    ],
)
def test_damage_is_named(change, cause):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change
    note = Opened(safetensors_with_header({"w": entry}, bytes(8))).note
    assert note.startswith("looks like safetensors, but ") and cause in note


def test_the_library_opens_a_download(on_disk):
    path = on_disk(download(Saved(RECORD)))
    loaded = safetensors.torch.load_file(path)
    assert torch.equal(loaded["model.embed"], TIED) and torch.equal(loaded["model.head"], TIED)
    assert loaded["model.half"].dtype == torch.bfloat16
    assert loaded["__metadata___"].tolist() == [0, 1]
    assert (loaded["lacking.0"].shape, loaded["blob"].shape) == ((1, 16), (5000,))
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "pt"


def test_the_library_opens_every_dtype_that_is_written_as_itself(on_disk):
    state = {
        name: torch.ones(8, dtype=torch.uint8).view(getattr(torch, name)) for name in safetensors_writer.CODES
    }
    loaded = safetensors.torch.load_file(on_disk(download(Saved(state))))
    assert exact({name: loaded[name] for name in state}) == exact(state)


@pytest.mark.parametrize("record", [RECORD, {"step": 3}, None, np.arange(3)], ids=range(4))
def test_a_download_gives_back_its_record(record, on_disk):
    saved = Saved(record)
    data = download(saved)
    opened = Opened(data)
    assert (opened.tree, opened.note) == (saved.tree, None)
    assert [TensorInfo(found.dtype, found.shape) for found in opened.tensors] == saved.tensors
    assert exact(opened.load()) == exact(record)
    assert download(opened) == data
    assert len(safetensors.torch.load_file(on_disk(data))) >= len(saved.tensors)


def test_named_tensors_come_alone_and_aligned():
    opened = Opened(download(Saved(RECORD), ["odd", "model.half", "model.head"]))
    assert list(opened.load()) == ["model.head", "model.half", "odd"]
    assert opened["model.head"].offset % 8 == 0 and opened.note is None
    with pytest.raises(InvalidRequest, match="no tensor named 'nope'"):
        download(Saved(RECORD), ["nope"])


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.pop("odd"),
        lambda state: state.update(extra=torch.ones(1)),
        lambda state: state.update(odd=torch.ones(3)),
        lambda state: state.update({"model.head": TIED + 1}),
    ],
)
def test_an_edited_download_falls_back_to_names(edit, on_disk):
    path = on_disk(download(Saved(RECORD)))
    state = safetensors.torch.load_file(path)
    edit(state)
    with safetensors.safe_open(path, "pt") as file:
        opened = Opened(safetensors.torch.save(state, file.metadata()))
    assert "no longer matches" in opened.note
    assert opened.load().keys() == state.keys()


@pytest.mark.parametrize(
    "packed",
    [
        msgpack.packb([2, None, []]),
        msgpack.packb([1, 2**63, []]),
        msgpack.packb([1, None, {"a": 1}]),
        msgpack.packb([1, ["tensor", {"index": 0}, None, None], []]),
        b"\x93\x01\x94\xa1x" + b"\x91" * 900 + b"\xc0\xc0\xc0\x90",
        b"\xdd\x00\x20\x00\x00" * 900,
    ],
    ids=range(6),
)
def test_a_forged_record_is_ignored(packed):
    metadata = {safetensors_writer.RECORD: base64.b64encode(packed).decode()}
    opened = Opened(safetensors_with_header({"__metadata__": metadata}))
    assert opened.load() == {} and "no longer matches" in opened.note


def test_a_header_past_the_librarys_limit_is_refused():
    with pytest.raises(InvalidRequest, match="allows 100,000,000"):
        safetensors_header(Node("list", None, ["x" * 2**20] * 72), [])
