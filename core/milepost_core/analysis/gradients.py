"""The report on a run's gradient norms."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from milepost_core.analysis import divergence, losses
from milepost_core.analysis.points import CLIPPED, NORM, Points, given
from milepost_core.protocol.telemetry import Analysis, Spike, Thresholds

_CLIP_TOLERANCE = 1e-9
_CAP_TOLERANCE = 1e-6
_VALUES_AT_A_TIME = 1 << 20


def analyze(points: Points, thresholds: Thresholds, metrics: Mapping[str, Points] = {}) -> Analysis:
    """Everything but `last_healthy_version`, which takes the catalog. Records go before `metrics`."""
    loss = None if len(points) else losses.pick({name: len(each) for name, each in metrics.items()})
    norms, clipped = points["values"][:, NORM], points["values"][:, CLIPPED]
    finite = norms[np.isfinite(norms)]
    has_clipped = given(clipped)
    clipped, unclipped = clipped[has_clipped], norms[has_clipped]
    with np.errstate(all="ignore"):
        spikes = _spikes(points["step"], norms, thresholds)
        mean = finite.mean() if len(finite) else None
        if mean is not None and not np.isfinite(mean):
            mean = (finite / len(finite)).sum()
    within_norm = np.isfinite(clipped) & (clipped >= 0) & (clipped <= unclipped + _CLIP_TOLERANCE)
    return Analysis(
        num_steps=len(points),
        min=float(finite.min()) if len(finite) else None,
        max=float(finite.max()) if len(finite) else None,
        mean=None if mean is None else float(mean),
        num_non_finite=len(norms) - len(finite),
        num_spikes=len(spikes),
        spikes=spikes,
        all_non_negative=len(finite) == len(norms) and bool((finite >= 0).all()),
        clipping_non_expansive=bool(within_norm.all()),
        max_exceeds_cap=thresholds.cap is not None
        and bool((clipped > thresholds.cap + _CAP_TOLERANCE).any()),
        clipped_fraction=int((clipped < unclipped - _CLIP_TOLERANCE).sum()) / max(len(points), 1),
        divergence=divergence.find(losses.as_records(metrics[loss]) if loss else points, thresholds),
        last_healthy_version=None,
        loss_metric=loss,
    )


def _spikes(steps: NDArray[np.int64], norms: NDArray[np.float64], thresholds: Thresholds) -> list[Spike]:
    window = thresholds.window
    if len(norms) <= window:
        return []
    # In a median a NaN counts as a very large norm, so that one of them does not hide the next spikes.
    windows = sliding_window_view(np.where(np.isnan(norms), np.inf, norms)[:-1], window)
    batch = _VALUES_AT_A_TIME // window
    medians = np.concatenate([_medians(windows[at : at + batch]) for at in range(0, len(windows), batch)])
    found = np.flatnonzero(norms[window:] > thresholds.multiplier * medians)
    columns = (steps[window:][found], norms[window:][found], medians[found])
    return [Spike(*fields) for fields in zip(*(values.tolist() for values in columns), strict=True)]


def _medians(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """For short rows, sorting is several times faster than `np.median`."""
    ordered, size = np.sort(rows, axis=1), rows.shape[1]
    medians: NDArray[np.float64] = ordered[:, (size - 1) // 2] / 2 + ordered[:, size // 2] / 2
    return medians
