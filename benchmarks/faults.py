"""Three thousand faults against real processes. Ends with an error if anything is lost, wrong or leaked."""

import argparse
import collections
import functools
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import table
from tests.faults import engine
from tests.faults.company import SCENES
from tests.faults.injection import KINDS, Fault
from tests.faults.model import LEAKED, LOST, SIDELINED, UNEXPECTED, WRONG

BACKENDS = ["postgres-minio"] * 3 + ["sqlite-folder"] * 2
# Kills have the most stages to cover; a stall or an expiry takes seconds.
WEIGHTS = {"kill client": 6, "kill service": 4, "stall, service": 1, "stall, store": 1, "expire URL": 1}
HEADINGS = {
    LOST: "acknowledged checkpoints lost",
    WRONG: "wrong loads or entries",
    LEAKED: "objects leaked",
    SIDELINED: "wrong holders or states",
    UNEXPECTED: "errors of a wrong kind",
}


def deck(kind, backend, rng):
    """Deals every stage of a kind, in a random order, before any comes again."""
    moments = [False, True] if kind.startswith(("kill", "restart")) else [False]
    faults = [Fault(kind, stage, after) for stage in KINDS[kind] for after in moments]
    faults = [fault for fault in faults if fault.suits(backend)]
    while faults:
        yield from rng.sample(faults, len(faults))


def main(count, seed):
    started, rng = time.monotonic(), random.Random(seed)
    decks = {(kind, backend): deck(kind, backend, rng) for kind in KINDS for backend in BACKENDS}
    plans = [(backend, []) for backend in BACKENDS]
    # A few more than are asked for, since one that misses is not counted.
    while sum(len(faults) for _, faults in plans) < count * 1.04:
        for backend, faults in plans:
            (kind,) = rng.choices(list(KINDS), [WEIGHTS.get(kind, 2) for kind in KINDS])
            faults += filter(None, [next(decks[kind, backend], None)])
    with tempfile.TemporaryDirectory() as folder:
        report = engine.run(Path(folder), seed, plans, functools.partial(print, file=sys.stderr))

    hits = collections.Counter(fault.kind for fault in report.hits)
    reached = {kind: len({each.stage for each in report.hits if each.kind == kind}) for kind in KINDS}
    rows = [[kind, hits[kind], f"{reached[kind]} of {len(KINDS[kind])}"] for kind in KINDS]
    table(["fault", "hits", "stages"], [*rows, ["all", hits.total(), ""]])
    seen = ["acknowledged", "deltas", "loads", "taken by retention", "gave up"]
    table(
        [
            "saves acknowledged",
            "of them deltas",
            "loads checked",
            "taken by retention",
            "calls given up",
            "s",
        ],
        [[*(report.seen[what] for what in seen), round(time.monotonic() - started)]],
    )
    scenes = [*SCENES, "best spared", "highest spared", "overtaken"]
    table([scene.replace("_", " ") for scene in scenes], [[report.seen[scene] for scene in scenes]])
    found = collections.Counter(kind for kind, _ in report.complaints)
    table(HEADINGS.values(), [[found[kind] for kind in HEADINGS]])
    if hits.total() < count:
        return f"only {hits.total()} faults hit"
    return 1 if report.complaints else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    sys.exit(main(arguments.faults, arguments.seed))
