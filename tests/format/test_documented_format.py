"""A second reader, written from docs/format.md and using nothing of Milepost's own."""

import struct

import blake3
import msgpack
import numpy as np
import pytest
import zstandard

from milepost import RemoteCheckpointRecorder
from milepost_core.engine import codec, native
from tests.rig.process import Missing


class Reader:
    def __init__(self, store):
        self.store, self.keys = store, {key.split("/")[1]: key for key in store.sizes()}
        self.met = set()

    def take(self, count):
        self.at += count
        return self.data[self.at - count : self.at]

    def stream(self, size):
        stored = self.take(int.from_bytes(self.take(4), "little"))
        return np.frombuffer(stored if len(stored) == size else zstandard.decompress(stored), np.uint8)

    def plane(self, count):
        if self.data[self.at + 3] < 0x80:
            return self.stream(count)
        self.met.add("paired")
        escapes = int.from_bytes(self.take(4), "little") - 2**31
        pairs = self.stream(count // 2)
        plane = np.stack([pairs & 15, pairs >> 4], 1).ravel()
        if escapes:
            plane[plane == 15] = self.stream(escapes)
        return plane

    def number(self, size=1):
        return int.from_bytes(self.take(size), "little")

    def array(self, dtype, count):
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def block_1(self, count, width, old):
        values = np.stack([self.plane(count) for _ in range(width)], 1).ravel().view(f"<u{width}")
        return values if old is None else old + ((values >> 1) ^ -(values & 1))

    def coded(self, groups):
        shares = []
        while sum(shares) < 4096:
            first = self.number()
            shares += (
                [first if first < 128 else (first - 128) * 256 + self.number()]
                if first
                else [0] * self.number()
            )
        order = sorted(range(len(shares)), key=lambda symbol: shares[symbol] % 32 == 0)
        slots = np.array([(symbol, shares[symbol], at) for symbol in order for at in range(shares[symbol])])
        states = self.array("<u4", 64).astype(np.int64)
        words, out = self.array("<u2", self.number(4)), np.empty((groups, 64), np.uint8)
        for group in out:
            group[:], share, at = slots[states % 4096].T
            states = states // 4096 * share + at
            low = np.flatnonzero(states < 2**15)
            states[low], words = states[low] * 2**16 + words[: len(low)], words[len(low) :]
        assert set(states) == {2**15} and not len(words)
        return out

    def bits(self, count):
        return np.flatnonzero(np.unpackbits(self.array("u1", -(-count // 8)), bitorder="little"))

    def grouped(self, groups, contexts=None):
        mode, listed, plane = self.number(), np.arange(groups), np.zeros((groups, 64), np.uint8)
        self.met |= {["raw", "coded", "sorted"][mode % 128], *["map"] * (mode // 128)}
        if mode >= 128:
            words = [64 * word + self.bits(64) for word in self.bits(-(-groups // 64))]
            listed = np.concatenate([listed[:0], *words])
        if mode % 128 == 0:
            plane[listed] = self.array("u1", 64 * len(listed)).reshape(-1, 64)
        elif mode % 128 == 1:
            plane[listed] = self.coded(len(listed))
        else:
            own, found = contexts.reshape(-1, 64)[listed], plane[listed]
            for context in range(12):
                length = np.count_nonzero(own == context)
                found[own == context] = self.grouped(-(-length // 64))[:length]
            plane[listed] = found
        return plane.ravel()

    def block_2(self, count, width, old):
        end, bits, kind = self.number(4) + self.at, 8 * width, np.dtype(f"<u{width}")
        groups, guide, planes, scales = -(-count // 64), None, [], np.zeros(count, np.uint16)
        if old is not None:
            guide = np.pad((old % 2 ** (bits - 1) >> self.number()) % 256, (0, -count % 64)).astype(int)
        elif columns := self.number(4):
            self.met.add("grid")
            row, column = divmod(np.arange(count) + self.number(4), columns)
            of_columns, of_rows = self.array("<u2", columns), self.array("<u2", row[-1] + 1)
            scales = np.where(of_rows[row], of_rows[row] + of_columns[column], scales)
        lowest = self.number()
        for _ in range(width):
            planes.insert(0, self.grouped(groups, None if guide is None else np.clip(guide - lowest, 0, 11)))
            if old is not None:
                guide[planes[0] != 0] = 0
            elif guide is None:
                guide = planes[0].astype(int)
        assert self.at == end
        values = np.stack(planes, 1).ravel().view(kind)[:count]
        if old is None:
            values = values + (scales.astype(kind) << bits - 16)
            return values >> 1 | values << bits - 1

        def ordered(each):
            return np.where(each >> bits - 1, each ^ 2 ** (bits - 1) - 1, each)

        return ordered(ordered(old) + ((values >> 1) ^ -(values & 1)))

    def chunk(self, digest):
        data = self.store.read(self.keys[digest.hex()])
        magic, version, width, flags, block, size, _, base = struct.unpack_from("<4sBBHII32s32s", data)
        assert magic == b"MPCK"
        base = self.chunk(base)[:size].ljust(size, b"\0") if flags else None
        self.met |= {f"difference {version}"} if flags else set()
        self.data, self.at, raw = data, 80, b""
        for start in range(0, size, block):
            old = base and np.frombuffer(base[start : start + block], f"<u{width}")
            read = {1: self.block_1, 2: self.block_2}[version]
            raw += read(min(block, size - start) // width, width, old).tobytes()
        assert blake3.blake3(raw).digest() == digest
        return raw

    def tensors(self, manifest_digest):
        raw = self.chunk(bytes.fromhex(manifest_digest))
        assert raw[:5] == b"MPMF\x01"
        manifest = msgpack.unpackb(zstandard.decompress(raw[5:]))
        _, _, values, keys = manifest["tree"]
        for key, (_, detail, _, _) in zip(keys, values, strict=True):
            tensor = manifest["tensors"][detail["index"]]
            ((_, shape, spans),) = tensor["shards"]
            parts = [
                self.chunk(manifest["chunks"][index]["digest"])[at : at + length]
                for index, at, length in spans
            ]
            yield key, np.frombuffer(b"".join(parts), tensor["dtype"]).reshape(shape)


@pytest.mark.parametrize(
    ("version", "modes"), [(1, {"paired"}), (2, {"raw", "coded", "sorted", "map", "grid"})]
)
def test_the_documented_format_is_enough_to_read_a_delta(
    service, open_run, project, monkeypatch, version, modes
):
    if version == 2 and not native.instruction_sets():
        raise Missing("the codec's C library was not built")
    monkeypatch.setattr(codec, "WRITES_FORMAT_2", native.INSTRUCTION_SETS if version == 2 else ())
    recorder, generator = RemoteCheckpointRecorder(open_run()), np.random.default_rng(version)
    state = {"big": generator.standard_normal((1500, 1500), np.float32), "a": np.arange(5), "b": np.arange(7)}
    state["big"] *= np.exp(generator.normal(0, 2, 1500))
    state["half"] = generator.standard_normal(500_000).astype(np.float16)
    recorder.record(state)
    state["big"].view(np.int32)[:] += generator.choice(
        np.array([0, 1, -2, 900], np.int32), (1500, 1500), p=[0.6, 0.2, 0.19, 0.01]
    )
    state["half"][:300_000] += generator.normal(0, 1e-3, 300_000)
    recorder.record(state)
    lease = service.request("POST", f"/v1/projects/{project}/runs/run/leases", json={}).json()
    reader = Reader(service.store())
    found = dict(reader.tensors(lease["manifest"]))
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in found.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in state.items()
    }
    assert reader.met == {f"difference {version}", *modes}
