"""Reads chunk format 2 in NumPy, where the C library was not built. The tests hold that library to it.

A step of NumPy costs much the same for one stream as for many, so the blocks take each plane together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost_core.format.chunk import BLOCK_ELEMENTS, Bytes
from milepost_core.protocol.errors import IntegrityError

_LANES, _CONTEXTS, _SYMBOLS, _SCALE_BITS, _GRAIN = 64, 12, 256, 12, 32
_SLOTS = 1 << _SCALE_BITS
_FIRST_STATE = 1 << 15
_RAW, _CODED, _SORTED, _HAS_MAP = 0, 1, 2, 128
_MAX_COLUMNS = 1 << 16
_BLOCKS_AT_ONCE = 4

_Numbers = NDArray[Any]


def decode(data: Bytes, width: int, base: Bytes | None, out: Bytes) -> None:
    """Fill `out` from an object's blocks. A base is as long as `out`."""
    source, step = _Input(data), BLOCK_ELEMENTS * width
    for first in range(0, len(out), _BLOCKS_AT_ONCE * step):
        blocks = []
        for at in range(first, len(out), step)[:_BLOCKS_AT_ONCE]:
            own, old = (
                _Input(source.array("u1", source.number(4))),
                None if base is None else base[at : at + step],
            )
            blocks.append(_block(own, out[at : at + step].view(f"<u{width}"), old))
        for wanted in zip(*blocks, strict=True):
            _decode_streams([stream for streams in wanted for stream in streams])
    _require(source.is_at_end)


def _require(condition: object) -> None:
    if not condition:
        raise IntegrityError("the chunk is cut short or damaged")


