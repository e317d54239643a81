import struct

import gguf
import numpy as np
import pytest

from tests.files.makers import Opened, gguf_file
from tests.state.memory import exact

ARRAYS = {
    f"blk.{code}": np.arange(30).reshape(2, 3, 5).astype(code)
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
}


@pytest.mark.parametrize("options", [{}, {"alignment": 128}, {"endianess": gguf.GGUFEndian.BIG}], ids=str)
def test_plain_tensors_load_in_their_shapes(options):
    opened = Opened(gguf_file({name: array.copy() for name, array in ARRAYS.items()}, **options))
    assert (opened.format, opened.note) == ("gguf", None)
    assert (opened["blk.f4"].offset is None) == ("endianess" in options)
    assert exact(opened.load()) == exact(ARRAYS)


def test_every_type_has_the_bytes_that_the_library_reads(tmp_path):
    rng, kinds = np.random.default_rng(0), {kind.name: kind for kind in gguf.GGML_QUANT_SIZES}
    arrays = {
        name: rng.integers(256, size=(3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
        for name, kind in kinds.items()
    }
    (path := tmp_path / "model.gguf").write_bytes(gguf_file(arrays, kinds))
    opened = Opened(path.read_bytes())
    loaded = opened.load()
    assert {name: array.tobytes() for name, array in loaded.items()} == {
        tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors
    }
    assert (opened["BF16"].dtype, loaded["BF16"].shape, loaded["Q4_K"].shape) == (
        "bfloat16",
        (3, 2),
        (3, 288),
    )
    assert "listed as bytes: 'Q4_0'" in opened.note


def test_a_type_from_the_future_is_listed_as_bytes():
    data = gguf_file({"new": np.ones(8, "i8"), "old": np.ones(2, "f4")})
    opened = Opened(data.replace(struct.pack("<QI", 8, 27), struct.pack("<QI", 8, 999)))
    assert exact(opened.load()) == exact({"new": np.ones(8, "i8").view("u1"), "old": np.ones(2, "f4")})


def test_versions_and_damage():
    data = gguf_file(ARRAYS)
    assert exact(Opened(b"GGUF\2" + data[5:]).load()) == exact(ARRAYS)
    assert "its version is 1" in Opened(b"GGUF\1" + data[5:]).note
    assert "cut short" in Opened(data[:-100]).note
    assert "too many values" in Opened(data[:16] + b"\xff" * 8 + data[24:]).note
    assert Opened(gguf_file({})).load() == {}
