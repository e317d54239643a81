"""The memory that transfers work in, and the budget that bounds it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from milepost_core.engine.codec import Codec, encoded_bound
from milepost_core.format.chunk import CHUNK_BYTES, Bytes

DEFAULT_BUDGET_BYTES = 512 << 20
SMALLEST_BUDGET_BYTES = 64_000_000
# A buffer that holds any chunk of the usual size, raw or encoded.
SLOT_BYTES = encoded_bound(CHUNK_BYTES)
_CODEC_BYTES = 10 << 20

_T = TypeVar("_T")


class Buffer:
    """Reused memory: touching fresh pages costs as much as encoding them."""

    def __init__(self, usual_size: int, memory: Bytes | None = None) -> None:
        self.usual_size = usual_size
        self._data = np.empty(usual_size, np.uint8) if memory is None else memory

    def take(self, size: int) -> Bytes:
        """The first `size` bytes. What an earlier call returned is no longer valid."""
        if size > len(self._data):
            self._data = np.empty(size, np.uint8)
        return self._data[:size]


class Pool(Generic[_T]):
    """Lends things out, the last returned first, and makes another only when all are out.

    A thing does not return after an error, since a thread that was left behind may still be using it.
    """

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._idle: list[_T] = []

    @contextlib.contextmanager
    def lend(self) -> Iterator[_T]:
        try:
            thing = self._idle.pop()
        except IndexError:
            thing = self._make()
        yield thing
        self._idle.append(thing)

    def clear(self) -> None:
        self._idle = []


class Workbench:
    """What a thread needs to code a chunk. Its pages cost nothing until they are touched."""

    def __init__(self) -> None:
        self.codec, self.raw, self.base = Codec(), Buffer(CHUNK_BYTES), Buffer(CHUNK_BYTES)


class Scratch:
    """The memory of one transfer at a time. Keeping it spares the next the cost of fresh pages.

    Only the pipeline's own thread takes and gives back buffers.
    """

    def __init__(self, budget_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        # The rest is for threads, connections, and requests that are sent a second time.
        self._total = budget_bytes - budget_bytes // 5
        self.workbenches = Pool(Workbench)
        self._idle: list[Buffer] = []
        self._room = self._taken = 0

    def begin(self, cores: int, chunks_each: int) -> int:
        """Set aside workbenches for threads that each hold so many raw chunks. Returns how many threads."""
        each = _CODEC_BYTES + chunks_each * CHUNK_BYTES
        threads = max(min(cores, self._total // 2 // each), 1)
        self._room, self._taken = self._total - threads * each, 0
        return threads

    def has_room(self, *sizes: int) -> bool:
        """There is always room for one chunk."""
        return not self._taken or self._taken + sum(map(_rounded, sizes)) <= self._room

    def take(self, size: int) -> Buffer:
        self._taken += (size := _rounded(size))
        buffer = self._idle.pop() if size == SLOT_BYTES and self._idle else Buffer(size)
        del self._idle[max(self._room - self._taken, 0) // SLOT_BYTES :]
        return buffer

    def give_back(self, buffer: Buffer, reuse: bool = True) -> None:
        self._taken -= buffer.usual_size
        if reuse and buffer.usual_size == SLOT_BYTES:
            self._idle.append(buffer)

    def shrink(self, buffer: Buffer, data: Bytes) -> tuple[Buffer, Bytes]:
        """Move data that fills little of its buffer to a smaller one, so that more fit in the budget."""
        if len(data) > buffer.usual_size // 4:
            return buffer, data
        smaller = self.take(len(data))
        (moved := smaller.take(len(data))).data[:] = data.data
        self.give_back(buffer)
        return smaller, moved


def _rounded(size: int) -> int:
    return SLOT_BYTES if SLOT_BYTES // 4 < size < SLOT_BYTES else size
