"""Where a writer cuts tensors into chunks. Readers follow the manifest and never depend on this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

import blake3

from milepost_core.engine.tensors import Snapshot, TensorSource
from milepost_core.format import dtypes, tree
from milepost_core.format.chunk import CHUNK_BYTES
from milepost_core.format.members import Piece

# Below this, an object of its own would cost more in requests than it could save in bytes.
TINY_BYTES = 256 << 10
# Tensors below this share chunks too, where a family has so many that the requests would add up.
SMALL_BYTES, _MANY = CHUNK_BYTES // 2, 8
_MEAN_GROUP_BYTES = 4 << 20
_MAX_SECTIONS = 16
# So many of a folder's largest files share no chunk with another file.
_MAX_APART = 64
# Stored slots begin with an empty word. Without it, no save would find its bases in an older manifest.
_SLOT_PREFIX = ""


@dataclass(frozen=True, slots=True)
class Cut:
    """The pieces that make one chunk. `slot` is the same for the same pieces of a later save."""

    slot: str
    dtype: str
    pieces: list[Piece]
    size: int


def source_names(snapshot: Snapshot) -> list[str]:
    """What each tensor in the table is called from one save to the next."""
    names: dict[int, str] = {}
    for name, _, node in tree.named_nodes(snapshot.tree):
        names.setdefault(node.detail["index"], name)
    for index, of in snapshot.split.items():
        names.setdefault(index, f"{names.get(of.tensor, '')}#{index - of.tensor}")
    return [tensor.key or names.get(index, "") for index, tensor in enumerate(snapshot.tensors)]


def is_small(tensor: TensorSource) -> bool:
    return tensor.nbytes < SMALL_BYTES


def cut(snapshot: Snapshot, names: Sequence[str], moving: Set[int]) -> list[Cut]:
    """Cut large tensors up and group small ones, keeping the `moving` apart from the rest."""
    tensors, owners = snapshot.tensors, _owners(snapshot)
    sizes = [tensor.nbytes for tensor in tensors]

    def families(indexes: list[int]) -> list[list[Piece]]:
        found = defaultdict(list)
        for index, section in zip(indexes, _sections([names[index] for index in indexes]), strict=True):
            tensor = tensors[index]
            family = tensor.dtype, owners.get(index), section, tensor.frozen, index in moving
            found[family].append(Piece(index, 0, sizes[index]))
        return list(found.values())

    tiny = families([index for index, size in enumerate(sizes) if 0 < size < TINY_BYTES])
    small = families([index for index, size in enumerate(sizes) if TINY_BYTES <= size < SMALL_BYTES])
    groups = [
        group for family in small if len(family) > _MANY for group in _groups(family, names, SMALL_BYTES)
    ]
    groups += [group for family in tiny for group in _groups(family, names, 0)]
    grouped = {piece.tensor for group in groups for piece in group}

    cuts = []
    for index, tensor in enumerate(tensors):
        itemsize = dtypes.itemsize(tensor.dtype)
        step = max(CHUNK_BYTES // itemsize, 1) * itemsize
        for offset in range(0, 0 if index in grouped else sizes[index], step):
            piece = Piece(index, offset, min(step, sizes[index] - offset))
            slot = slot_of([_SLOT_PREFIX, tensor.dtype, names[index], str(offset)])
            cuts.append(Cut(slot, tensor.dtype, [piece], piece.length))
    for group in groups:
        dtype = tensors[group[0].tensor].dtype
        slot = slot_of([_SLOT_PREFIX, dtype, *(f"{names[piece.tensor]}:{piece.length}" for piece in group)])
        cuts.append(Cut(slot, dtype, group, sum(piece.length for piece in group)))
    return cuts


def _owners(snapshot: Snapshot) -> dict[int, str]:
    """The file that each tensor lies in, if that is large enough to be worth fetching or skipping alone."""
    largest = sorted(snapshot.files.members if snapshot.files else (), key=lambda member: -member.size)
    apart = [member for member in largest[:_MAX_APART] if member.size >= TINY_BYTES]
    return {piece.tensor: member.name for member in apart for piece in member.pieces}


def _sections(names: list[str]) -> list[str]:
    """Each name's broad part of the record, such as `model.backbone`, which may be loaded or reused alone."""
    parents = [name.split(".", 2)[:-1] for name in names]
    for depth in (2, 1):
        sections = [".".join(parent[:depth]) for parent in parents]
        if len(set(sections)) <= _MAX_SECTIONS:
            return sections
    return [""] * len(names)


def _groups(pieces: list[Piece], names: Sequence[str], least_bytes: int) -> Iterator[list[Piece]]:
    """Groups end where a name's hash says so. A new or removed tensor then disturbs only those near it."""
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        if size + piece.length > CHUNK_BYTES:
            yield group
            group, size = [], 0
        group.append(piece)
        size += piece.length
        ends_here = int(slot_of([names[piece.tensor]]), 16) % _MEAN_GROUP_BYTES < piece.length
        if (ends_here and size >= least_bytes) or size > CHUNK_BYTES - TINY_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def slot_of(parts: Iterable[str]) -> str:
    return blake3.blake3("\0".join(parts).encode()).hexdigest(8)
