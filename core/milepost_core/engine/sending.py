"""The stages that take a raw chunk to the store: code it, have it signed, send it, and have it confirmed.

A wrong guess costs only time. Whatever a stage finds out, the chunk can start again from its raw bytes.
"""

import abc
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from milepost_core.engine.buffers import SLOT_BYTES, Buffer, Scratch
from milepost_core.engine.codec import Base, Elements, encoded_bound
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.window import Attempt, Window
from milepost_core.engine.workers import Crew
from milepost_core.format.chunk import Bytes, Header
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_core.protocol.retry import TRIES
from milepost_core.protocol.uploads import NewObject, OfferReply, SignedPut, SignedPuts

_T = TypeVar("_T")
_TICK_SECS = 0.05
# A call to the service costs about as much as encoding a chunk, so each carries as many as can wait for it.
_BATCH, _LINGER_SECS, _CALLS_AT_ONCE = 64, 0.25, 3
# Chunks that are only guessed to be stored go in smaller batches, since each wrong guess is hashed twice.
_GUESSES = 16
# What an outage catches unconfirmed is sent again.
_CONFIRM_SECS = 2


class ChunkSink(Protocol):
    """Its methods are called from several threads at once."""

    # Those that it can store.
    formats: Collection[int]

    def checksum(self, data: Bytes) -> str: ...

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        """Keep these chunks for this save, and say which of them, and of the bases, are there."""

    def reserve(self, objects: Sequence[NewObject]) -> SignedPuts:
        """Keep these chunks too, and say where to put those that are needed."""

    def put(self, new: NewObject, place: SignedPut, data: Bytes, attempt: Attempt) -> str | None:
        """Returns the id to confirm, or None if the chunk has come to be stored meanwhile."""

    def confirm(self, ids: Sequence[str]) -> Sequence[str]:
        """Returns those that have not arrived."""


@dataclass(eq=False)
class RawChunk(abc.ABC):
    size: int
    elements: Elements
    # The cached chunk to subtract from it, while that is thought to be of use.
    base: str | None = None
    shows_progress: bool = True

    @abc.abstractmethod
    def lend(self, buffer: Buffer) -> AbstractContextManager[Bytes]:
        """Its bytes, which nothing changes during the block. If they are copied, it is to `buffer`."""

    @abc.abstractmethod
    def examine(self, raw: Bytes) -> str:
        """Returns the digest."""


@dataclass(eq=False)
class _Job:
    chunk: RawChunk
    digest: str = ""
    # The service is known to lack it, so it must be encoded.
    is_missing: bool = False
    # An earlier chunk of this save has the same bytes.
    is_repeat: bool = False
    encoded: tuple[NewObject, Bytes] | None = None
    buffer: Buffer | None = None
    losses: int = 0


@dataclass
class _Batch(Generic[_T]):
    items: list[_T] = field(default_factory=list)
    since: float = 0

    def add(self, item: _T) -> None:
        self.since = self.since if self.items else time.monotonic()
        self.items.append(item)

    def has_waited(self, secs: float) -> bool:
        return time.monotonic() - self.since >= secs

    def take(self) -> list[_T]:
        taken, self.items = self.items[: 4 * _BATCH], self.items[4 * _BATCH :]
        return taken


