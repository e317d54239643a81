import contextlib
import functools
import gzip
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from milepost_core.files.parsers import inspect, limits
from milepost_core.files.source import Source
from tests.files import makers
from tests.files.makers import Opened, torch_file, zip_file

UNKNOWN = "not a format that Milepost knows"
MIB = 1 << 20
BIG_FILES = {
    "torch": lambda array: torch_file(torch.from_numpy(array).T),
    "npz": lambda array: makers.npz_file({"a": array}, compressed=True),
    "burn-mpk": lambda array: makers.burn_mpk(makers.burn_tensor(array)),
    "burn-mpk-gz": lambda array: gzip.compress(makers.burn_mpk(makers.burn_tensor(array)), 1),
    "burn-bpk": lambda array: makers.burn_bpk({"a": array}),
    "burn-json": lambda array: makers.burn_json({"value": [], "shape": [array.size]}).replace(
        b'"value": [', b'"value": [' + b"0.5," * (array.size - 1) + b"0.5"
    ),
}


def nested(depth, inner=1):
    return functools.reduce(lambda value, _: [value], range(depth), inner)


def pickled(opcodes):
    return zip_file({"archive/data.pkl": opcodes})


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b'{"metadata": {"total_size": 1}}', gzip.compress(b"text"), zip_file({"a.txt": b"text"})],
    ids=range(5),
)
def test_other_files_are_unknown_whatever_their_name(data):
    assert {Opened(data, name).note for name in ("", "a.safetensors", "a.mpk", "a.json")} == {UNKNOWN}


def test_other_json_is_dismissed_from_its_first_bytes():
    data, asked = json.dumps({"version": "1.0", "vocab": list(range(50_000))}).encode(), []

    def read(offset, out):
        asked.append(offset + len(out))
        out[:] = data[offset : offset + len(out)]

    assert inspect(Source(len(data), read), "tokenizer.json", contextlib.ExitStack()).note == UNKNOWN
    assert max(asked) <= 256


def test_a_failing_disk_is_not_blamed_on_the_file():
    data = torch_file(torch.ones(1000))

    def read(offset, out):
        if offset:
            raise OSError("the disk failed")
        out[:] = data[: len(out)]

    with pytest.raises(OSError, match="the disk failed"):
        inspect(Source(len(data), read), "", contextlib.ExitStack())


@pytest.mark.parametrize("form", BIG_FILES)
def test_memory_does_not_grow_with_a_tensor(form):
    array = np.zeros((1024 if form == "burn-json" else 4096, 1024), "f4")
    source, out = makers.source_of(BIG_FILES[form](array)), memoryview(bytearray(MIB))
    with contextlib.ExitStack() as scratch:
        tracemalloc.start()
        scratch.callback(tracemalloc.stop)
        contents = inspect(source, "", scratch)
        contents.tensors[0].read(MIB, out)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    assert (contents.format, contents.tensors[0].nbytes) == (form, array.nbytes)


def test_the_deepest_tree_loads_and_a_deeper_one_is_plain_bytes():
    assert Opened(torch_file(nested(99))).load() == nested(99)
    for write in (torch_file, makers.burn_mpk, makers.burn_json):
        assert "nested more than 98 deep" in Opened(write(nested(100))).note
    assert "nested more than 98 deep" in Opened(pickled(b")" + b"\x85" * 100_000 + b".")).note


def test_a_memo_cannot_multiply_values():
    assert "too many values" in Opened(pickled(b"N" + b"2\x86" * 60 + b".")).note


def test_a_memo_cannot_multiply_text():
    assert "too much text" in Opened(torch_file(["x" * MIB] * 100)).note
    assert "too much text" in Opened(torch_file([{"x" * MIB: 1}] * 100)).note


def test_a_long_key_counts_in_every_name_beneath_it():
    assert "names are too long" in Opened(torch_file({"x" * MIB: [torch.ones(1)] * 100})).note


def test_views_cannot_multiply_bytes():
    base = torch.zeros(MIB, dtype=torch.uint8)
    for bomb in (base[:1].expand(2**40), [base[start:] for start in range(400)]):
        assert "add up to too much" in Opened(torch_file(bomb)).note


def test_scattered_views_cannot_multiply_reads():
    scattered = torch.zeros(MIB, dtype=torch.uint8).as_strided([2] * 6, [9000 * 2**n for n in range(6)])
    assert Opened(torch_file(scattered)).format == "torch"
    base = torch.zeros(9 * MIB, dtype=torch.uint8)
    many = [base.as_strided([1000], [9000], start) for start in range(1200)]
    assert "add up to too much" in Opened(torch_file(many)).note


def test_compressed_data_cannot_fill_the_disk(monkeypatch):
    monkeypatch.setattr(limits, "_GRACE_BYTES", MIB)
    array = np.zeros(4 * MIB, "u1")
    zipped = zip_file({"a.npy": makers.npy_file(array)}, zipfile.ZIP_DEFLATED)
    for bomb in (zipped, gzip.compress(makers.burn_mpk(makers.burn_tensor(array)))):
        assert "unpacks to too much" in Opened(bomb).note


def test_a_hundred_thousand_tensors_are_listed():
    header = {f"t{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(100_000)}
    source = makers.source_of(makers.safetensors_with_header(header, bytes(100_000)))
    assert len(inspect(source, "", contextlib.ExitStack()).tensors) == 100_000
