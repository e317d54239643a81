"""The header that makes a record's tensors a safetensors file."""

import base64
from collections.abc import Collection, Sequence
from typing import Any

import msgpack
import orjson

from milepost_core.format import dtypes
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Item, named_nodes
from milepost_core.protocol.errors import InvalidRequest

MAX_BYTES = 100_000_000
METADATA = "__metadata__"
# In the metadata: base64 of the MessagePack array [version, tree, [[dtype, shape], …]].
RECORD = "milepost.record"
RECORD_VERSION = 1

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def safetensors_header(
    tree: Item, tensors: Sequence[TensorInfo], names: Collection[str] | None = None
) -> tuple[bytes, list[int]]:
    """The file's first bytes, and the places in the table of the tensors whose bytes follow, in order."""
    metadata = {"format": "pt"}
    if names is None:
        table = [[tensor.dtype, tensor.shape] for tensor in tensors]
        metadata[RECORD] = base64.b64encode(msgpack.packb([RECORD_VERSION, tree, table])).decode()
    entries = [
        (name, index, as_written(tensors[index])) for name, index in written_names(tree, names).items()
    ]
    entries.sort(key=lambda entry: -dtypes.itemsize(entry[2].dtype))
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, _, tensor in entries:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_BYTES:
        raise InvalidRequest(
            f"the safetensors header would take {len(text):,} bytes, and that format allows {MAX_BYTES:,}; "
            "ask for some of the tensors by name"
        )
    return len(text).to_bytes(8, "little") + text, [index for _, index, _ in entries]


def as_written(tensor: TensorInfo) -> TensorInfo:
    if tensor.dtype in CODES:
        return TensorInfo(tensor.dtype, tuple(tensor.shape))
    return TensorInfo("uint8", (*tensor.shape, dtypes.itemsize(tensor.dtype)))


def written_names(tree: Item, names: Collection[str] | None = None) -> dict[str, int]:
    """Each name in the file, with its place in the tensor table."""
    indexes = {name: node.detail["index"] for name, _, node in named_nodes(tree)}
    wanted = indexes.keys() if names is None else set(names)
    if missing := sorted(wanted - indexes.keys()):
        raise InvalidRequest(f"the checkpoint has no tensor named {missing[0]!r}")
    spare = METADATA
    while spare in indexes:
        spare += "_"
    return {spare if name == METADATA else name: index for name, index in indexes.items() if name in wanted}