class _Input:
    def __init__(self, data: Bytes) -> None:
        self._data, self._at = data, 0

    @property
    def is_at_end(self) -> bool:
        return self._at == len(self._data)

    def array(self, dtype: str, count: int) -> _Numbers:
        start, self._at = self._at, self._at + count * np.dtype(dtype).itemsize
        _require(self._at <= len(self._data))
        return self._data[start : self._at].view(dtype)

    def number(self, size: int = 1) -> int:
        return int(self.array(f"<u{size}", 1)[0])

    def bits(self, count: int) -> NDArray[np.bool_]:
        return _unpack(self.array("u1", -(-count // 8)), count)


def _unpack(packed: Bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(packed, count=count, bitorder="little").view(bool)


@dataclass(frozen=True)
class _Stream:
    frequencies: _Numbers
    states: _Numbers
    words: _Numbers
    # The groups to fill.
    out: Bytes


def _block(source: _Input, values: _Numbers, base: Bytes | None) -> Iterator[list[_Stream]]:
    """Fills `values`. For each plane it yields the streams, which must be decoded before it goes on."""
    count, width, bits = len(values), values.itemsize, 8 * values.itemsize
    contexts, columns = None, 0
    if base is not None:
        old, shift, lowest = base.view(values.dtype), source.number(), source.number()
        _require(shift < bits)
        exponents = (old << 1 >> 1 >> shift).astype(np.uint8)
        contexts = _contexts(np.pad(exponents, (0, -count % _LANES)).reshape(-1, _LANES), lowest)
    else:
        if columns := source.number(4):
            phase = source.number(4)
            _require(phase < columns <= _MAX_COLUMNS)
            scales = source.array("<u2", columns)
            rows = source.array("<u2", -(-(phase + count) // columns))[:, None]
        lowest = source.number()

    for position in reversed(range(width)):
        plane = np.zeros((-(-count // _LANES), _LANES), np.uint8)
        yield from _plane(source, plane, contexts)
        values.view(np.uint8)[position::width] = plane.reshape(-1)[:count]
        if contexts is None:
            contexts = _contexts(plane, lowest)
        elif base is not None:
            contexts *= plane == 0
    _require(source.is_at_end)

    if base is not None:
        values[:] = _ordered(_ordered(old) + ((values >> 1) ^ -(values & 1)))
        return
    if columns:
        predicted = ((rows + scales) * (rows != 0)).reshape(-1)[phase : phase + count]
        values += predicted.astype(values.dtype) << bits - 16
    values[:] = values >> 1 | values << bits - 1


def _contexts(guide: Bytes, lowest: int) -> Bytes:
    return np.minimum(np.maximum(guide, lowest) - np.uint8(lowest), _CONTEXTS - 1)


def _ordered(values: _Numbers) -> _Numbers:
    ordered: _Numbers = values ^ -(values >> 8 * values.itemsize - 1) >> 1
    return ordered


def _plane(source: _Input, plane: Bytes, contexts: Bytes | None) -> Iterator[list[_Stream]]:
    kind, present = _read_map(source, len(plane))
    streams: list[_Stream] = []
    if kind != _SORTED or contexts is None:
        groups = _read_groups(source, kind, present, streams)
        yield streams
        plane[present] = groups
        return
    keys = contexts[present].reshape(-1)
    runs = []
    for length in np.bincount(keys, minlength=_CONTEXTS).tolist():
        kind, listed = _read_map(source, -(-length // _LANES))
        runs.append((length, listed, _read_groups(source, kind, listed, streams)))
    yield streams
    joined = np.empty_like(keys)
    for context, (length, listed, groups) in enumerate(runs):
        run = np.zeros((len(listed), _LANES), np.uint8)
        run[listed] = groups
        joined[np.flatnonzero(keys == context)] = run.reshape(-1)[:length]
    plane[present] = joined.reshape(-1, _LANES)


def _read_map(source: _Input, groups: int) -> tuple[int, NDArray[np.bool_]]:
    """How the groups are stored, and which of them are."""
    if not (mode := source.number()) & _HAS_MAP:
        return mode, np.ones(groups, bool)
    words = np.zeros(-(-groups // 64), "<u8")
    listed = source.bits(len(words))
    words[listed] = source.array("<u8", int(listed.sum()))
    return mode - _HAS_MAP, _unpack(words.view(np.uint8), groups)


def _read_groups(source: _Input, kind: int, present: NDArray[np.bool_], streams: list[_Stream]) -> Bytes:
    """If they are coded, they are filled when the stream that is added to `streams` is decoded."""
    size = int(present.sum()) * _LANES
    if kind == _RAW:
        return source.array("u1", size).reshape(-1, _LANES)
    _require(kind == _CODED)
    frequencies, states, count = _read_table(source), source.array("<u4", _LANES), source.number(4)
    _require(count <= size and states.min() >= _FIRST_STATE and states.max() < 1 << 31)
    out = np.empty((size // _LANES, _LANES), np.uint8)
    streams.append(_Stream(frequencies, states, source.array("<u2", count), out))
    return out


def _read_table(source: _Input) -> _Numbers:
    frequencies, symbol, left = np.zeros(_SYMBOLS, np.int64), 0, _SLOTS
    while left:
        first = source.number()
        second = source.number() if not first or first > 127 else 0
        share = (first - 128) << 8 | second if first > 127 else first
        _require(symbol < _SYMBOLS and share <= left and (share or second))
        frequencies[symbol], left, symbol = share, left - share, symbol + (1 if first else second)
    return frequencies


def _decode_streams(streams: list[_Stream]) -> None:
    if not streams:
        return
    # The longest come first, so that those still going are always the first rows.
    streams = sorted(streams, key=lambda stream: -len(stream.out))
    frequencies = np.array([stream.frequencies for stream in streams])
    order = np.argsort(frequencies % _GRAIN == 0, axis=1, kind="stable")
    shares = np.take_along_axis(frequencies, order, 1).reshape(-1)
    symbol_of, frequency_of = np.repeat(order.astype(np.uint8), shares), np.repeat(shares, shares)
    offset_of = np.arange(len(symbol_of)) - np.repeat(np.cumsum(shares) - shares, shares)

    words = np.concatenate([*(stream.words for stream in streams), np.zeros(1, np.uint16)])
    lengths = np.array([[len(stream.words)] for stream in streams])
    last_words = np.cumsum(lengths, 0) - 1
    last_read, all_states = last_words - lengths, np.array([stream.states for stream in streams], np.int64)
    done = 0
    for going in range(len(streams), 0, -1):
        states, read, tables = all_states[:going], last_read[:going], np.arange(going)[:, None] * _SLOTS
        symbols = np.empty((len(streams[going - 1].out) - done, going, _LANES), np.uint8)
        for step in symbols:
            slots = states & _SLOTS - 1
            slots += tables
            symbol_of.take(slots, out=step, mode="clip")
            states >>= _SCALE_BITS
            states *= frequency_of.take(slots)
            states += offset_of.take(slots)
            is_low = states < _FIRST_STATE
            places = is_low.cumsum(1)
            places += read
            np.putmask(states, is_low, states << 16 | words.take(places, mode="clip"))
            read[:] = places[:, -1:]
        for at, stream in enumerate(streams[:going]):
            stream.out[done : done + len(symbols)] = symbols[:, at]
        done += len(symbols)
    _require((last_read == last_words).all() and (all_states == _FIRST_STATE).all())
