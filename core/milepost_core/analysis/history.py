"""A run's history as it comes from a file: step records, and metrics by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from milepost_core.analysis import losses
from milepost_core.analysis.points import ABSENT, FIELDS, STEP_ROW, Points


@dataclass(frozen=True)
class History:
    steps: Points
    metrics: dict[str, Points] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, series: Mapping[str, Points], warnings: list[str]) -> "History":
        """Each `grad_norm` becomes a step record, with the training loss of its step."""
        norm, clipped, _ = FIELDS
        loss = losses.pick({name: len(points) for name, points in series.items()})
        steps = series[norm]["step"] if norm in series else np.empty(0, np.int64)
        unseen = np.setdiff1d(series[loss]["step"], steps) if loss else steps[:0]
        # Records that met no loss would only hide the losses from the rule for divergence.
        if not len(steps) or (loss and len(unseen) == len(series[loss])):
            return cls(np.empty(0, STEP_ROW), dict(series), warnings)
        records = np.empty(len(steps), STEP_ROW)
        records["step"], records["values"] = steps, ABSENT
        for index, name in enumerate((norm, clipped, loss)):
            if name and name in series:
                _, ours, theirs = np.intersect1d(steps, series[name]["step"], return_indices=True)
                records["values"][ours, index] = series[name]["values"][theirs, 0]
        if len(unseen):
            warnings = [
                *warnings,
                f"{len(unseen):,} step(s), from {unseen[0]} on, have a {loss} but no grad_norm. They are "
                "metrics, which the rule for divergence does not read where there are step records",
            ]
        return cls(records, {name: each for name, each in series.items() if name != norm}, warnings)

    def count(self) -> int:
        """How many steps have a record or a value."""
        return len(np.unique(np.concatenate([each["step"] for each in (self.steps, *self.metrics.values())])))
