import json
import math
import sys

import numpy as np
import pytest

from milepost_core.analysis import gradients
from milepost_core.analysis.points import ABSENT, STEP_ROW, build
from milepost_core.protocol.telemetry import Thresholds
from tests.rig import forking

NOISE = np.random.default_rng(0).lognormal(0, 0.15, 400)
FALLING = (0.5 + 3 * np.exp(-np.arange(400) / 60)) * NOISE[::-1]


def analyze(norms, clipped=None, losses=None, **thresholds):
    absent = [ABSENT] * len(norms)
    columns = [norms, absent if clipped is None else clipped, absent if losses is None else losses]
    return gradients.analyze(
        build(STEP_ROW, range(len(norms)), np.array(columns, float).T), Thresholds(**thresholds)
    )


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


def test_the_summary_is_of_the_finite_norms():
    report = analyze([1, 2, 6, math.inf], [1, 1, 1, ABSENT])
    assert (report.num_steps, report.min, report.max, report.mean, report.num_non_finite) == (4, 1, 6, 3, 1)
    assert report.clipped_fraction == 0.5
    empty = analyze([])
    assert (empty.num_steps, empty.mean, empty.passes()) == (0, None, True)


@pytest.mark.parametrize(
    ("norms", "thresholds", "steps"),
    [
        ([1] * 16 + [10], {}, []),
        ([1] * 16 + [10.001, 1, math.inf], {}, [16, 18]),
        ([1] * 15 + [1000, 1], {}, []),
        ([1] * 15 + [math.nan, 11, math.nan], {}, [16]),
        ([1, 3, 4.1, 7.1], {"window": 2, "multiplier": 2}, [2]),
        ([0, 0, 1e-9], {"window": 2}, [2]),
    ],
)
def test_a_spike_is_strictly_above_a_multiple_of_the_median_before_it(norms, thresholds, steps):
    report = analyze(norms, **thresholds)
    assert ([spike.step for spike in report.spikes], report.num_spikes) == (steps, len(steps))


@pytest.mark.parametrize(
    ("norm", "clipped", "cap", "expected"),
    [
        (0, 0, None, (True, True, False)),
        (-1, ABSENT, 1, (False, True, False)),
        (math.inf, 1, 1, (False, True, False)),
        (math.nan, 1, None, (False, False, False)),
        (1, 1 + 5e-10, 1, (True, True, False)),
        (1, 1 + 2e-9, None, (True, False, False)),
        (1, -0.1, None, (True, False, False)),
        (1, math.nan, 1, (True, False, False)),
        (2, 1 + 5e-7, 1, (True, True, False)),
        (2, 1 + 2e-6, 1, (True, True, True)),
    ],
)
def test_the_checks_hold_to_their_tolerances(norm, clipped, cap, expected):
    report = analyze([norm], [clipped], cap=cap)
    assert (report.all_non_negative, report.clipping_non_expansive, report.max_exceeds_cap) == expected


HISTORIES = {
    "calm": (NOISE, FALLING, None),
    "a lone spike": (changed(NOISE, 200, 1e4), changed(FALLING, slice(200, 230), 9), None),
    "a spike on the last step": (changed(NOISE, -1, 1e4), changed(FALLING, -1, 50), None),
    "overflows in mixed precision": (changed(NOISE, [*range(10), 200, 201, 399], math.inf), FALLING, None),
    "norms that triple": (NOISE * np.linspace(1, 3, 400), FALLING, None),
    "leaving a plateau": (changed(NOISE, slice(100), 0.01), np.append(4 * NOISE[:100], FALLING[:300]), None),
    "wobble near zero": (
        np.append(NOISE[:50], 1e-6 * NOISE[50:] ** 20),
        np.append(NOISE[:50], 1e-6 * NOISE[50:] ** 20),
        None,
    ),
    "a negative loss": (NOISE, FALLING - 5, None),
    "steps with no reward": (changed(NOISE, slice(20), 0), changed(FALLING, slice(20), 0), None),
    "warm restarts": (NOISE, (1 + np.cos(np.pi * (np.arange(400) % 120) / 120)) + 0.2 * NOISE, None),
    "a blow-up at once": (NOISE, changed(FALLING, slice(4, None), 500), 4),
    "a blow-up as the job dies": (NOISE, changed(FALLING, slice(394, None), 1e8), 394),
    "a huge first loss": (
        NOISE,
        changed(1e4 * np.exp(-np.arange(400) / 10) + NOISE, slice(300, None), 50),
        300,
    ),
    "a small rise, and later the end": (NOISE, np.repeat([2, 2.3, 2.3, 9], 100) * NOISE**0.1, 300),
    "two stages": (NOISE, np.repeat([2, 20, 20, math.nan], 100) * NOISE, 100),
    "a ramp": (NOISE, np.append(NOISE[:300] ** 0.1, np.linspace(1.2, 9, 100)), 300),
    "infinite norms as the loss falls": (changed(NOISE, slice(50, None), math.inf), FALLING, 50),
    "a NaN loss": (NOISE, changed(FALLING, slice(300, None), math.nan), 300),
    "one infinite loss": (NOISE, changed(FALLING, 300, math.inf), 300),
    "a climb to NaN": (NOISE, np.concatenate([FALLING[:300], [5, 50, 1e9], [math.nan] * 97]), 300),
    "a loss that stays up": (NOISE, changed(FALLING, slice(300, None), 2), 300),
    "norms that stay up": (changed(NOISE, slice(300, None), 50), None, 300),
    "norms that stay infinite": (changed(NOISE, slice(300, None), math.inf), FALLING, 300),
    "norms first": (changed(NOISE, slice(250, None), 50), changed(FALLING, slice(300, None), math.nan), 250),
    "a spike, and later the end": (NOISE, changed(FALLING, [150, *range(300, 400)], 9), 300),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_divergence_is_what_rises_and_stays_up(history):
    norms, losses, step = HISTORIES[history]
    divergence = analyze(norms, losses=losses).divergence
    assert (divergence and divergence.step) == step


def test_the_command_reads_a_file_with_no_server_and_exits_by_the_checks(tmp_path):
    def command(text, *arguments):
        (tmp_path / "steps.csv").write_text(text)
        line = [sys.executable, "-m", "milepost", "analyze", "steps.csv", *arguments]
        return forking.run(line, cwd=tmp_path)

    table = (
        "step,grad_norm,grad_norm_clipped\n" + "".join(f"{step},1,1\n" for step in range(20)) + "20,50,2\n"
    )
    passed = command(table + "21,", "--json")
    assert (passed.returncode, json.loads(passed.stdout)["spikes"]) == (
        0,
        [{"step": 20, "grad_norm": 50, "median": 1}],
    )
    assert "line 23 is only half written" in passed.stderr
    failed = command(table, "--cap", "1")
    assert (failed.returncode, "FAILED: a clipped norm is above 1" in failed.stdout) == (1, True)
    wrong = command(table + "21,x,1\n")
    assert (wrong.returncode, wrong.stdout) == (2, "")
    assert wrong.stderr == "milepost: steps.csv: line 23: grad_norm must be a number, not 'x'\n"
