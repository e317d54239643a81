"""Chunks that most ranks need are fetched by one of them, and passed on to the others."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from milepost._distributed.ranks import World
from milepost.errors import IntegrityError
from milepost_core.engine import reader, workers
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.loader import Target
from milepost_core.engine.reader import ChunkCache, ChunkSource
from milepost_core.engine.window import Attempt
from milepost_core.format.chunk import CHUNK_BYTES, Bytes, Header
from milepost_core.format.manifest import Manifest

# The raw size of the chunks of one round, which every rank holds at once, and how many there may be.
_ROUND_BYTES, _ROUND_CHUNKS = 32 * CHUNK_BYTES, 1024
_FETCHES_AT_ONCE = 32


def read_together(
    world: World,
    manifest: Manifest,
    wanted: Iterable[Target],
    source: ChunkSource,
    cache: ChunkCache,
    read: Callable[[Iterable[Target], ChunkSource], None],
) -> None:
    """`read` runs the load pipeline. What is passed on are stored objects, which it checks as usual."""
    if world.size == 1:
        read(wanted, source)
        return
    targets: dict[str, list[Target]] = defaultdict(list)

    def group() -> None:
        for target in wanted:
            targets[manifest.chunks[target[0].chunk].digest].append(target)

    def take(digests: Iterable[str], source: ChunkSource) -> None:
        world.in_step(lambda: read([each for digest in digests for each in targets.pop(digest, ())], source))

    world.in_step(group)
    sizes = {chunk.digest: chunk.size for chunk in manifest.chunks}
    for digests in _rounds(_common(world, {digest: sizes[digest] for digest in targets}, cache)):
        take(digests, _Passed(_exchange(world, digests, source), source))
    take(list(targets), source)


def _common(world: World, sizes: Mapping[str, int], cache: ChunkCache) -> list[tuple[str, int]]:
    """Those of rank 0's chunks that at least half of the ranks that load anything would have to fetch."""
    record = np.dtype([("digest", "V32"), ("size", "<i8")])
    count, loading = world.add([len(sizes) if world.rank == 0 else 0, bool(sizes)])
    if not count:
        return []
    listed = np.empty(count, record)
    if world.rank == 0:
        listed[:] = [(bytes.fromhex(digest), size) for digest, size in sizes.items()]
    world.broadcast(listed.view(np.uint8), 0)
    chunks = [(bytes(digest).hex(), size) for digest, size in listed.tolist()]
    needs = world.add([digest in sizes and not cache.has(digest) for digest, _ in chunks])
    return [chunk for chunk, need in zip(chunks, needs, strict=True) if need >= max(loading / 2, 2)]


def _rounds(chunks: Sequence[tuple[str, int]]) -> list[list[str]]:
    rounds: list[list[str]] = []
    room = 0
    for digest, size in chunks:
        if size > room or len(rounds[-1]) == _ROUND_CHUNKS:
            rounds.append([])
            room = _ROUND_BYTES
        rounds[-1].append(digest)
        room -= size
    return rounds


def _exchange(world: World, digests: Sequence[str], source: ChunkSource) -> dict[str, Bytes]:
    """The objects of these chunks and of their bases. Whoever needs one that is left out fetches it."""
    fetched: dict[int, Bytes] = {}

    def fetch(at: int) -> None:
        with contextlib.suppress(IntegrityError):
            objects = reader.fetch_objects(source, digests[at], [Buffer(0)], lambda _: False, Attempt())
            fetched.update(
                {2 * at + is_base: data for is_base, data in enumerate(objects) if data is not None}
            )

    own = range(world.rank, len(digests), world.size)
    source.expect([digests[at] for at in own])
    world.in_step(lambda: workers.run(own, lambda: fetch, _FETCHES_AT_ONCE))
    passed = {}
    for at, size in enumerate(world.add([len(fetched.get(at, ())) for at in range(2 * len(digests))])):
        if size:
            data = np.require(fetched[at], requirements="W") if at in fetched else np.empty(size, np.uint8)
            world.broadcast(data, at // 2 % world.size)
            with contextlib.suppress(IntegrityError):
                passed[Header.parse(data).digest] = data
    return passed


class _Passed(ChunkSource):
    """Each object is given once, so that the second try at a damaged one goes to the store."""

    def __init__(self, objects: dict[str, Bytes], store: ChunkSource) -> None:
        self._objects, self._store = objects, store

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        data = self._objects.pop(digest, None)
        return self._store.fetch(digest, buffer, attempt) if data is None else data

    def distrust(self, digest: str) -> None:
        self._store.distrust(digest)
