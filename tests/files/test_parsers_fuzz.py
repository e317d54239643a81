"""Whatever the bytes, a file is either plain or lists tensors that read and a tree that loads."""

import argparse
import collections
import contextlib
import gzip
import os
import pathlib
import random
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.errors import DeserializeError
from tests.files import makers
from tests.files.makers import Opened, torch_file, zip_file, zip_members
from tests.state.memory import Saved, exact

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "250"))
GRID = np.arange(6, dtype="f4").reshape(2, 3)
ARRAYS = {"a": GRID, "b": GRID.astype("i8")}
FIELDS = np.zeros((2, 2), [("a", ">i2", (2,)), ("b", "M8[s]"), ("c\n", [("d", "U1")])], order="F")
STATE = {
    "model": torch.nn.Linear(2, 2).state_dict(),
    "views": (
        torch.ones(2, 3).T,
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(2, dtype=torch.uint16),
    ),
    (1, 2.0): [{1, "a"}, collections.Counter("a"), 2**70, b"\xff", 1j, range(3), collections.deque([1], 2)],
    np.int8(1): [
        GRID,
        np.float32(1),
        torch.Size([1]),
        torch.device("cuda:0"),
        torch.nn.Parameter(torch.ones(1)),
    ],
    "args": argparse.Namespace(out=pathlib.Path("a/b"), more=collections.defaultdict(int), f=bytearray(b"a")),
}
EDGES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 4,
    b"\xff" * 8,
    bytes(4),
    b"-1",
    b"9" * 19,
    b"[]",
    b"null",
]


def burn_item(**layout):
    older = makers.burn_parameter(GRID, older=True)
    return {"w": makers.burn_parameter(GRID, **layout), "o": older, "i": {"value": [1, -300], "shape": [2]}}


def as_pickle(protocol, state=STATE):
    members = zip_members(torch_file(state, pickle_protocol=protocol))
    return members["archive/data.pkl"], lambda data: zip_file(members | {"archive/data.pkl": data})


# Bytes to damage, and what makes a file of them.
SEEDS = {
    "safetensors": (safetensors.numpy.save(ARRAYS), bytes),
    "download": (makers.download(Saved({"a": GRID, "b": [GRID, np.array([1j])], "n": 2**70})), bytes),
    "torch": (torch_file(STATE["views"]), bytes),
    "pickle 2": as_pickle(2),
    "pickle 5": as_pickle(5),
    "legacy torch": (torch_file([STATE["views"], GRID], _use_new_zipfile_serialization=False), bytes),
    "module": as_pickle(2, torch.nn.Sequential(torch.nn.BatchNorm1d(1))),
    "gguf": (makers.gguf_file(ARRAYS), bytes),
    "npy": (makers.npy_file(FIELDS), bytes),
    "npz": (makers.npz_file(ARRAYS), bytes),
    "deflated npz": (zip_file({"a.npy": makers.npy_file(GRID)}, zipfile.ZIP_DEFLATED), bytes),
    "mpk": (makers.burn_mpk(burn_item()), bytes),
    "mpk.gz": (gzip.compress(makers.burn_mpk(burn_item(), "f16"), mtime=0), bytes),
    "json": (makers.burn_json(burn_item(as_json=True)), bytes),
    "bpk": (makers.burn_bpk(ARRAYS, 1), bytes),
}


def damaged(seed, rng):
    data = bytearray(seed)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(seed))
        piece = rng.choice(
            [rng.randbytes(1), bytes([data[at] ^ 1]), rng.choice(EDGES), seed[other : other + 9]]
        )
        data[at : at + rng.choice([len(piece), len(piece), 0, 1, 7])] = piece
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def survives(data):
    opened = Opened(data)
    # A download carries a tree as its writer made it, and only a load can judge the details in that.
    with contextlib.suppress(*[DeserializeError] if opened.format == "safetensors" else []):
        opened.load()
    return opened


@pytest.mark.parametrize("name", SEEDS)
def test_damaged_files(name):
    (seed, wrap), rng = SEEDS[name], random.Random(name)
    assert survives(wrap(seed)).format
    formats = {survives(wrap(damaged(seed, rng))).format for _ in range(ROUNDS)}
    assert None in formats


@pytest.mark.parametrize("tail", [b"\n", b"\r\n\x1a", b"signed: abc", bytes(70_000)], ids=len)
@pytest.mark.parametrize("name", [name for name, (_, wrap) in SEEDS.items() if wrap is bytes])
def test_trailing_bytes_are_passed_over(name, tail):
    plain, longer = Opened(SEEDS[name][0]), Opened(SEEDS[name][0] + tail)
    assert (longer.format, longer.note, longer.tree, longer.data) == (
        plain.format,
        None,
        plain.tree,
        plain.data,
    )


@pytest.mark.parametrize("name", ["safetensors", "legacy torch", "npy", "mpk", "json", "bpk"])
def test_a_second_file_after_the_first_is_noted(name):
    assert Opened(SEEDS[name][0] * 2).note.startswith("only partly read: more")


keys = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    keys | st.floats() | st.complex_numbers(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys | st.tuples(keys), inner)
        | st.sets(keys)
    ),
    max_leaves=12,
)


@settings(max_examples=ROUNDS // 5, deadline=None, derandomize=True, database=None)
@given(values, st.integers(2, 5))
def test_any_plain_value_in_a_torch_file(value, protocol):
    assert exact(Opened(torch_file(value, pickle_protocol=protocol)).load()) == exact(value)


fields = st.sampled_from(["id", "param", "bytes", "value", "shape", "dtype", "Bool", "F32", "U8"])
burn_items = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.integers(0, 2)
    | st.floats(width=32)
    | fields,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(fields, inner, max_size=3)
        | st.fixed_dictionaries({"value": st.lists(inner, min_size=2, max_size=2), "shape": st.just([2])})
        | st.fixed_dictionaries({"bytes": inner, "shape": inner, "dtype": inner})
    ),
    max_leaves=12,
)


@settings(max_examples=ROUNDS // 5, deadline=None, derandomize=True, database=None)
@given(burn_items, st.sampled_from([makers.burn_mpk, makers.burn_json]), st.sampled_from(["f32", "bf16"]))
def test_any_item_in_a_burn_record(item, write, float_type):
    opened = survives(write(item, float_type))
    assert (opened.format or opened.note.removeprefix("looks like ")).startswith("burn-")
