"""Where a writer cuts tensors into chunks. Readers follow the manifest and never depend on this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

import blake3

from milepost_core.engine.tensors import Snapshot, TensorSource
from milepost_core.format import dtypes, tree
from milepost_core.format.members import Piece

CHUNK_BYTES = 8 << 20
# Below this, an object of its own would cost more in requests than it could save in bytes.
SMALL_BYTES = 256 << 10
_MEAN_GROUP_BYTES = 4 << 20
_MAX_SECTIONS = 16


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
    return [tensor.key or names.get(index, "") for index, tensor in enumerate(snapshot.tensors)]


def is_small(tensor: TensorSource) -> bool:
    return tensor.nbytes < SMALL_BYTES


def cut(tensors: Sequence[TensorSource], names: Sequence[str], moving: Set[int], writer: str) -> list[Cut]:
    """Cut large tensors up and group small ones, keeping the `moving` apart from the rest.

    `writer` keeps apart the slots of ranks that each have a shard under the same name.
    """
    cuts = []
    small = []
    for index, tensor in enumerate(tensors):
        size = tensor.nbytes
        if is_small(tensor):
            small += [Piece(index, 0, size)] if size else []
            continue
        itemsize = dtypes.itemsize(tensor.dtype)
        step = max(CHUNK_BYTES // itemsize, 1) * itemsize
        for offset in range(0, size, step):
            piece = Piece(index, offset, min(step, size - offset))
            cuts.append(
                Cut(
                    slot_of([writer, tensor.dtype, names[index], str(offset)]),
                    tensor.dtype,
                    [piece],
                    piece.length,
                )
            )

    families = defaultdict(list)
    for piece, section in zip(small, _sections([names[piece.tensor] for piece in small]), strict=True):
        tensor = tensors[piece.tensor]
        families[tensor.dtype, section, tensor.frozen, piece.tensor in moving].append(piece)
    for (dtype, *_), family in families.items():
        for group in _groups(family, names):
            slot = slot_of([writer, dtype, *(f"{names[piece.tensor]}:{piece.length}" for piece in group)])
            cuts.append(Cut(slot, dtype, group, sum(piece.length for piece in group)))
    return cuts


def _sections(names: list[str]) -> list[str]:
    """Each name's broad part of the record, such as `model.backbone`, which may be loaded or reused alone."""
    parents = [name.split(".", 2)[:-1] for name in names]
    for depth in (2, 1):
        sections = [".".join(parent[:depth]) for parent in parents]
        if len(set(sections)) <= _MAX_SECTIONS:
            return sections
    return [""] * len(names)


def _groups(pieces: list[Piece], names: Sequence[str]) -> Iterator[list[Piece]]:
    """Groups end where a name's hash says so; adding or removing a tensor then disturbs only its own."""
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += piece.length
        ends_here = int(slot_of([names[piece.tensor]]), 16) % _MEAN_GROUP_BYTES < piece.length
        if ends_here or size > CHUNK_BYTES - SMALL_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def slot_of(parts: Iterable[str]) -> str:
    return blake3.blake3("\0".join(parts).encode()).hexdigest(8)
