"""What the frozen folders hold. Never change a value here: add to it for a new folder."""

import datetime
import decimal
import fractions
import hashlib
import uuid

import ml_dtypes
import numpy as np

from milepost import StepRecord

PROJECT = "frozen"
STEPS = [StepRecord(1, 0.5, 0.25, 2.0), StepRecord(2, float("inf"), loss=-0.0), StepRecord(3, 1e-320)]
SPOOLED_STEP = StepRecord(4, 4.0)


def weights(nudge):
    scrambled = np.arange(3000, dtype=np.uint32) * np.uint32(2654435761) >> 9
    return (scrambled + np.uint32(0x3F800000) + np.arange(3000, dtype=np.uint32) % 3 * nudge).view(np.float32)


def record(nudge):
    tied = np.arange(6, dtype=np.int16).reshape(2, 3)
    plain = {7: (None, True, 2**80), "7": {b"bytes", "text"}, "empty": [{}], "blob": bytes(range(256)) * 20}
    return {"weights": weights(nudge), "tied": [tied, tied], "plain": plain}


def files():
    header = b'{"w":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}}'
    tensors = len(header).to_bytes(8, "little") + header + weights(0)[:4].tobytes()
    return {"model.safetensors": tensors, "notes/read me.txt": "é\r\n".encode()}


def sharded():
    return {"rows": weights(0)[:35].reshape(5, 7), "columns": weights(5)[:35].reshape(5, 7)}


# The folders of 0.2.0 and later also hold these.

COMMAND = ["train.py", "--lr", "0.1"]
WEBHOOK = "https://hooks.invalid/frozen"


def model(nudge):
    """The tensors are large enough for chunk format 2, and the moments suit its grid."""
    noise = np.frombuffer(hashlib.shake_128(b"frozen").digest(1 << 18), "<u2")
    weights = (noise & 0x81FF) + np.uint16(0x3C00) + (np.arange(len(noise)) % 50 == 0) * np.uint16(nudge)
    scales = (noise[:256] & 15).astype(np.uint32)
    exponents = 90 + scales[:, None] + scales[::-1]
    moments = exponents << 23 | (noise[:65536].reshape(256, 256) & 7).astype(np.uint32) << 20
    plain = [
        decimal.Decimal("1.10"),
        fractions.Fraction(1, 3),
        uuid.UUID(int=7),
        datetime.time(1, 2),
        range(3),
    ]
    return {"weights": weights.view(ml_dtypes.bfloat16), "moments": moments.view(np.float32), "plain": plain}
