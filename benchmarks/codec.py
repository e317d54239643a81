"""Each implementation of the codec on one core, beside format 1, which is what 0.1.0 wrote.

It times the coding alone, on a third of the reference workload's chunks. Hashing is the same for all.
"""

import statistics

import numpy as np
import torch

from benchmarks.harness import seconds, table
from benchmarks.workload import SAVED_STEPS, saved_state, tensors_of
from milepost_core.engine import native, rans
from milepost_core.engine.codec import encoded_bound
from milepost_core.engine.planes import Planes
from milepost_core.format.chunk import CHUNK_BYTES, PLANE_BYTES

ROUNDS = 5


class Format1:
    def __init__(self):
        self.planes = Planes()

    def encode(self, raw, width, base, out, *hints):
        return self.planes.encode(raw, width, base, out)

    def decode(self, data, width, base, out):
        self.planes.decode(data, width, width * PLANE_BYTES, base, out)


def chunks(befores, afters, is_delta):
    for before, after in zip(befores, afters, strict=True):
        width, columns = after.element_size(), after.shape[-1]
        old, new = (each.view(torch.uint8).numpy().ravel() for each in (before, after))
        for at in range(0, len(new) if after.ndim > 1 else 0, CHUNK_BYTES):
            hints = ({2: 7, 4: 23}[width], columns, at // width % columns)
            yield new[at : at + CHUNK_BYTES], width, old[at : at + CHUNK_BYTES] if is_delta else None, hints


def one_round(coder, work):
    """GB/s to encode and to decode, and the stored share. Inputs are in the cache, as after hashing."""
    out, back = np.ones(encoded_bound(CHUNK_BYTES), np.uint8), np.ones(CHUNK_BYTES, np.uint8)
    encoding = decoding = raw_bytes = 0
    sizes = []
    for raw, width, base, hints in work:
        raw.max(), base is None or base.max()
        encoding += seconds(lambda: sizes.append(coder.encode(raw, width, base, out, *hints)))  # noqa: B023
        decoding += seconds(lambda: coder.decode(out[: sizes[-1]], width, base, back[: len(raw)]))  # noqa: B023
        assert np.array_equal(back[: len(raw)], raw)
        raw_bytes += len(raw)
    return raw_bytes / encoding / 1e9, raw_bytes / decoding / 1e9, sum(sizes) / raw_bytes


def main():
    states = [saved_state(step) for step in SAVED_STEPS]
    weights = [list(state["weights"].values()) for state in states]
    halves = [[each.bfloat16() for each in tensors] for tensors in weights]
    cases = {
        "fp32 full": chunks(*map(tensors_of, states), False),
        "fp32 delta": chunks(*weights, True),
        "bf16 full": chunks(*halves, False),
        "bf16 delta": chunks(*halves, True),
    }
    coders = {"format 1": Format1()} | {name: native.Native(name) for name in native.instruction_sets()[::-1]}
    without_c = native.Native(native.instruction_sets()[-1])
    without_c.decode = rans.decode
    rows = []
    for case, every in cases.items():
        work = list(every)[::3]
        rounds = np.array([[one_round(coder, work) for coder in coders.values()] for _ in range(ROUNDS)])
        speeds, ratios = np.median(rounds, 0), np.median(rounds / rounds[:, :1], 0)
        for name, (encode, decode, share), ratio in zip(coders, speeds, ratios, strict=True):
            rows.append(
                [case, name, f"{encode:.2f} / {decode:.2f}", f"{ratio[0]:.2f} / {ratio[1]:.2f}", share]
            )
        slow = statistics.median(one_round(without_c, work[:1])[1] for _ in range(3))
        rows.append([case, "format 2 in NumPy", f"- / {slow:.3f}", "", ""])
    table(["", "", "GB/s, encode / decode", "over format 1", "stored share"], rows)


if __name__ == "__main__":
    main()
