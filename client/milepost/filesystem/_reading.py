"""An open file of one checkpoint, of which any range can be read."""

import bisect
import contextlib
import io
import os
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

from milepost._client import download, settings
from milepost._queue.disk import Disk
from milepost._save.cache import Cache
from milepost.filesystem._errors import translated
from milepost.filesystem._places import Place
from milepost.filesystem._tree import Tree
from milepost_core.engine import loader
from milepost_core.engine.buffers import Scratch
from milepost_core.engine.tensors import FreshMemory
from milepost_core.files.layout import Layout
from milepost_core.format.chunk import CHUNK_BYTES, Bytes
from milepost_core.format.manifest import Span
from milepost_core.protocol.catalog import Entry

# A reader that skips less than this, as over the headers in a zip file, is still reading in order.
_SKIP_BYTES = 1 << 20
# Once a chunk's worth has been read in order, it fetches so many times as much ahead.
_AHEAD = 8
# fsspec reads this much to find the end of a line.
_BLOCK_BYTES = 16 << 10
# Leases that this process has from its parent. To free one would end it for the parent too.
_inherited: list[contextlib.ExitStack] = []


class Reader(AbstractBufferedFile):  # type: ignore[misc]
    """It holds a lease, and so stays on its version even if that is overwritten or deleted."""

    loc: int

    def __init__(self, fs: Any, tree: Tree, place: Place, block_size: int | None) -> None:
        with contextlib.ExitStack() as lease:
            checkpoint, layout, self.details = tree.open(place, lease)
            self.member, self._ranges = layout.name, _Ranges(checkpoint, layout)
            self.labels = _labels(checkpoint.entry)
            super().__init__(fs, place.path, "rb", block_size or _BLOCK_BYTES, cache_type="none")
            # For a file that is left open, this runs at exit, while requests can still be made.
            self._release = weakref.finalize(self, _release, lease.pop_all(), os.getpid())

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        out = memoryview(buffer).cast("B")[: max(self.size - self.loc, 0)]
        with translated(self.path):
            self._ranges.read(self.loc, out)
        self.loc += len(out)
        return len(out)

    def _fetch_range(self, start: int, end: int) -> bytes:
        # BytesIO gives up its memory without a copy.
        out = io.BytesIO(bytes(max(min(end, self.size) - start, 0)))
        with translated(self.path):
            self._ranges.read(start, out.getbuffer())
        return out.getvalue()

    def close(self) -> None:
        if not self.closed:
            super().close()
            del self._ranges
            self._release()

    def __reduce__(self) -> tuple[object, ...]:
        return self.fs.open, (f"{self.details['checkpoint']}/{self.member}",), {"loc": self.loc}


def _release(lease: contextlib.ExitStack, owner: int) -> None:
    if owner == os.getpid():
        lease.close()
    else:
        _inherited.append(lease)


def _labels(entry: Entry) -> dict[str, Any]:
    """What a copy of the file keeps. It is no longer the same checkpoint, unless that was only this file."""
    kept = {"step": entry.step, "metrics": entry.metrics, "metadata": entry.metadata}
    return kept if entry.kind == "file" else {}


class _Ranges:
    """It keeps the chunks that were only partly read, and fetches ahead of a reader that goes in order."""

    def __init__(self, checkpoint: download.Checkpoint, layout: Layout) -> None:
        self._manifest, self._source = checkpoint.manifest, checkpoint.source
        self._placed, budget = list(layout.placed()), settings.buffer_bytes()
        self._cache, self._scratch, self._room = Cache(Disk.configured()), Scratch(budget // 2), budget // 4
        # By their place in the manifest. The most recently used come last.
        self._kept = OrderedDict[int, Bytes]()
        self._in_order_from = self._end = 0

    def read(self, start: int, out: memoryview) -> None:
        if abs(start - self._end) > _SKIP_BYTES:
            self._in_order_from = start
        self._end = start + len(out)

        def write(offset: int, data: memoryview) -> None:
            out[offset : offset + len(data)] = data

        wanted: list[loader.Target] = []
        for at, segment in self._from(start):
            if at >= self._end:
                break
            skipped, offset = max(start - at, 0), max(at - start, 0)
            if isinstance(segment, bytes):
                write(offset, memoryview(segment)[skipped : self._end - at])
            elif (length := min(segment.length, self._end - at) - skipped) > 0:
                span = Span(segment.chunk, segment.offset + skipped, length)
                if span.chunk in self._kept:
                    self._kept.move_to_end(span.chunk)
                    write(offset, self._kept[span.chunk].data[span.offset : span.offset + length])
                else:
                    wanted.append((span, write, offset))
        if wanted:
            fresh = self._to_keep(wanted, start - self._in_order_from)
            whole = [(Span(at, 0, len(raw)), FreshMemory(raw, raw), 0) for at, raw in fresh.items()]
            loader.read(self._manifest, [*whole, *wanted], self._source, self._cache, self._scratch)
            self._kept |= fresh

    def _to_keep(self, wanted: list[loader.Target], in_order: int) -> dict[int, Bytes]:
        """Memory for the chunks that later reads are likely to need. The least recently used make way."""
        chunks, used = self._manifest.chunks, Counter[int]()
        for span, _, _ in wanted:
            used[span.chunk] += span.length
        # The last come first, since the next read begins there.
        likely = dict.fromkeys(at for at in reversed(used) if used[at] < chunks[at].size)
        ahead = min(in_order * _AHEAD, self._room) if in_order >= CHUNK_BYTES else 0
        for at, segment in self._from(self._end):
            if at >= self._end + ahead or not ahead:
                break
            if isinstance(segment, Span) and segment.chunk not in self._kept:
                likely[segment.chunk] = None
        fresh, size = {}, 0
        for at in likely:
            if size < self._room:
                fresh[at], size = np.empty(chunks[at].size, np.uint8), size + chunks[at].size
        size += sum(map(len, self._kept.values()))
        while self._kept and size > 2 * self._room:
            size -= len(self._kept.popitem(last=False)[1])
        return fresh

    def _from(self, start: int) -> Iterator[tuple[int, bytes | Span]]:
        first = max(bisect.bisect_right(self._placed, start, key=lambda each: each[0]) - 1, 0)
        return (self._placed[index] for index in range(first, len(self._placed)))
