"""The manifest: a checkpoint's tree, its tensors, and where their bytes lie in chunks."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgpack
import zstandard

from milepost_core.format import dtypes, tree, variants
from milepost_core.format.boxes import Box, covers, shared_runs
from milepost_core.format.chunk import MAX_CHUNK_BYTES
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.members import Files
from milepost_core.protocol import value_limits
from milepost_core.protocol.catalog import Kind
from milepost_core.protocol.errors import DeserializeError, UnsupportedRecord

MAX_UNPACKED_BYTES = 256 << 20
MAX_VALUES = 32_000_000
MAX_DIMENSIONS = 128
# Spans may name one chunk again and again, so a manifest's own size does not bound this.
MAX_FULL_BYTES = 64 << 40

_MAGIC = b"MPMF"
_VERSION = 1
_T = TypeVar("_T")


class Span(NamedTuple):
    """A run of bytes within a chunk."""

    chunk: int
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Chunk:
    digest: str
    size: int
    # Hints for the next writer, of no use to a reader: the chunk's place in the record, and the
    # chunk that later ones in that place should be subtracted from.
    slot: str
    base: str


@dataclass(frozen=True, slots=True)
class Shard:
    """A box of a tensor. Its spans, joined, are the box's elements in C order."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    spans: tuple[Span, ...]


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorInfo):
    shards: tuple[Shard, ...]
    # Equal for tensors with equal bytes that were cut the same way.
    fingerprint: str
    has_nan: bool
    # Hints for the next writer: its place in the record, and whether it has been seen to change.
    slot: str
    moving: bool


