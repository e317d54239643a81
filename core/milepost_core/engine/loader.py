"""The load pipeline: a manifest and a chunk source in; checked bytes out."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from milepost_core.engine import deltas, reader, workers
from milepost_core.engine.buffers import Buffer, Pool, Scratch, Workbench
from milepost_core.engine.codec import encoded_bound
from milepost_core.engine.reader import ChunkCache, ChunkSource, Objects
from milepost_core.engine.tensors import FreshMemory, Write
from milepost_core.engine.window import Attempt, Window
from milepost_core.format.boxes import Box
from milepost_core.format.chunk import Bytes, Header
from milepost_core.format.manifest import Chunk, Manifest, Span, placements
from milepost_core.protocol.errors import IntegrityError
from milepost_core.protocol.retry import TRIES

# A span, what to write it with, and at which offset.
Target: TypeAlias = tuple[Span, Write, int]

_TICK_SECS = 0.1


def into_tensors(manifest: Manifest, sinks: Mapping[int, Write]) -> Iterator[Target]:
    for index, write in sinks.items():
        for span, offset in placements(manifest.tensors[index]):
            yield span, write, offset


def into_boxes(manifest: Manifest, sinks: Mapping[tuple[int, Box], Write]) -> Iterator[Target]:
    for (index, box), write in sinks.items():
        for span, offset in placements(manifest.tensors[index], box):
            yield span, write, offset


def read(
    manifest: Manifest,
    wanted: Iterable[Target],
    source: ChunkSource,
    cache: ChunkCache,
    scratch: Scratch,
    advance: Callable[[int], None] = lambda _: None,
    is_thread_bound: bool = False,
    workbenches: Pool[Workbench] | None = None,
) -> None:
    """Write spans to their places, fetching each chunk that they need once, and no other.

    With `is_thread_bound`, only the calling thread writes. `workbenches` stand in for those of the scratch.
    """
    targets: dict[str, list[Target]] = defaultdict(list)
    for target in wanted:
        targets[manifest.chunks[target[0].chunk].digest].append(target)
    jobs = [_Job(manifest.chunks[own[0][0].chunk], own, cache.has(digest)) for digest, own in targets.items()]
    source.expect([job.chunk.digest for job in jobs if not job.is_cached])
    threads = scratch.begin(workers.cores(), 1 + any(job.may_be_difference for job in jobs))
    with workers.Crew() as crew:
        benches = workbenches or scratch.workbenches
        _Load(
            crew, 0 if is_thread_bound else threads, manifest, source, cache, scratch, benches, advance
        ).run(jobs)


@dataclass(eq=False)
class _Job:
    chunk: Chunk
    targets: list[Target]
    is_cached: bool
    failures: int = 0
    buffers: list[Buffer] = field(default_factory=list)
    was_fetched_twice: bool = False

    @property
    def may_be_difference(self) -> bool:
        return self.chunk.base != self.chunk.digest

    def destination(self) -> Bytes | None:
        """The memory that the first target would copy the whole chunk to, if it may be decoded there."""
        span, write, offset = self.targets[0]
        if isinstance(write, FreshMemory) and span.length == self.chunk.size:
            return write.data[offset : offset + span.length]
        return None


class _Load:
    def __init__(
        self,
        crew: workers.Crew,
        threads: int,
        manifest: Manifest,
        source: ChunkSource,
        cache: ChunkCache,
        scratch: Scratch,
        workbenches: Pool[Workbench],
        advance: Callable[[int], None],
    ) -> None:
        self._crew, self._manifest, self._source, self._cache = crew, manifest, source, cache
        self._scratch, self._workbenches, self._advance = scratch, workbenches, advance
        self._decoding, self._window, self._backlog = crew.lane(threads), Window(crew), 2 * threads + 1
        self._to_fetch: deque[_Job] = deque()

    @functools.cached_property
    def _not_bases(self) -> set[str]:
        return deltas.unlikely_bases(self._manifest)

    def run(self, jobs: list[_Job]) -> None:
        self._to_fetch.extend(jobs)
        while self._to_fetch or self._window or self._decoding.busy:
            self._window.tend()
            while self._start_next():
                self._window.tend()
            self._crew.wait(_TICK_SECS)

    def _start_next(self) -> bool:
        """Fetching stays only a little ahead of decoding, so that a fast store takes little memory."""
        if not self._to_fetch or self._window.waiting or self._decoding.busy >= self._backlog:
            return False
        job = self._to_fetch[0]
        needs_base = job.may_be_difference and not self._cache.has(job.chunk.base)
        sizes = [] if job.is_cached else [encoded_bound(job.chunk.size)] * (1 + needs_base)
        if not self._scratch.has_room(*sizes):
            return False
        self._to_fetch.popleft()
        job.buffers = [self._scratch.take(size) for size in sizes]
        if job.is_cached:
            self._fetched(job, None, False)
        else:
            fetch = functools.partial(self._fetch, job, job.buffers)
            self._window.add(sum(sizes), fetch, functools.partial(self._fetched, job))
        return True

    def _fetch(self, job: _Job, buffers: list[Buffer], attempt: Attempt) -> Objects | IntegrityError:
        def is_cached(base: str) -> bool:
            return not job.failures and self._cache.has(base)

        try:
            own = [Buffer(0)] if attempt.is_second else buffers
            return reader.fetch_objects(self._source, job.chunk.digest, own, is_cached, attempt)
        except IntegrityError as error:
            return error

    def _fetched(self, job: _Job, objects: Objects | IntegrityError | None, twice: bool) -> None:
        job.was_fetched_twice = twice
        if isinstance(objects, IntegrityError):
            self._end(job, objects)
        else:
            self._decoding.submit(lambda: self._deliver(job, objects), lambda error: self._end(job, error))

    def _deliver(self, job: _Job, objects: Objects | None) -> IntegrityError | None:
        digest, destination, cache = job.chunk.digest, job.destination(), self._cache
        with self._workbenches.lend() as bench:
            out = bench.raw if destination is None else Buffer(len(destination), destination)
            try:
                raw = reader.decode_objects(objects, bench, out, cache) if objects else cache.get(digest, out)
            except IntegrityError as error:
                return error
            if raw is None:
                return IntegrityError("it has left the cache")
            for at, (span, write, offset) in enumerate(job.targets):
                data = reader.span_of(raw, self._manifest, span)
                if self._crew.is_over:  # after an interrupt, a thread that was left behind must not write
                    return None
                if at or destination is None:
                    write(offset, data)
            is_alone = objects and not Header.parse(objects.own).base
            if is_alone and cache.wants(digest) and digest not in self._not_bases:
                cache.add(digest, raw)
        return None

    def _end(self, job: _Job, error: IntegrityError | None) -> None:
        for buffer in job.buffers:
            self._scratch.give_back(buffer, reuse=not job.was_fetched_twice)
        job.buffers = []
        if error is None:
            self._advance(sum(span.length for span, _, _ in job.targets))
            return
        # Bytes that were damaged on the way, and not in the store, come right when fetched again.
        job.failures, job.is_cached = job.failures + (not job.is_cached), False
        if job.failures == TRIES:
            with reader.giving_up(self._source, job.chunk.digest):
                raise error
        self._to_fetch.appendleft(job)
