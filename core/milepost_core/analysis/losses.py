"""Finds the training loss among a run's metrics, for the rule for divergence."""

import re
from collections.abc import Mapping

from milepost_core.analysis.points import ABSENT, LOSS, STEP_ROW, Points, build

# Only known words may stand beside "loss", so no validation loss passes, however it is spelled.
_TRAINING = {"train", "training", "trn", "tr"}
_HARMLESS = {
    *("loss", "losses", "metrics", "total", "global", "main", "lm", "ce", "nll", "mse"),
    *("step", "batch", "iter", "iteration", "epoch", "avg", "average", "mean", "running"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\WA-Z_]+")


def is_training_loss(name: str) -> bool:
    words = _words(name)
    return "loss" in words and words <= _TRAINING | _HARMLESS


def pick(sizes: Mapping[str, int]) -> str | None:
    """Of metrics with these lengths, the training loss that is logged most often, not a summary of it."""
    return min(
        filter(is_training_loss, sizes),
        key=lambda name: (-sizes[name], not _words(name) & _TRAINING, len(name), name),
        default=None,
    )


def as_records(metric: Points) -> Points:
    """Step records that have this loss, and no norms."""
    records = build(STEP_ROW, [0], [ABSENT] * 3).repeat(len(metric))
    records["step"], records["values"][:, LOSS] = metric["step"], metric["values"][:, 0]
    return records


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}
