"""The manifest: a checkpoint's tree, its tensors, and where their bytes lie in chunks."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import blake3
import msgpack
import zstandard

from milepost_core.format import dtypes, tree, variants
from milepost_core.format.boxes import Box, covers, shared_runs
from milepost_core.format.chunk import MAX_CHUNK_BYTES
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.members import Files
from milepost_core.protocol import value_limits
from milepost_core.protocol.catalog import Kind
from milepost_core.protocol.errors import DeserializeError, TooLarge, UnsupportedRecord

MAX_UNPACKED_BYTES = 256 << 20
MAX_VALUES = 32_000_000
MAX_DIMENSIONS = 128
# Spans may name one chunk again and again, so a manifest's own size does not bound this.
MAX_FULL_BYTES = 64 << 40

# The version of a joint save's root and parts. A whole manifest has version 1, which every release reads.
JOINT_VERSION = 2
# The kind of the tree of a part that only brings shards for the trees of others.
SHARDS = "shards"

_MAGIC = b"MPMF"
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


class ShardOf(NamedTuple):
    """Says that a tensor in a part's table is only a shard of the one that its tree names."""

    # The place that the tree names, which is that of the part's first shard of it.
    tensor: int
    shape: tuple[int, ...]
    # None if the part has no shard of it. An empty tensor then holds the place.
    offset: tuple[int, ...] | None
    # The first of the parts that together hold it once. Other groups may have other values under its name.
    group: int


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
    # Not None if it is one part of a joint save.
    split: Mapping[int, ShardOf] | None = None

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
        fields = {
            "tree": self.tree,
            "tensors": [_pack_tensor(tensor) for tensor in self.tensors],
            "chunks": [_pack_chunk(chunk) for chunk in self.chunks],
            "generation": self.generation,
            "files": self.files and self.files.pack(),
            "ranks": self.ranks,
        }
        if self.split is None:
            return pack_fields(fields, 1)
        return pack_fields(fields | {"split": list(self.split.items())}, JOINT_VERSION)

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
        with unpacking(data) as fields:
            return cls.from_fields(fields, data[4])

    @classmethod
    def from_fields(cls, fields: Any, version: int) -> "Manifest":
        """It checks that the tensors are exactly covered by bytes that the manifest names."""
        chunks = [_unpack_chunk(chunk) for chunk in fields["chunks"]]
        if len({(chunk.digest, chunk.size) for chunk in chunks}) != len({c.digest for c in chunks}):
            raise ValueError("one digest has two sizes")
        tensors = [_unpack_tensor(tensor, chunks) for tensor in fields["tensors"]]
        files = fields["files"] and Files.unpack(fields["files"], [tensor.nbytes for tensor in tensors])
        root = tree.parse(fields["tree"], len(tensors))
        ranks = [variants.parse_patch(own, root, len(tensors)) for own in fields.get("ranks", ())]
        split = unpack_split(fields["split"], tensors) if version == JOINT_VERSION else None
        manifest = cls(root, tensors, chunks, as_count(fields["generation"]), files or None, ranks, split)
        if max(manifest.full_bytes, sum(tensor.nbytes for tensor in tensors)) > MAX_FULL_BYTES:
            raise ValueError(f"it claims more than {MAX_FULL_BYTES >> 40} TiB")
        return manifest


def fingerprint_of(piece_digests: Sequence[str]) -> str:
    return blake3.blake3(bytes.fromhex("".join(piece_digests))).hexdigest(16)


def check_size(full_bytes: int) -> None:
    if full_bytes > MAX_FULL_BYTES:
        raise TooLarge(f"a checkpoint may hold {MAX_FULL_BYTES >> 40} TiB, and this has {full_bytes:,} bytes")


def pack_fields(fields: Mapping[str, Any], version: int) -> bytes:
    body = msgpack.packb(fields)
    packed = _MAGIC + bytes([version]) + zstandard.compress(body)
    is_crowded = len(body) > MAX_VALUES and value_limits.msgpack_exceeds(body, MAX_VALUES)
    if is_crowded or len(body) > MAX_UNPACKED_BYTES or len(packed) > MAX_CHUNK_BYTES:
        raise UnsupportedRecord(
            f"the record holds {len(body) >> 20} MiB outside its tensors, which is too much; "
            "store long lists of numbers as arrays"
        )
    return packed


@contextlib.contextmanager
def unpacking(data: bytes) -> Iterator[Any]:
    """Gives the fields. Whatever the block finds wrong with them becomes a `DeserializeError`."""
    if data[:4] != _MAGIC or len(data) < 5:
        raise DeserializeError("the object is not a manifest")
    if data[4] not in (1, JOINT_VERSION):
        raise DeserializeError(f"the manifest has format {data[4]}; upgrade Milepost to read it")
    try:
        yield _unpack_fields(data[5:])
    except (zstandard.ZstdError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise DeserializeError(f"the manifest is malformed: {error!r:.200}") from error


def unpack_split(items: Any, tensors: Sequence[TensorInfo]) -> dict[int, ShardOf]:
    split = {}
    for index, (tensor, shape, offset, group) in items:
        of = ShardOf(
            as_count(tensor), as_counts(shape), None if offset is None else as_counts(offset), as_count(group)
        )
        split[as_count(index)], shard, first = of, tensors[index], split.get(tensor, of)
        if (first.tensor, first.shape, first.group) != (tensor, of.shape, group) or tensor not in split:
            raise ValueError("a shard does not fit the first of its tensor")
        if len(shape) > MAX_DIMENSIONS or TensorInfo(shard.dtype, of.shape).nbytes > MAX_FULL_BYTES:
            raise ValueError("a split tensor is too large")
        if offset is not None and any(
            at + n > whole for at, n, whole in zip(offset, shard.shape, shape, strict=True)
        ):
            raise ValueError("a shard lies outside its tensor")
    return split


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
    digest, size = as_digest(fields["digest"]), as_count(fields["size"])
    if size > MAX_CHUNK_BYTES:
        raise ValueError("a chunk is too large")
    base = as_digest(fields["base"]) if "base" in fields else digest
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
    dtype, shape = _typed(fields["dtype"], str), as_counts(fields["shape"])
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has over {MAX_DIMENSIONS} dimensions")
    itemsize = dtypes.itemsize(dtype)
    shards = []
    for offset, size, spans in fields["shards"]:
        shard = Shard(as_counts(offset), as_counts(size), tuple(Span(*as_counts(span)) for span in spans))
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


def as_count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a size or index is not a whole number")
    return value


def as_counts(values: Any) -> tuple[int, ...]:
    return tuple(map(as_count, _typed(values, list)))


def as_digest(value: Any) -> str:
    if len(_typed(value, bytes)) != 32:
        raise ValueError("a digest is not 32 bytes")
    return bytes.hex(value)
