"""Manifests of a few kilobytes that would cost a careless reader gigabytes or hours."""

import msgpack
import numpy as np
import zstandard

from milepost_core.engine.codec import Codec, Elements, encoded_bound
from milepost_core.format.chunk import digest_of

_MIB = 1 << 20
_LEAF = ["tensor", {"index": 0}, None, None]


def as_object(manifest):
    """Its digest, and the bytes that a store would hold."""
    digest, out = digest_of(manifest), np.empty(encoded_bound(len(manifest)), np.uint8)
    return digest, Codec().encode(np.frombuffer(manifest, np.uint8), digest, Elements(), out).tobytes()


def _packed(*parts):
    packer = zstandard.ZstdCompressor(1).compressobj(sum(map(len, parts)))
    return b"MPMF\x01" + b"".join(map(packer.compress, parts)) + packer.flush()


def _manifest(tree=_LEAF, shape=(0,), shards=(), files=None):
    hints = {"fingerprint": b"", "nan": False, "slot": b"", "moving": False}
    tensor = {"dtype": "uint8", "shape": shape, "shards": shards, **hints}
    chunks = [{"digest": bytes(32), "size": 128 * _MIB, "slot": b""}] if shards else []
    fields = {"tree": tree, "tensors": [tensor], "chunks": chunks, "files": files, "generation": 0}
    return _packed(msgpack.packb(fields))


def _repeating():
    """One chunk is a tensor a thousand times over, and that tensor a file a thousand times over."""
    files = {"folder": False, "members": [("file", [(0, 0, 2**37)] * 1024, False, None, None)]}
    return _manifest(_LEAF, [2**37], [([0], [2**37], [(0, 0, 2**27)] * 1024)], files)


def _array(length):
    return b"\xdd" + length.to_bytes(4)


# For each, how to make it, and words of its refusal.
MANIFESTS = {
    "unpacks hugely": (lambda: _packed(*[bytes(_MIB)] * 257), "256 MiB"),
    "tiny values": (lambda: _packed(_array(40 * _MIB), *[b"\x90" * _MIB] * 40), "32,000,000 values"),
    "claims values": (lambda: _packed(_array(8 * _MIB) * 1000, bytes(8 * _MIB)), "cut short"),
    "enormous": (_repeating, "64 TiB"),
    "dimensions": (lambda: _manifest(shape=[2**60] * 200_000), "128 dimensions"),
    "long names": (
        lambda: _manifest(["dict", None, [["list", None, [_LEAF] * 50_000, None]], ["k" * _MIB]]),
        "names",
    ),
}