@dataclass(frozen=True, slots=True)
class Manifest:
    tree: tree.Item
    tensors: list[StoredTensor]
    chunks: list[Chunk]
    # How many delta saves lead from the last full one to this one.
    generation: int
    files: Files | None = None
    # If the ranks that saved it had different values: for each, how its own tree differs.
    ranks: list[variants.Patch] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return "record" if self.files is None else "folder" if self.files.is_folder else "file"

    @property
    def full_bytes(self) -> int:
        if self.files:
            return sum(member.size for member in self.files.members)
        return sum(tensor.nbytes for tensor in self.tensors)

    def named_tensors(self) -> dict[str, StoredTensor]:
        return {name: self.tensors[index] for name, index in tree.tensor_indexes(self.tree).items()}

    def pack(self) -> bytes:
        body = msgpack.packb(
            {
                "tree": self.tree,
                "tensors": [_pack_tensor(tensor) for tensor in self.tensors],
                "chunks": [_pack_chunk(chunk) for chunk in self.chunks],
                "generation": self.generation,
                "files": self.files and self.files.pack(),
                "ranks": self.ranks,
            }
        )
        packed = _MAGIC + bytes([_VERSION]) + zstandard.compress(body)
        is_crowded = len(body) > MAX_VALUES and value_limits.msgpack_exceeds(body, MAX_VALUES)
        if is_crowded or len(body) > MAX_UNPACKED_BYTES or len(packed) > MAX_CHUNK_BYTES:
            raise UnsupportedRecord(
                f"the record holds {len(body) >> 20} MiB outside its tensors, which is too much; "
                "store long lists of numbers as arrays"
            )
        return packed

    @staticmethod
    def unpacked_size(data: bytes) -> int:
        """The size of its MessagePack, or 0 if `unpack` would refuse it unread."""
        with contextlib.suppress(zstandard.ZstdError):
            return (
                size if 0 <= (size := zstandard.frame_content_size(data[5:32])) <= MAX_UNPACKED_BYTES else 0
            )
        return 0

    @classmethod
    def unpack(cls, data: bytes) -> "Manifest":
        """Read a manifest, checking that its tensors are exactly covered by bytes that it names."""
        if data[:4] != _MAGIC or len(data) < 5:
            raise DeserializeError("the object is not a manifest")
        if data[4] != _VERSION:
            raise DeserializeError(f"the manifest has format {data[4]}; upgrade Milepost to read it")
        try:
            fields = _unpack_fields(data[5:])
            chunks = [_unpack_chunk(chunk) for chunk in fields["chunks"]]
            if len({(chunk.digest, chunk.size) for chunk in chunks}) != len({c.digest for c in chunks}):
                raise ValueError("one digest has two sizes")
            tensors = [_unpack_tensor(tensor, chunks) for tensor in fields["tensors"]]
            files = fields["files"] and Files.unpack(fields["files"], [tensor.nbytes for tensor in tensors])
            root = tree.parse(fields["tree"], len(tensors))
            ranks = [variants.parse_patch(own, root, len(tensors)) for own in fields.get("ranks", ())]
            manifest = cls(root, tensors, chunks, _count(fields["generation"]), files or None, ranks)
            if max(manifest.full_bytes, sum(tensor.nbytes for tensor in tensors)) > MAX_FULL_BYTES:
                raise ValueError(f"it claims more than {MAX_FULL_BYTES >> 40} TiB")
            return manifest
        except (zstandard.ZstdError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise DeserializeError(f"the manifest is malformed: {error!r:.200}") from error


def placements(tensor: StoredTensor, box: Box | None = None) -> Iterator[tuple[Span, int]]:
    """Each run of the box's bytes in a chunk, with its offset in the box. By default the box is the whole."""
    box = box or Box.whole(tensor.shape)
    itemsize = dtypes.itemsize(tensor.dtype)
    for shard in tensor.shards:
        spans, span, passed = iter(shard.spans), Span(0, 0, 0), 0
        for run in shared_runs(Box(shard.offset, shard.shape), box):
            source, target, length = (count * itemsize for count in run)
            while length:
                while source >= passed + span.length:
                    passed, span = passed + span.length, next(spans)
                size = min(length, passed + span.length - source)
                yield Span(span.chunk, span.offset + source - passed, size), target
                source, target, length = source + size, target + size, length - size


def _unpack_fields(frame: bytes) -> Any:
    if not 0 <= zstandard.frame_content_size(frame) <= MAX_UNPACKED_BYTES:
        raise ValueError(f"its size is missing, or over {MAX_UNPACKED_BYTES >> 20} MiB")
    body = zstandard.decompress(frame)
    if value_limits.msgpack_exceeds(body, MAX_VALUES):
        raise ValueError(f"it holds over {MAX_VALUES:,} values")
    return msgpack.unpackb(body)


def _pack_chunk(chunk: Chunk) -> dict[str, Any]:
    fields = {"digest": bytes.fromhex(chunk.digest), "size": chunk.size, "slot": bytes.fromhex(chunk.slot)}
    return fields if chunk.base == chunk.digest else fields | {"base": bytes.fromhex(chunk.base)}


def _unpack_chunk(fields: Any) -> Chunk:
    digest, size = _digest(fields["digest"]), _count(fields["size"])
    if size > MAX_CHUNK_BYTES:
        raise ValueError("a chunk is too large")
    base = _digest(fields["base"]) if "base" in fields else digest
    return Chunk(digest, size, _typed(fields["slot"], bytes).hex(), base)


def _pack_tensor(tensor: StoredTensor) -> dict[str, Any]:
    return {
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "shards": [(shard.offset, shard.shape, shard.spans) for shard in tensor.shards],
        "fingerprint": bytes.fromhex(tensor.fingerprint),
        "nan": tensor.has_nan,
        "slot": bytes.fromhex(tensor.slot),
        "moving": tensor.moving,
    }


def _unpack_tensor(fields: Any, chunks: list[Chunk]) -> StoredTensor:
    dtype, shape = _typed(fields["dtype"], str), _counts(fields["shape"])
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has over {MAX_DIMENSIONS} dimensions")
    itemsize = dtypes.itemsize(dtype)
    shards = []
    for offset, size, spans in fields["shards"]:
        shard = Shard(_counts(offset), _counts(size), tuple(Span(*_counts(span)) for span in spans))
        if any(at + n > whole for at, n, whole in zip(shard.offset, shard.shape, shape, strict=True)):
            raise ValueError("a shard lies outside its tensor")
        if any(at + n > chunks[chunk].size or n % itemsize for chunk, at, n in shard.spans):
            raise ValueError("a span lies outside its chunk, or splits an element")
        if sum(span.length for span in shard.spans) != math.prod(shard.shape) * itemsize:
            raise ValueError("a shard's spans do not add up to its shape")
        shards.append(shard)
    if not covers(shape, [Box(shard.offset, shard.shape) for shard in shards]):
        raise ValueError("a tensor's shards do not cover it exactly")
    fingerprint, slot = (_typed(fields[name], bytes).hex() for name in ("fingerprint", "slot"))
    return StoredTensor(
        dtype, shape, tuple(shards), fingerprint, bool(fields["nan"]), slot, bool(fields["moving"])
    )


def _typed(value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a size or index is not a whole number")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, _typed(values, list)))


def _digest(value: Any) -> str:
    if len(_typed(value, bytes)) != 32:
        raise ValueError("a digest is not 32 bytes")
    return bytes.hex(value)
