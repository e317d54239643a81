import zipfile

import numpy as np
import pytest

from tests.files.makers import Opened, npy_file, npy_with_header, npz_file, zip_file
from tests.state.memory import exact

GRID = np.arange(24).reshape(2, 3, 4)
IN_PLACE = {
    **{code: GRID.astype(code) for code in ("?", "i1", "u8", "f2", "c16", "S3", "U2", "M8[ns]", "m8[5s]")},
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3)),
    "fields": np.ones(3, [("a'\\\n", ">i4"), ("b", "f4", (2, 2)), ("c", [("d", "u1")])]),
    "padded": np.zeros(2, {"names": ["a"], "formats": ["u2"], "offsets": [2], "itemsize": 7}),
}
MADE = {
    "fortran": np.asfortranarray(GRID),
    "fortran text": np.asfortranarray(GRID.astype("S3")),
    **{code: GRID.astype(code) for code in (">i2", ">f8", ">c8", ">U2", ">M8[s]")},
    "both": np.asfortranarray(GRID.astype(">f4")),
}


@pytest.mark.parametrize("name", IN_PLACE | MADE)
def test_an_npy_file_loads_as_numpy_would(name):
    array = (IN_PLACE | MADE)[name]
    opened = Opened(npy_file(array))
    assert opened.format == "npy"
    assert (opened["tensor"].offset is None) == (name in MADE)
    assert exact(opened.load()) == exact(array)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_header_versions(version):
    array = np.ones(2, [("é" if version == (2, 0) else "名", "f4")])
    assert exact(Opened(npy_file(array, version=version)).load()) == exact(array)


@pytest.mark.parametrize("compressed", [False, True])
def test_an_npz_file_is_a_dict(compressed):
    arrays = {"é/a": GRID, "long": np.zeros(400_000), "empty": np.zeros(0), **MADE}
    opened = Opened(npz_file(arrays, compressed))
    assert (opened.format, opened.note) == ("npz", None)
    assert (opened["long"].offset is None) == compressed
    assert exact(opened.load()) == exact(arrays)


def test_object_arrays_are_never_loaded():
    objects = np.array([{}, None])
    assert Opened(npy_file(objects)).note.startswith("looks like npy, but it holds Python objects")
    opened = Opened(npz_file({"a": GRID, "config": objects}))
    assert list(opened.load()) == ["a"]
    assert opened.note.endswith("are not listed: 'config'")


def test_a_deflated_member_must_pass_its_checksum():
    data = bytearray(zip_file({"a.npy": npy_file(GRID)}, zipfile.ZIP_DEFLATED))
    data[data.index(b"PK\x01\x02") + 16] ^= 1
    assert Opened(data).note == "looks like npz, but a member fails its checksum"


@pytest.mark.parametrize(
    ("descr", "shape", "cause"),
    [
        ("'<f4'", "(3,)", "cut short"),
        ("'<f4'", "(-1,)", "header is damaged"),
        ("'<f4'", f"(0, {2**62}, {2**62})", "too large"),
        ("'<f4'", str((1,) * 33), "more than 32 dimensions"),
        ("'<f4'", "(" * 5000, "header is damaged"),
        ("'\\q'", "()", "header is damaged"),
        ("'|V9999999'", "(0,)", "no portable form"),
        ("'<M8[0s]'", "()", "no portable form"),
        ("[('a', '<f4'), ('a', '<f4')]", "()", "header is damaged"),
    ],
    ids=range(9),
)
def test_a_bad_header_is_named(descr, shape, cause):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    assert cause in Opened(npy_with_header(header, bytes(8))).note
