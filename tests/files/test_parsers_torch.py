import argparse
import collections
import enum
import io
import os
import pathlib
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost_core.files.parsers import views
from tests.files.makers import Opened, bytes_of, torch_file, zip_file, zip_members
from tests.state.memory import exact

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float4_e2m1fn_x2", "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
]


class Calls:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def with_pickle(pickle):
    return zip_file({"archive/data.pkl": pickle})


def test_a_training_checkpoint_lies_in_the_file_and_loads_as_torch_would():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "lr": scheduler.state_dict()}
    opened = Opened(torch_file(state), "wrong.npy")
    assert (opened.format, opened.note) == ("torch", None)
    assert opened["model.0.weight"].shape == (4, 3)
    assert all(found.offset for found in opened.tensors)
    assert exact(opened.load()) == exact(state)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_plain_values_come_back(protocol):
    value = {
        "numbers": [0, -1, 255, 70_000, 2**63, -(2**200), 1.5, float("inf"), 1 + 2j, True, None],
        "text": [
            "",
            "é",
            "\ud800",
            b"",
            b"\xff\0",
            b"x" * 5000,
            bytearray(b"ab"),
            bytearray(5000),
            bytearray(),
        ],
        (1, "a"): {2: {3, 4}, 2.5: frozenset("ab"), None: (), b"k": collections.Counter("aab")},
        "more": [collections.deque([1], 3), collections.deque([2]), range(4), slice(1, None)],
        "default": collections.defaultdict(list, a=[1]),
        "args": argparse.Namespace(out=pathlib.Path("/a/b"), there=pathlib.PureWindowsPath("c:/x/y")),
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), torch.Size([2, 3])],
        "numpy": [
            np.float32(0.1),
            {np.int64(3): np.dtype("i2")},
            np.arange(6).reshape(2, 3).T,
            np.ones(3, "f4"),
        ],
        "parameters": [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), False)],
        "grad": torch.ones(1, requires_grad=True),
        "edge": [torch.tensor(3), torch.empty(0, 4)],
    }
    assert exact(Opened(torch_file(value, pickle_protocol=protocol)).load()) == exact(value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits():
    raw = torch.arange(96, dtype=torch.uint8)
    state = {name: (raw % 2 if name == "bool" else raw.clone()).view(getattr(torch, name)) for name in DTYPES}
    opened = Opened(torch_file(state))
    assert [found.dtype for found in opened.tensors] == DTYPES
    assert exact(opened.load()) == exact(state)


def test_views_of_one_storage_and_ties():
    base = torch.arange(24.0).reshape(4, 6)
    state = {"a": base, "tied": base.detach(), "rows": base[1:3], "t": base.T, "wide": base[0].expand(3, 6)}
    opened = Opened(torch_file(state))
    assert opened.indexes["a"] == opened.indexes["tied"]
    assert opened["rows"].offset == opened["a"].offset + 24
    assert opened["t"].offset is opened["wide"].offset is None
    assert exact(opened.load()) == exact(state)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([0, 1, 2, 3, 7, 12, 60])), max_size=4),
    st.integers(0, 5),
    st.sampled_from([8, 64, 4096]),
    st.sampled_from([0, 16, 4096]),
)
def test_any_strides_read_as_torch_sees_them(axes, start, window, gap):
    view = torch.arange(1300, dtype=torch.int32).as_strided([n for n, _ in axes], [s for _, s in axes], start)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_WINDOW_BYTES", window)
        patch.setattr(views, "_GAP_BYTES", gap)
        assert Opened(torch_file(view)).data[0] == view.numpy().tobytes()


def test_a_large_transposed_tensor_reads_from_several_threads():
    view = torch.arange(700 * 3000, dtype=torch.int32).reshape(700, 3000).T
    (found,) = Opened(torch_file(view)).tensors
    with ThreadPoolExecutor(3) as pool:
        assert {bytes(each) for each in pool.map(bytes_of, [found] * 3)} == {view.numpy().tobytes()}


def test_lazy_conjugates_and_negatives_are_resolved():
    number = torch.randn(2, 3, dtype=torch.complex64)
    state = [
        number,
        number.conj(),
        number.clone().conj().imag,
        number.conj()._neg_view(),
        torch.arange(3)._neg_view(),
    ]
    assert exact(Opened(torch_file(state)).load()) == exact(state)


def test_a_big_endian_file_is_swapped():
    state = [torch.arange(5.0), torch.randn(3, dtype=torch.complex64)]
    members = zip_members(torch_file(state))
    members["archive/byteorder"] = b"big"
    for name in ("archive/data/0", "archive/data/1"):
        members[name] = np.frombuffer(members[name], "u4").byteswap().tobytes()
    assert exact(Opened(zip_file(members)).load()) == exact(state)


def test_a_rezipped_file_is_read_whether_deflated_or_zip64(monkeypatch):
    state = {"w": torch.randn(20, 3)}
    members = zip_members(torch_file(state))
    deflated = Opened(zip_file(members, zipfile.ZIP_DEFLATED))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    wide = Opened(zip_file(members))
    assert deflated["w"].offset is None and wide["w"].offset
    assert exact(deflated.load()) == exact(wide.load()) == exact(state)


def test_nothing_that_the_pickle_names_is_called(tmp_path):
    target = str(tmp_path / "made")
    loaded = Opened(torch_file({"x": Calls(os.mkdir, (target,)), "w": torch.ones(1)})).load()
    assert loaded["x"] == {"__class__": f"{os.name}:mkdir", "args": (target,)}
    assert not os.path.exists(target)


