import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from milepost._state.capture.snapshot import snapshot
from milepost_core.format import variants
from milepost_core.format.boxes import Box
from milepost_core.format.manifest import Manifest, Shard, Span, StoredTensor, placements

CHUNK_BYTES = 6


def slices(box):
    return tuple(slice(at, at + size) for at, size in zip(*box, strict=True))


@given(st.data(), st.lists(st.integers(1, 5), max_size=3))
def test_any_box_is_read_from_any_grid_of_shards(data, shape):
    def stretches(size, count):
        edges = sorted(data.draw(st.lists(st.integers(0, size), min_size=count, max_size=count)))
        return [(start, stop - start) for start, stop in itertools.pairwise([0, *edges, size])]

    def box_of(axes):
        return Box(tuple(at for at, _ in axes), tuple(size for _, size in axes))

    tensor = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    chunks, shards = [], []
    for box in map(box_of, itertools.product(*(stretches(size, 1) for size in shape))):
        raw, first = tensor[slices(box)].tobytes(), len(chunks)
        chunks += [raw[at : at + CHUNK_BYTES] for at in range(0, len(raw), CHUNK_BYTES)]
        shards.append(Shard(*box, tuple(Span(i, 0, len(chunks[i])) for i in range(first, len(chunks)))))
    wanted = box_of([stretches(size, 2)[1] for size in shape])
    stored = StoredTensor("int16", tuple(shape), tuple(shards), "", False, "", False)
    placed = sorted(placements(stored, wanted), key=lambda each: each[1])
    found = [chunks[chunk][offset : offset + length] for (chunk, offset, length), _ in placed]
    assert b"".join(found) == tensor[slices(wanted)].tobytes()
    assert [at for _, at in placed] == [*itertools.accumulate(map(len, found), initial=0)][:-1]


VALUES = st.recursive(
    st.sampled_from([1, 1.0, True, None, float("nan")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", 1]), inner),
)


@given(st.lists(VALUES, min_size=1, max_size=3))
def test_each_rank_gets_back_exactly_the_tree_that_it_saved(states):
    trees = [snapshot(state, None).tree for state in states]
    shared = variants.unite(trees)
    manifest = Manifest(shared, [], [], 0, ranks=[variants.difference(shared, own) for own in trees])
    manifest = Manifest.unpack(manifest.pack())
    assert [repr(variants.apply(manifest.tree, own)) for own in manifest.ranks] == list(map(repr, trees))
