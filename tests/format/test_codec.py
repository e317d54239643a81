import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.errors import IntegrityError
from milepost_core.engine.codec import Base, Codec, Elements, encoded_bound
from milepost_core.engine.writer import holds_nan
from milepost_core.format import dtypes
from milepost_core.format.chunk import Header, digest_of

DTYPES = sorted(dtypes._NUMPY | dtypes._WIDTHS)
# The codec sees nothing of a dtype but these two numbers.
ONE_OF_EACH_WIDTH = {(dtypes.itemsize(name), dtypes.codec_width(name)): name for name in DTYPES}
CODEC = Codec()


def encode(raw, width, base=None):
    out = np.empty(encoded_bound(len(raw)), np.uint8)
    return CODEC.encode(
        raw, digest_of(raw), Elements(width), out, None if base is None else Base(digest_of(base), base)
    )


def decode(data, base=None):
    return CODEC.decode(data, np.empty(Header.parse(data).size, np.uint8), base)


def weights(count, seed=0, scale=0.05):
    return (np.random.default_rng(seed).standard_normal(count) * scale).astype(np.float32)


@st.composite
def elements(draw, itemsize):
    """Whole elements: arbitrary bits, and the edges of every integer and float type, in runs."""
    top = 1 << (8 * itemsize - 1)
    edges = st.sampled_from(
        [0, 1, top - 1, top, top + 1, 2 * top - 1, top - (top >> 8), (2 * top - (top >> 8)) % (2 * top)]
    )
    runs = draw(st.lists(st.tuples(edges | st.integers(0, 2 * top - 1), st.integers(1, 40)), max_size=12))
    return np.frombuffer(b"".join(bits.to_bytes(itemsize, "little") * n for bits, n in runs), np.uint8)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH.values())
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_bits_of_any_dtype_return_alone_and_as_a_difference(dtype, data):
    raw, base = (data.draw(elements(dtypes.itemsize(dtype))) for _ in range(2))
    width = dtypes.codec_width(dtype)
    assert decode(encode(raw, width)).tobytes() == raw.tobytes()
    assert decode(encode(raw, width, base), base).tobytes() == raw.tobytes()


def test_every_pair_of_bytes_returns_as_a_difference():
    raw, base = (grid.ravel().astype(np.uint8) for grid in np.mgrid[:256, :256])
    assert np.array_equal(decode(encode(raw, 1, base), base), raw)


@pytest.mark.parametrize("shift", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_16_bit_pattern_returns_as_a_difference(shift):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    raw, base = patterns.view(np.uint8), np.roll(patterns, shift).view(np.uint8)
    assert np.array_equal(decode(encode(raw, 2, base), base), raw)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("count", [131071, 131072, 131073, 300_000])
@pytest.mark.parametrize("base_share", [0.5, 1, 1.5])
def test_chunks_return_across_block_boundaries_whatever_the_length_of_the_base(width, count, base_share):
    generator = np.random.default_rng(count)
    raw = generator.integers(0, 256, count * width, np.uint8)
    base = np.resize(raw, int(len(raw) * base_share)) ^ np.uint8(1)
    assert len(encode(raw, width)) <= encoded_bound(len(raw))
    assert np.array_equal(decode(encode(raw, width, base), base), raw)


def test_no_damaged_byte_and_no_truncation_decodes_to_other_bytes():
    raw = weights(300).view(np.uint8)
    good = encode(raw, 4)
    for position in range(len(good)):
        with pytest.raises(IntegrityError):
            decode(good[:position])
        bad = good.copy()
        bad[position] ^= 0x10
        try:
            result = decode(bad)
        except IntegrityError:
            continue
        assert np.array_equal(result, raw)  # a bit that carries nothing, such as in the unused base digest


def test_a_difference_does_not_decode_with_another_base():
    base = weights(1000)
    data = encode((base + 1e-6).view(np.uint8), 4, base.view(np.uint8))
    with pytest.raises(IntegrityError, match="digest"):
        decode(data, weights(1000, seed=1).view(np.uint8))


@pytest.mark.parametrize("count", [1000, 1_000_000])
def test_a_difference_pays_only_for_a_small_change(count):
    base = weights(count)
    known = Base(digest_of(base.view(np.uint8)), base.view(np.uint8))
    assert CODEC.difference_pays((base + weights(count, 1, 1e-6)).view(np.uint8), Elements(4, 23), known)
    assert not CODEC.difference_pays(weights(count, 1).view(np.uint8), Elements(4, 23), known)


@pytest.mark.parametrize(
    "dtype", [name for name in DTYPES if dtypes.is_float(name) and dtypes.itemsize(name) < 4]
)
def test_nan_is_found_in_exactly_the_patterns_that_are_nan(dtype):
    patterns = np.arange(1 << 8 * dtypes.itemsize(dtype)).astype(f"u{dtypes.itemsize(dtype)}")
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(patterns.view(dtypes.numpy_dtype(dtype)))
    assert not holds_nan(patterns[~is_nan].view(np.uint8), dtype)
    assert all(
        holds_nan(np.array([0, bits], patterns.dtype).view(np.uint8), dtype) for bits in patterns[is_nan]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_nan_is_found_in_wide_floats_and_infinity_is_not(dtype):
    values = np.array([1, np.inf, -np.inf] * 100, dtype)
    assert not holds_nan(values.view(np.uint8), dtype)
    values[150] = np.nan
    assert holds_nan(values.view(np.uint8), dtype)


@pytest.mark.parametrize("outliers", [0, 1, 500])
def test_changes_that_are_mostly_tiny_cost_less_than_a_code_for_each_could(outliers):
    """A Huffman code for these changes, one at a time, would take 1.2 bits each."""
    generator = np.random.default_rng(0)
    base = generator.integers(0, 1 << 16, 200_000, np.uint16)
    change = generator.choice(np.array([0, 1, -1], np.int16), len(base), p=[0.8, 0.1, 0.1])
    change[:outliers] = 1000
    raw = (base + change.view(np.uint16)).view(np.uint8)
    data = encode(raw, 2, base.view(np.uint8))
    assert np.array_equal(decode(data, base.view(np.uint8)), raw)
    assert 8 * len(data) < 1.15 * len(base)
