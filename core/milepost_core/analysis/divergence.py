"""Decides whether a run has diverged, and where that began. docs/telemetry.md states the rule."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from milepost_core.analysis.points import LOSS, NORM, Points, column
from milepost_core.protocol.telemetry import Divergence, Thresholds

# Gives, for each of these steps, how many records of the history it stands for.
Weigh: TypeAlias = Callable[[NDArray[np.int64]], NDArray[Any]]

_DEFAULTS = Thresholds()
_LOSS_SHARE = 0.3
# An explosion need not last a whole window: this many records suffice, at this many times the margin.
_EXPLOSION_RECORDS, _EXPLOSION_FACTOR = 4, 100


def find(
    points: Points, thresholds: Thresholds = _DEFAULTS, suspected: bool = False, weigh: Weigh | None = None
) -> Divergence | None:
    """With `suspected`, a rise counts from its first record, without waiting to see whether it lasts.

    `weigh` is for points that are an uneven sample of the history.
    """
    steps, losses = column(points, LOSS)
    broken = steps[~np.isfinite(losses)]
    found, ending = None, "and stayed up"
    if len(broken):
        found = Divergence(int(broken[0]), f"the loss is not finite at step {broken[0]}")
        points, ending, suspected = points[points["step"] < found.step], f"and {found.reason}", True
    # What came before a rise may itself have been up.
    while (rise := _earliest_rise(points, thresholds, suspected, weigh)) is not None:
        found = Divergence(rise[0], f"the {rise[1]} rose from step {rise[0]} {ending}")
        points, suspected = points[points["step"] < found.step], False
    return found


def _earliest_rise(
    points: Points, thresholds: Thresholds, suspected: bool, weigh: Weigh | None
) -> tuple[int, str] | None:
    window, rises = thresholds.window, []
    for name, index, share in (
        ("loss", LOSS, _LOSS_SHARE),
        ("gradient norm", NORM, thresholds.multiplier - 1),
    ):
        steps, values = column(points, index)
        # An exact zero is a step that learned nothing, such as one with no reward, and sets no level.
        steps, values = steps[values != 0], np.where(np.isfinite(values), values, np.inf)[values != 0]
        ways = [(window, 1), (1, 1) if suspected else (_EXPLOSION_RECORDS, _EXPLOSION_FACTOR)]
        for tail, factor in ways:
            onset = _onset(values, window, tail, share, factor, weigh(steps) if weigh else None)
            if onset is None or (len(values) - onset < tail and not suspected):
                continue
            if index == LOSS or np.isinf(values[-1]) or not _has_improved(points, steps[onset], window):
                rises.append((int(steps[onset]), name))
    return min(rises, default=None)


def _onset(
    values: NDArray[np.float64],
    window: int,
    tail: int,
    share: float,
    factor: float,
    weights: NDArray[Any] | None,
) -> int | None:
    """Where the series left its normal range for good, if its last `tail` records lie above the ceiling."""
    if len(values) < tail + 3:
        return None
    edges, levels, spreads = _stretches(values, window, tail)
    final = float(levels[-1])
    lows = np.minimum.accumulate(levels)
    later_lows = np.minimum.accumulate(levels[::-1])[::-1]
    finite = levels[np.isfinite(levels)]
    counted, wander = math.inf, 0.0
    # From the end, each stretch that is lower than all after it: was it normal, and is the end far above it?
    for last in np.flatnonzero(levels[:-1] < later_lows[1:])[::-1].tolist():
        low = float(lows[last])
        if last < 0.97 * counted:  # it changes slowly, and is costly
            sound = np.isfinite(levels[: last + 1])
            rises = levels[: last + 1][sound] - lows[: last + 1][sound]
            counted, wander = (
                last,
                _quantile(rises, 0.9, None if weights is None else weights[edges[: last + 1]][sound]),
            )
        spread = _quantile(spreads[max(last - 3, 0) : last + 1], 0.5)
        normal = low + wander + max(spread / 2, share * abs(low) / 6)
        # The last term keeps the wobble of a value near zero from counting as a rise.
        margin = max(
            share * abs(low), 2 * wander, 1.5 * spread * math.sqrt(window / tail), (finite[0] - low) / 1000
        )
        # A few records say little about what is normal.
        doubt = max(2 * window / edges[last + 1], 1)
        ceiling = low + factor * margin * doubt
        if levels[last] <= normal < later_lows[last + 1] and final > ceiling:
            start, stop = edges[last], edges[last + 2]
            up = values[start:stop] > min(normal + 2 * spread * doubt, normal / 2 + final / 2)
            # The split that leaves the most records on their own side; of equals, the last.
            balance = np.cumsum(np.append(0, np.where(up, 1, -1)))
            return min(stop - int(np.argmin(balance[::-1])), len(values) - 1)
    return None


def _stretches(
    values: NDArray[np.float64], window: int, tail: int
) -> tuple[list[int], NDArray[np.float64], NDArray[np.float64]]:
    """The series in stretches of a window, ending with the tail: their edges, medians and spreads.

    The first few are shorter, so that a run which blows up at once still has a level to be judged by.
    """
    end = len(values) - tail
    count = max(end // window - 1, 0)
    start = end - count * window
    opening = [0, *(edge for edge in (3, 6, 12, 24) if edge + 3 <= start), start]
    rows = [values[None, a:b] for a, b in itertools.pairwise(opening)]
    rows += [values[start:end].reshape(count, window), values[None, end:]]
    levels, spreads = [], []
    for ordered in (np.sort(each, axis=1) for each in rows):
        # The lower median, so that a stretch is up only if most of it is.
        level, high = (ordered[:, round(share * (ordered.shape[1] - 1) - 0.01)] for share in (0.5, 0.9))
        levels.append(level)
        with np.errstate(all="ignore"):
            spreads.append(np.nan_to_num(high - level, nan=0, posinf=0))
    edges = [*opening[:-1], *range(start, end + 1, window), len(values)]
    return edges, np.concatenate(levels), np.concatenate(spreads)


def _has_improved(points: Points, since: int, window: int) -> bool:
    """Norms may grow for good reason, as when a model leaves a plateau; the loss then shows it."""
    steps, losses = column(points, LOSS)
    before, after = losses[steps < since][-4 * window :], losses[steps >= since][-window:]
    if not len(before) or len(after) < window:
        return False
    low = _quantile(before, 0.1)
    return _quantile(after, 0.5) < low - 0.05 * abs(low)


def _quantile(values: NDArray[np.float64], share: float, weights: NDArray[Any] | None = None) -> float:
    if weights is not None:
        passed = np.cumsum(weights[order := np.argsort(values)])
        return float(values[order[np.searchsorted(passed, share * passed[-1])]])
    rank = round(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])
