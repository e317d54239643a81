"""Picks the few points of a long series that a chart must show."""

import numpy as np
from numpy.typing import NDArray

from milepost_core.analysis.points import Points, given


def thin(points: Points, limit: int) -> Points:
    """At most `limit` real points: both ends, and the extremes of each of as many equal stretches as fit."""
    if len(points) <= limit:
        return points
    stretches = max(limit // 2, 1)
    while True:
        picked = _pick(points, stretches)
        if len(picked) <= limit or stretches == 1:
            return points[np.sort(picked[:limit])]
        stretches = max(min(stretches * limit // len(picked), stretches - 1), 1)


def extremes(points: Points) -> Points:
    """All that `thin` could want from these points if they fell within one stretch."""
    return points[np.sort(_pick(points, 1))]


def _pick(points: Points, stretches: int) -> NDArray[np.intp]:
    """Indexes, the most important first: the ends, NaNs, highs, infinities and lows."""
    offsets = points["step"] - points["step"][0]
    stretch = offsets // (int(offsets[-1]) // stretches + 1) if stretches > 1 else np.zeros_like(offsets)
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    lengths = np.diff(starts, append=len(points))

    def first_in_each(matches: NDArray[np.bool_]) -> NDArray[np.intp]:
        found = np.flatnonzero(matches)
        return np.compress(np.diff(stretch[found], prepend=-1) != 0, found)

    nans, highs, infinities, lows = [], [], [], []
    for values in np.ascontiguousarray(points["values"].T):
        finite = np.where(np.isfinite(values), values, np.nan)
        nans.append(first_in_each(np.isnan(values) & given(values)))
        highs.append(first_in_each(finite == np.repeat(np.fmax.reduceat(finite, starts), lengths)))
        infinities.append(first_in_each(np.isinf(values)))
        lows.append(first_in_each(finite == np.repeat(np.fmin.reduceat(finite, starts), lengths)))
    ranked = np.concatenate([[0, len(points) - 1], *nans, *highs, *infinities, *lows])
    return ranked[np.sort(np.unique(ranked, return_index=True)[1])]
