"""What a checkpoint downloads as: files whose every byte is either given, or a span of a chunk."""

import bisect
import dataclasses
import functools
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from milepost_core.engine.reader import ChunkReader
from milepost_core.files.parsers import safetensors_header
from milepost_core.format.manifest import Manifest, Span, placements
from milepost_core.format.members import Piece, check_names
from milepost_core.format.prefixes import stripped
from milepost_core.format.selection import select
from milepost_core.format.tree import Item, named_nodes, stored_nodes
from milepost_core.protocol.errors import InvalidRequest, NotFound

Segment: TypeAlias = bytes | Span

_WINDOW_BYTES = 8 << 20


@dataclass(frozen=True)
class Layout:
    name: str
    segments: list[Segment]
    executable: bool = False

    @functools.cached_property
    def size(self) -> int:
        return sum(map(_length, self.segments))

    def placed(self) -> Iterator[tuple[int, Segment]]:
        at = 0
        for segment in self.segments:
            yield at, segment
            at += _length(segment)


def stem_of(run: str, version: int) -> str:
    """What a file is called that is made of a whole checkpoint."""
    return f"{run.partition('/')[2]}-{version}"


def is_converted(manifest: Manifest, keys: object, prefix: str | None) -> bool:
    """Whether its tensors are written anew. A prefix that ends with a slash is one of saved files' names."""
    return not manifest.files or keys is not None or not (prefix or "/").endswith("/")


def narrowed(tree: Item, keys: str | Iterable[str] | None, prefix: str | None) -> Item:
    picked = tree if keys is None else select(tree, keys)
    return stripped(picked, prefix) if prefix else picked


def _without_folder(layouts: Sequence[Layout], folder: str) -> list[Layout]:
    """The files of that folder move to the top."""
    if not any(each.name.startswith(folder) for each in layouts):
        raise InvalidRequest(f"no file's name begins with {folder!r}")
    renamed = [dataclasses.replace(each, name=each.name.removeprefix(folder)) for each in layouts]
    check_names([each.name for each in renamed if each.name])
    return [each for each in renamed if each.name]


def files_of(
    manifest: Manifest,
    stem: str,
    keys: str | Iterable[str] | None = None,
    prefix: str | None = None,
    only: Callable[[str], bool] = bool,
) -> list[Layout]:
    """The files as they were saved. A record, or the tensors that `keys` picks, make one safetensors file.

    It leaves out the files whose names fail `only`, and takes the `prefix` off the names that have it.
    """
    spans = _Spans(manifest)
    if manifest.files and not is_converted(manifest, keys, prefix):
        saved = [
            Layout(m.name, spans.of(m.pieces), m.executable) for m in manifest.files.members if only(m.name)
        ]
        return _without_folder(saved, prefix) if prefix else saved
    if not only(f"{stem}.safetensors"):
        return []
    tree, names = manifest.tree, None
    if keys is not None or prefix:
        chosen = narrowed(tree, keys, prefix)
        picked = {id(node) for _, node in stored_nodes(chosen)}
        tree = chosen if prefix else tree
        names = {name for name, _, node in named_nodes(tree) if id(node) in picked}
    header, order = safetensors_header(tree, manifest.tensors, names)
    pieces = [Piece(index, 0, manifest.tensors[index].nbytes) for index in order]
    return [Layout(f"{stem}.safetensors", [header, *spans.of(pieces)])]


def one_of(layouts: Sequence[Layout], name: str) -> Layout:
    if found := next((layout for layout in layouts if layout.name == name and not name.endswith("/")), None):
        return found
    some = ", ".join(layout.name for layout in layouts[:5])
    raise NotFound(f"the checkpoint has no file {name!r}; its files begin {some}", "file_not_found")


def as_tar(layouts: Sequence[Layout], stem: str, mtime: float) -> Layout:
    segments: list[Segment] = []
    for layout in layouts:
        info = tarfile.TarInfo(layout.name)
        is_folder = layout.name.endswith("/")
        info.type, info.size, info.mtime = (
            tarfile.DIRTYPE if is_folder else tarfile.REGTYPE,
            layout.size,
            int(mtime),
        )
        info.mode = 0o755 if is_folder or layout.executable else 0o644
        segments += [
            info.tobuf(tarfile.PAX_FORMAT, "utf-8"),
            *layout.segments,
            bytes(-layout.size % tarfile.BLOCKSIZE),
        ]
    return Layout(f"{stem}.tar", [*segments, bytes(2 * tarfile.BLOCKSIZE)])


def stream(
    layout: Layout, manifest: Manifest, chunks: ChunkReader, start: int, stop: int
) -> Iterator[bytearray]:
    """The bytes from `start` to `stop`, a window at a time. Within a window, each chunk is read once."""
    window: list[tuple[int, Segment]] = []
    size = 0
    for at, segment in layout.placed():
        first, last = max(start - at, 0), min(stop - at, _length(segment))
        if first < last:
            cut = segment[first:last] if isinstance(segment, bytes) else _within(segment, first, last)
            window.append((size, cut))
            size += last - first
        if size >= _WINDOW_BYTES:
            yield _fill(window, size, manifest, chunks)
            window, size = [], 0
    if size:
        yield _fill(window, size, manifest, chunks)


def _fill(window: list[tuple[int, Segment]], size: int, manifest: Manifest, chunks: ChunkReader) -> bytearray:
    out = bytearray(size)
    for at, segment in sorted(window, key=lambda each: -1 if isinstance(each[1], bytes) else each[1].chunk):
        out[at : at + _length(segment)] = (
            segment if isinstance(segment, bytes) else chunks.span(manifest, segment)
        )
    return out


class _Spans:
    """Finds where runs of tensors' bytes lie in chunks."""

    def __init__(self, manifest: Manifest) -> None:
        # Only on need: a tensor that was joined from shards may have a run for every row.
        self._placed = functools.cache(
            lambda index: sorted((at, span) for span, at in placements(manifest.tensors[index]))
        )

    def of(self, pieces: Iterable[Piece]) -> list[Segment]:
        spans: list[Segment] = []
        for tensor, offset, length in pieces:
            placed, end = self._placed(tensor), offset + length
            index = bisect.bisect_right(placed, offset, key=lambda each: each[0]) - 1
            while offset < end:
                at, span = placed[index]
                spans.append(part := _within(span, offset - at, min(end - at, span.length)))
                index, offset = index + 1, offset + part.length
        return spans


def _within(span: Span, first: int, last: int) -> Span:
    return Span(span.chunk, span.offset + first, last - first)


def _length(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.length
