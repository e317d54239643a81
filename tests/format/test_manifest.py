import dataclasses

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.errors import DeserializeError
from milepost_core.format.manifest import Chunk, Manifest, Shard, Span, StoredTensor, placements
from milepost_core.format.tree import TENSOR, Node

DIGEST = "ab" * 32


def manifest_of(shape, shards):
    tensor = StoredTensor("int16", shape, tuple(shards), "cd" * 16, False, "01" * 8, False)
    tree = Node("dict", None, [Node(TENSOR, {"index": 0})], ["w"])
    return Manifest(tree, [tensor], [Chunk(DIGEST, 1000, "ef" * 8, DIGEST)], 0)


def whole(shape, length):
    return Shard((0,) * len(shape), shape, (Span(0, 0, length),))


def test_a_manifest_returns_as_it_was():
    manifest = manifest_of((2, 3), [whole((2, 3), 12)])
    assert Manifest.unpack(manifest.pack()) == manifest


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_shards_cut_along_any_axis_fall_into_place(axis):
    expected = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    chunk, shards, offset = b"", [], [0, 0, 0]
    for part in np.split(expected, [1, 1], axis):
        spans = (Span(0, len(chunk), part.nbytes // 4 * 2), Span(0, len(chunk) + part.nbytes // 4 * 2, 0))
        spans = (spans[0], spans[1]._replace(length=part.nbytes - spans[0].length))
        shards.append(Shard(tuple(offset), part.shape, spans))
        chunk += part.tobytes()
        offset[axis] += part.shape[axis]
    result = bytearray(expected.nbytes)
    for span, at in placements(Manifest.unpack(manifest_of(expected.shape, shards).pack()).tensors[0]):
        result[at : at + span.length] = chunk[span.offset : span.offset + span.length]
    assert result == expected.tobytes()


@pytest.mark.parametrize(
    "shards",
    [
        [],
        [whole((4,), 6)],
        [Shard((0,), (4,), (Span(0, 996, 8),))],
        [Shard((0,), (4,), (Span(1, 0, 8),))],
        [Shard((0,), (4,), (Span(0, 0, 3), Span(0, 3, 5)))],
        [Shard((2,), (4,), (Span(0, 0, 8),))],
        [Shard((0,), (2,), (Span(0, 0, 4),)), Shard((1,), (2,), (Span(0, 4, 4),))],
    ],
    ids=["none", "short", "past the chunk", "no such chunk", "split element", "outside", "overlapping"],
)
def test_a_tensor_that_would_be_left_partly_unwritten_is_refused(shards):
    with pytest.raises(DeserializeError, match="malformed"):
        Manifest.unpack(manifest_of((4,), shards).pack())


def test_a_tree_that_names_no_tensor_of_the_table_is_refused():
    manifest = dataclasses.replace(manifest_of((), [whole((), 2)]), tree=Node(TENSOR, {"index": 1}))
    with pytest.raises(DeserializeError, match="does not hold"):
        Manifest.unpack(manifest.pack())


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(DeserializeError, match="upgrade"):
        Manifest.unpack(b"MPMF\x03")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_a_mangled_manifest_is_refused_or_still_consistent(data):
    body = bytearray(zstandard.decompress(manifest_of((2, 3), [whole((2, 3), 12)]).pack()[5:]))
    for _ in range(data.draw(st.integers(1, 3))):
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        manifest = Manifest.unpack(b"MPMF\x01" + zstandard.compress(body))
    except DeserializeError:
        return
    assert all(
        sum(span.length for span, _ in placements(tensor)) == tensor.nbytes for tensor in manifest.tensors
    )


def test_unknown_fields_are_passed_over():
    manifest = manifest_of((1,), [whole((1,), 2)])
    fields = msgpack.unpackb(zstandard.decompress(manifest.pack()[5:])) | {"later": 1}
    assert Manifest.unpack(b"MPMF\x01" + zstandard.compress(msgpack.packb(fields))) == manifest
