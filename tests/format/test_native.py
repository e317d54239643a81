"""Holds the C library to the NumPy decoder. test_sanitizers.py runs these again on an instrumented build."""

import os
from pathlib import Path

import numpy as np
import pytest

from milepost.errors import IntegrityError
from milepost_core.engine import native, rans
from milepost_core.engine.codec import encoded_bound
from milepost_core.format.chunk import BLOCK_ELEMENTS
from tests.rig.process import Missing

if instrumented := os.environ.get("INSTRUMENTED_CODEC"):
    native.LIBRARY = Path(instrumented)
    native.instruction_sets.cache_clear()


@pytest.fixture(scope="module")
def coders():
    if not native.instruction_sets():
        raise Missing("the codec's C library was not built; install a C compiler and run `make test` again")
    return [native.Native(name) for name in native.instruction_sets()]


def example(seed, count=None):
    """A chunk, its width, its base or None, and the hints. Between them, the seeds reach every mode."""
    rng = np.random.default_rng(seed)
    width, kind = (2, 4, 8)[seed % 3], seed // 3 % 8
    count = count or int(rng.choice([1, 63, 64, 65, 4097, 50_000, 140_001]))
    columns = int(rng.choice([0, 1, 100, 300, 768]))
    phase, values = int(rng.integers(columns or 1)), rng.standard_normal(count)
    if kind == 0 and columns:  # as in Adam's moments
        rows, at = divmod(np.arange(count) + phase, columns)
        values *= np.exp(rng.normal(-2, 2, columns))[at] * rng.integers(0, 9, count + 1)[rows]
    bits = values.astype(f"f{width}").view(f"u{width}")
    if kind == 1:
        bits = rng.integers(0, 256, count * width, np.uint8).view(bits.dtype)
    elif kind == 2:
        bits[rng.random(count // 500 + 1).repeat(500)[:count] < 0.8] = 0
    elif kind == 3:
        bits[:] = rng.choice(np.array([0, 1, 1 << 8 * width - 1, (1 << 8 * width) - 1], bits.dtype), count)
    base = None
    if kind >= 4:
        moved = values + rng.standard_normal(count) * 1e-3 * (
            rng.random(count) < (0, 0.002, 0.3, 1)[kind - 4]
        )
        base, bits = bits.view(np.uint8), moved.astype(f"f{width}")
    return bits.view(np.uint8), width, base, ({2: 10, 4: 23, 8: 52}[width], columns, phase)


def encode(coder, raw, width, base, hints):
    out = np.empty(encoded_bound(len(raw)), np.uint8)
    return out[: coder.encode(raw, width, base, out, *hints)].copy()


def verdicts(coders, data, width, base, size):
    """What NumPy and each instruction set make of the data: its bytes, or None."""
    found = set()
    for coder in coders:
        out = np.empty(size, np.uint8)
        found.add(out.tobytes() if coder.decode(data, width, base, out) else None)
    try:
        rans.decode(data, width, base, out := np.empty(size, np.uint8))
    except IntegrityError:
        return found | {None}
    return found | {out.tobytes()}


@pytest.mark.parametrize("seed", range(120))
def test_every_decoder_reads_what_each_encoder_writes(coders, seed):
    raw, width, base, hints = example(seed)
    for data in {encode(coder, raw, width, base, hints).tobytes() for coder in coders}:
        assert verdicts(coders, np.frombuffer(data, np.uint8), width, base, len(raw)) == {raw.tobytes()}


@pytest.mark.parametrize("seed", [0, 1, 16, 21])
def test_a_chunk_of_several_blocks_returns(coders, seed):
    raw, width, base, hints = example(seed, BLOCK_ELEMENTS + 777)
    data = encode(coders[-1], raw, width, base, hints)
    assert verdicts(coders, data, width, base, len(raw)) == {raw.tobytes()}


@pytest.mark.parametrize("seed", range(24))
def test_every_decoder_makes_the_same_of_damaged_data(coders, seed):
    raw, width, base, hints = example(seed, 20_000)
    good, rng = encode(coders[-1], raw, width, base, hints), np.random.default_rng(seed)
    for place in [*rng.integers(0, min(len(good), 60), 8), *rng.integers(0, len(good), 8)]:
        bad = good.copy()
        bad[place] ^= 1 << rng.integers(8)
        assert len(verdicts(coders, bad, width, base, len(raw))) == 1
        assert verdicts(coders, good[:place].copy(), width, base, len(raw)) == {None}


def test_an_output_that_is_too_small_is_refused(coders):
    raw, width, base, hints = example(3, 10_000)
    with pytest.raises(ValueError, match="cannot be encoded"):
        coders[-1].encode(raw, width, base, np.empty(len(raw) // 2, np.uint8), *hints)
