"""All that is saved or logged follows from its step, so the judge needs nobody's word for it."""

import hashlib

import numpy as np

KEEP_LAST = 4
STEPS_PER_LOG = 10


def _noise(seed, count):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def _drifting(step, count):
    return (_noise(0, count).view(np.int32) + (_noise(step, count) * 9).astype(np.int32)).view(np.float32)


def state(step):
    """One chunk that suits a difference, one that is new, and one that comes back while it is collected."""
    return {
        "drifting": {"w": _drifting(step, 8000)},
        "fresh": {"w": _noise(step, 4000)},
        "recurring": {"w": _noise(step % 6, 2000)},
        # At odd steps these differ, and are then too many for their URLs to come with a lease.
        **{f"fixed {number}": {"w": _noise(number * (step % 2), 500)} for number in range(13)},
    }


def file(step):
    """Just large enough for the service to store it as a difference."""
    return _drifting(step, 270_000).tobytes()


def loss(step):
    """It goes up and down, so that the best checkpoint is seldom among the last."""
    return (step * 7919 % 101 + 1 / step) / 100


def skew_secs(seed):
    """How wrong a clock is: by up to five days, either way."""
    return (seed * 7919 % 11 - 5) * 86400


def labels(step, name):
    return {
        "name": name,
        "step": step,
        "metrics": {"loss": loss(step)},
        "metadata": {"seen": step * 1234567},
        "timestamp_secs": 1_700_000_000.0 + skew_secs(step),
    }


def first_tags(step):
    return ["milestone"] * (step % 9 == 0)


def telemetry(step):
    return {"step": step, "grad_norm": 1 + step % 7 / 64, "loss": 2 + step % 5 / 64}


def fingerprint(saved):
    if isinstance(saved, bytes):
        return hashlib.sha256(saved).hexdigest()
    if isinstance(saved, dict):
        return fingerprint(repr([(key, fingerprint(value)) for key, value in saved.items()]).encode())
    return fingerprint(f"{saved.dtype}{saved.shape}".encode() + saved.tobytes())