def test_the_tensors_inside_unknown_objects_are_listed():
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.note = "dropped"
    holder = torch.ones(2)
    holder.scale = torch.ones(1)
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.qint8)
        state = {
            "m": torch.nn.Linear(2, 3),
            "p": tagged,
            "h": holder,
            "q": quantised,
            "s": holder.to_sparse(),
        }
        opened = Opened(torch_file(state))
    assert {"m.weight", "p", "h.data", "h.scale", "s.values"} <= opened.indexes.keys()
    loaded = opened.load()
    assert loaded["h"]["__class__"] == "torch:Tensor"
    assert loaded["q"]["int_repr"].tolist() == [[2, 2], [2, 2]]


def test_keys_that_could_not_load_turn_a_dict_into_pairs():
    opened = Opened(torch_file([{torch.ones(1): 1}, {enum.FlagBoundary.KEEP: 2}, {torch.ones(1)}]))
    by_tensor, by_enum, members = opened.load()
    assert exact([by_tensor, members]) == exact([[(torch.ones(1), 1)], [torch.ones(1)]])
    assert by_enum[0][1] == 2
    assert Opened(with_pickle(b"}(K\x01N\x88Nu.")).load() == [(1, None), (True, None)]


def test_a_cycle_is_cut():
    loop = [1]
    loop.append(loop)
    assert Opened(torch_file(loop)).load() == [1, "<the enclosing builtins:list>"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_format_from_before_1_6_lies_in_the_file(protocol):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [base, base[1:3], base.T, torch.empty(0)],
        "half": torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16)),
        "long": "x" * (3 << 19),
        "array": np.arange(3),
    }
    data = torch_file(state, _use_new_zipfile_serialization=False, pickle_protocol=protocol)
    opened = Opened(data)
    assert (opened.format, opened.note, bool(opened["half"].offset)) == ("torch", None, True)
    assert exact(opened.load()) == exact(state)
    assert "cut short" in Opened(data[:-1]).note


def test_what_python_2_pickled_loads():
    data = torch_file(torch.arange(3.0), _use_new_zipfile_serialization=False)
    start = data.index(b"ctorch._utils")
    end = data.index(b".\x80\x02]", start)
    ordered = b"ccollections\nOrderedDict\n](](U\x01w" + data[start:end] + b"e](U\x01bU\x01\xffee\x85R"
    loaded = Opened(data[:start] + ordered + data[end:]).load()
    assert exact(loaded) == exact(collections.OrderedDict(w=torch.arange(3.0), b=b"\xff"))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(1))
        self.embed = torch.nn.Embedding(5, 4)
        block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.BatchNorm1d(4))
        self.blocks = torch.nn.ModuleList([block, block])
        self.head = torch.nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("kept", torch.randn(2))
        self.register_buffer("absent", None)
        self.plain = torch.ones(7)

    def forward(self, x):
        return self.head(self.blocks[0](self.embed(x))) * self.scale


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_model_loads_as_its_state_dict(is_zip):
    def make():
        model = Network()
        model.register_buffer("cache", torch.randn(3), persistent=False)
        model.register_module("nothing", None)
        model.rnn, model.extra = torch.nn.LSTM(2, 2), torch.nn.ParameterList([torch.randn(2)])
        return model

    model, other = make(), make()
    alone = Opened(torch_file(model, _use_new_zipfile_serialization=is_zip))
    assert list(alone.indexes) == list(model.state_dict())
    assert alone.indexes["head.weight"] == alone.indexes["embed.weight"]
    assert exact(dict(alone.load())) == exact(dict(model.state_dict()))
    nested = Opened(torch_file({"ema": model, "epoch": 3}, _use_new_zipfile_serialization=is_zip))
    assert nested.load(into={"ema": other, "epoch": 0})["epoch"] == 3
    assert exact(other.state_dict()) == exact(model.state_dict())


def test_a_module_with_packed_weights_keeps_them():
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(3, 2)))
        opened = Opened(torch_file(model))
    assert ("int8", (2, 3)) in [(opened[name].dtype, opened[name].shape) for name in opened.indexes]


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_torchscript_loads_as_its_state_dict(how):
    model = Network().eval()
    with warnings.catch_warnings(action="ignore"):
        made = torch.jit.trace(model, torch.arange(2)) if how == "trace" else torch.jit.script(model)
        torch.jit.save(made := torch.jit.freeze(made) if how == "freeze" else made, out := io.BytesIO())
    opened = Opened(out.getvalue())
    assert exact(dict(opened.load())) == exact(dict(made.state_dict()))
    assert ("constants of its code" in (opened.note or "")) == (how == "freeze")


def test_archives_in_a_row_all_load():
    values = [{"a": torch.ones(2)}, torch.arange(3), 0.5]
    assert exact(Opened(b"".join(map(torch_file, values))).load()) == exact(values)


def test_damage_is_named():
    data = torch_file({"w": torch.ones(100)})
    members = zip_members(data)
    assert Opened(data[:-30]).note == "looks like torch, but it is cut short: its zip directory is missing"
    assert "points past" in Opened(zip_file(members | {"archive/data/0": bytes(8)})).note
    assert "byte order" in Opened(zip_file(members | {"archive/byteorder": b"middle"})).note
    del members["archive/data/0"]
    assert "lacks the member 'archive/data/0'" in Opened(zip_file(members)).note


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_file_of_a_distributed_checkpoint_gives_each_of_its_values(tmp_path):
    state = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.ones(4, dtype=torch.bfloat16), "lr": 0.5}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
    data = (tmp_path / "__0_0.distcp").read_bytes()
    opened = Opened(data, "__0_0.distcp")
    assert (opened.format, all(each.offset for each in opened.tensors)) == ("torch-distcp", True)
    assert sorted(map(repr, opened.load())) == sorted(map(repr, state.values()))
    for broken in (data[:-30], data[:100] + data):
        assert Opened(broken, "__0_0.distcp").note.startswith("looks like torch-distcp, but")
