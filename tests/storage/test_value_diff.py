import math
from pathlib import PurePosixPath

import numpy as np


def test_a_diff_names_new_dtypes_and_every_plain_value_that_differs(recorder):
    pairs = {
        "lr": (0.1, 0.01),
        "flag": (1, True),
        "same": (math.nan, math.nan),
        "betas": ((0.9, 0.99), (0.9, 0.999)),
        "seed": (2**70, None),
        "scalar": (np.float32(0.5), np.float32(0.25)),
        "path": (PurePosixPath("a"), PurePosixPath("b")),
        "long": ([*range(500), 0], [*range(500), 1]),
        "blob": (b"a" * 5000, b"b" * 5000),
        "grew": (1, {"inner": 1}),
        "w": (np.ones(2, np.float32), np.ones(3, np.float16)),
    }
    for side, only in enumerate(("gone", "new")):
        recorder.record({only: "x"} | {name: pair[side] for name, pair in pairs.items()})
    diff = recorder.diff(1, 2)
    assert (diff.reshaped, diff.changed, diff.dtypes) == (["w"], [], {"w": ("float32", "float16")})
    assert [text[-8:] for text in diff.values.pop("long")] == [" 499, 0]", " 499, 1]"]
    assert len(set(diff.values.pop("blob"))) == 2
    assert diff.values == {
        "gone": ("'x'", None),
        "new": (None, "'x'"),
        "lr": ("0.1", "0.01"),
        "flag": ("1", "True"),
        "betas": ("tuple(0.9, 0.99)", "tuple(0.9, 0.999)"),
        "seed": (str(2**70), "None"),
        "scalar": ("numpy_scalar(0.5)", "numpy_scalar(0.25)"),
        "path": ("path(a)", "path(b)"),
        "grew": ("1", None),
        "grew.inner": (None, "1"),
    }
    assert recorder.diff(2, 2).values == {}