class Sender:
    """`stored` are digests that the service probably has. With no `threads`, the calling thread codes.

    `on_placed` gets each distinct chunk, its digest, and the base that it is stored against, as soon as those
    are known. `advance` gets the bytes that are done.
    """

    def __init__(
        self,
        crew: Crew,
        threads: int,
        sink: ChunkSink,
        cache: ChunkCache,
        scratch: Scratch,
        stored: Collection[str],
        on_placed: Callable[[RawChunk, str, str | None], None],
        advance: Callable[[int], None],
    ) -> None:
        self._crew, self._sink, self._cache, self._scratch = crew, sink, cache, scratch
        self._stored, self._on_placed, self._advance = stored, on_placed, advance
        # One task more than threads, so that a thread never waits for this one to hand it the next.
        self._coding, self._coding_tasks = crew.lane(threads), threads + 1
        self._calls, self._window = crew.lane(_CALLS_AT_ONCE, awaited=False), Window(crew)
        self._confirming = crew.lane(2, awaited=False)
        self._to_code: deque[_Job] = deque()
        self._to_offer, self._to_sign, self._to_confirm = (
            _Batch[_Job](),
            _Batch[_Job](),
            _Batch[tuple[str, _Job]](),
        )
        self._unplaced: set[_Job] = set()
        self._first_of: dict[str, _Job] = {}
        self._expects_stored = False
        self._signing = 0
        # A running mean of the memory that an encoded chunk takes.
        self._usual_bytes: float = SLOT_BYTES

    def place(self, chunks: Iterable[RawChunk]) -> None:
        """Returns when it is known how each is stored. Some may still be on their way."""
        self._to_code.extend(jobs := [_Job(chunk) for chunk in chunks])
        self._unplaced.update(jobs)
        while self._unplaced:
            self._turn()

    def finish(self) -> None:
        """Returns when the service has confirmed them all."""
        while not self._is_sent or self._to_confirm.items or self._confirming.busy:
            self._turn()

    @property
    def _is_sent(self) -> bool:
        queues = (self._to_code, self._to_offer.items, self._to_sign.items, self._window)
        return not (any(queues) or self._coding.busy or self._calls.busy)

    def _turn(self) -> None:
        self._window.tend()
        self._start_coding()
        self._start_calls()
        self._crew.wait(_TICK_SECS)

    @property
    def _ahead(self) -> int:
        """How many objects to have ready for the window. Half of them make a batch."""
        slots = max(self._window.limit * 3 / 4, self._coding_tasks)
        return math.ceil(min(slots * SLOT_BYTES / self._usual_bytes, 2 * _BATCH))

    def _start_coding(self) -> None:
        while self._to_code and self._coding.busy < self._coding_tasks:
            size = encoded_bound(self._to_code[0].chunk.size)
            unsent = len(self._to_sign.items) + self._signing + self._window.waiting
            if unsent >= self._ahead or not self._scratch.has_room(size):
                return
            job = self._to_code.popleft()
            job.buffer = self._scratch.take(size)
            self._coding.submit(functools.partial(self._code, job, job.buffer), self._coded)

    def _code(self, job: _Job, out: Buffer) -> _Job:
        chunk, sink = job.chunk, self._sink
        with self._scratch.workbenches.lend() as bench, chunk.lend(bench.raw) as raw:
            digest = job.digest = chunk.examine(raw)
            job.is_repeat = self._first_of.setdefault(digest, job) is not job
            if job.is_repeat or (not job.is_missing and (self._expects_stored or digest in self._stored)):
                return job
            base = None
            if chunk.base in (None, digest) or (old := self._cache.get(str(chunk.base), bench.base)) is None:
                chunk.base = None
            elif not bench.codec.difference_pays(raw, chunk.elements, base := Base(str(chunk.base), old)):
                base = None
            data = bench.codec.encode(
                raw, digest, chunk.elements, out.take(encoded_bound(len(raw))), base, sink.formats
            )
        header = Header.parse(data)
        job.encoded = NewObject(digest, len(data), sink.checksum(data), header.base, header.version), data
        return job

    def _coded(self, job: _Job) -> None:
        if job.encoded and job.buffer:
            job.buffer, data = self._scratch.shrink(job.buffer, job.encoded[1])
            job.encoded = job.encoded[0], data
            self._usual_bytes += (job.buffer.usual_size - self._usual_bytes) / 4
            self._to_sign.add(job)
            return
        self._release(job)
        if job.is_repeat:
            self._unplaced.discard(job)
            self._done(job)
        else:
            self._to_offer.add(job)

    def _start_calls(self) -> None:
        is_stuck = not (self._coding.busy or (self._to_code and (self._window or self._calls.busy)))
        offers, signs, confirms = self._to_offer, self._to_sign, self._to_confirm
        if offers.items and self._calls.busy < _CALLS_AT_ONCE:
            is_full = len(offers.items) >= (_GUESSES if self._expects_stored else 4 * _BATCH)
            if is_full or is_stuck or offers.has_waited(_LINGER_SECS):
                self._offer(offers.take())
        if signs.items and self._calls.busy < _CALLS_AT_ONCE:
            is_idle = not (self._window or self._signing)
            is_wanted = signs.has_waited(_TICK_SECS if is_idle else _LINGER_SECS) and not self._window.waiting
            if 2 * len(signs.items) >= self._ahead or is_stuck or is_wanted:
                self._sign(signs.take())
        if confirms.items and self._confirming.busy <= self._is_sent:
            # The last call waits for no other, and should have little left to check.
            is_full = len(confirms.items) >= (_BATCH if self._unplaced else _BATCH // 4)
            if is_full or self._is_sent or confirms.has_waited(_CONFIRM_SECS):
                sent = dict(confirms.take())
                self._confirming.submit(
                    lambda: self._sink.confirm(list(sent)), lambda ids: self._confirmed(sent, ids)
                )

    def _offer(self, jobs: list[_Job]) -> None:
        def offered(reply: OfferReply) -> None:
            missing, usable = set(reply.missing), set(reply.bases)
            for job in jobs:
                job.chunk.base = job.chunk.base if job.chunk.base in usable else None
                if job.digest in missing:
                    self._expects_stored = False
                    self._again(job, "the service has them and then lacks them" if job.is_missing else None)
                else:
                    self._place(job, reply.differences.get(job.digest))
                    self._done(job)

        digests, bases = [job.digest for job in jobs], {job.chunk.base for job in jobs if job.chunk.base}
        self._calls.submit(lambda: self._sink.offer(digests, list(bases)), offered)

    def _sign(self, jobs: list[_Job]) -> None:
        def signed(reply: SignedPuts) -> None:
            self._signing -= len(jobs)
            places, stored = {put.digest: put for put in reply.puts}, set(reply.stored)
            for job, new in zip(jobs, objects, strict=True):
                if new.digest in places:
                    self._place(job, new.base)
                    self._send(job, places[new.digest])
                    continue
                self._release(job)
                if new.digest in stored:  # an offer will say how it is stored
                    self._expects_stored = True
                    self._to_offer.add(job)
                elif new.base:
                    job.chunk.base = None
                    self._again(job)
                else:
                    self._again(job, "the service signs no URL for them")

        objects = [job.encoded[0] for job in jobs if job.encoded]
        self._signing += len(jobs)
        self._calls.submit(lambda: self._sink.reserve(objects), signed)

    def _send(self, job: _Job, place: SignedPut) -> None:
        def sent(put_id: str | None, was_sent_twice: bool) -> None:
            self._release(job, reuse=not was_sent_twice)
            self._done(job)
            if put_id:
                self._to_confirm.add((put_id, job))

        assert job.encoded is not None
        new, data = job.encoded
        self._window.add(new.size, functools.partial(self._sink.put, new, place, data), sent)

    def _confirmed(self, sent: dict[str, _Job], absent: Sequence[str]) -> None:
        for job in filter(None, map(sent.get, absent)):
            self._again(job, "the service does not find them there; are both talking to the same bucket?")

    def _again(self, job: _Job, trouble: str | None = None) -> None:
        job.is_missing, job.losses = True, job.losses + bool(trouble)
        if job.losses == TRIES:
            raise ServiceUnavailable(f"the store does not take the chunks: {trouble}")
        self._to_code.appendleft(job)

    def _place(self, job: _Job, base: str | None) -> None:
        self._unplaced.discard(job)
        self._on_placed(job.chunk, job.digest, base)

    def _done(self, job: _Job) -> None:
        self._advance(job.chunk.size if job.chunk.shows_progress and not job.losses else 0)

    def _release(self, job: _Job, reuse: bool = True) -> None:
        assert job.buffer is not None
        self._scratch.give_back(job.buffer, reuse)
        job.buffer = job.encoded = None
