"""The item tree: a record with its tensors taken out, as the manifest stores it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from milepost_core.protocol.errors import DeserializeError, TooLarge

MAX_DEPTH = 100
# One long key counts in every name beneath it, so a small tree could otherwise fill any memory.
MAX_NAMES_LENGTH = 128 << 20

# The two kinds whose bytes live in chunks. Their detail is a map, with `index` into the tensor table.
TENSOR = "tensor"
BLOB = "blob"  # a long byte string: stored like a tensor, but not listed as one
MAX_INLINE_BYTES = 4096  # a longer byte string is a blob

# The children of a sparse tensor, by its layout, in the order that torch's constructors take them.
SPARSE_PARTS: dict[str, tuple[str, ...]] = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


class Node(NamedTuple):
    """Any value other than a primitive.

    A leaf has only `detail`, a sequence adds `values`, and a mapping adds `keys`, one for each value.
    `detail` is plain MessagePack data, whose meaning depends on `kind`.
    """

    kind: str
    detail: Any = None
    values: "list[Item] | None" = None
    keys: "list[Item] | None" = None


# An int that stands for itself fits in 64 signed bits.
Item: TypeAlias = "bool | int | float | str | bytes | Node | None"
# The keys and list positions that lead from the root to a value.
Path: TypeAlias = "tuple[Item, ...]"


def children(node: Node) -> Iterator[tuple[Item, Item]]:
    """Each key (or position) of a node, with its value."""
    values = node.values or []
    return enumerate(values) if node.keys is None else zip(node.keys, values, strict=True)


def embed(item: Item) -> Any:
    """A tree without tensors as plain data, fit for a node's detail."""
    if not isinstance(item, Node):
        return item
    values, keys = (part and [embed(each) for each in part] for part in (item.values, item.keys))
    return [item.kind, item.detail, values, keys]


def stored_nodes(item: Item, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """The tensors and blobs under an item, in order."""
    if not isinstance(item, Node):
        return
    if item.kind in (TENSOR, BLOB):
        yield path, item
    for key, value in children(item):
        if isinstance(value, Node):
            yield from stored_nodes(value, (*path, key))


def renumbered(item: Item, new_index: Callable[[int], Any]) -> Item:
    """The same tree over another table. It asks for the indexes in the order of `stored_nodes`."""
    if not isinstance(item, Node):
        return item
    if item.kind in (TENSOR, BLOB):
        return item._replace(detail=item.detail | {"index": new_index(item.detail["index"])})
    return item._replace(values=item.values and [renumbered(value, new_index) for value in item.values])


def holds_tensors(item: Item) -> bool:
    """Blobs count too."""
    return any(stored_nodes(item))


def named_nodes(tree: Item) -> Iterator[tuple[str, Path, Node]]:
    """`stored_nodes`, each with a name of its own: its dotted path, plus `#2`, `#3`… if that is taken."""
    taken: dict[str, int] = {}
    length = 0
    for path, node in stored_nodes(tree):
        name = stem = dotted(path) if path else "tensor"
        if (length := length + len(name)) > MAX_NAMES_LENGTH:
            raise TooLarge(f"the names of the checkpoint's tensors come to over {MAX_NAMES_LENGTH >> 20} MiB")
        while name in taken:
            taken[stem] += 1
            name = f"{stem}#{taken[stem]}"
        taken[name] = 1
        yield name, path, node


def tensor_indexes(tree: Item) -> dict[str, int]:
    """Each tensor's name and place in the tensor table. Tied tensors share a place."""
    return {name: node.detail["index"] for name, _, node in named_nodes(tree) if node.kind == TENSOR}


def dotted(path: Path) -> str:
    """A path as people write it. Two paths may read the same, so never rebuild a tree from this."""
    return ".".join(map(_label, path)).encode(errors="backslashreplace").decode()


def _label(key: Item) -> str:
    if not isinstance(key, Node):
        return str(key)
    if key.values is not None:
        return f"({','.join(map(_label, key.values))})"
    try:
        return str(key.detail.get("name", key.kind) if isinstance(key.detail, dict) else key.detail)
    except RecursionError:
        raise DeserializeError("a key in the checkpoint's tree is nested too deep") from None


def parse(data: Any, tensor_count: int, depth: int = 0) -> Item:
    """Turn unpacked MessagePack back into a tree, trusting nothing about its shape."""
    if data is None or type(data) in (bool, int, float, str, bytes):
        primitive: Item = data
        return primitive
    if depth > MAX_DEPTH:
        raise DeserializeError(f"the checkpoint's tree is nested more than {MAX_DEPTH} deep")
    match data:
        case [str(kind), detail, list() | None as values, list() | None as keys] if keys is None or (
            values is not None and len(keys) == len(values)
        ):
            if kind in (TENSOR, BLOB):
                index = detail.get("index") if isinstance(detail, dict) else None
                if type(index) is not int or not 0 <= index < tensor_count:
                    raise DeserializeError("the checkpoint's tree names a tensor that it does not hold")
            return Node(
                kind,
                detail,
                values and [parse(value, tensor_count, depth + 1) for value in values],
                keys and [parse(key, tensor_count, depth + 1) for key in keys],
            )
    raise DeserializeError("the checkpoint's tree holds a malformed node")
