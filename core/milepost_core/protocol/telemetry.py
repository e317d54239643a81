"""Steps, metrics, messages, and what analysis makes of them."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import (
    MAX_BODY_VALUES,
    Count,
    Id,
    MetricName,
    Number,
    Rule,
    Seconds,
    Text,
    at_most,
    between,
)
from milepost_core.protocol.wire import Request

Level: TypeAlias = Literal["info", "error"]


@dataclass(init=False, eq=False, slots=True)
class StepRecord:
    """One optimizer step: its gradient norm before and after clipping, and its loss."""

    step: Count
    grad_norm: Number
    grad_norm_clipped: Number | None = None
    loss: Number | None = None


@dataclass(frozen=True)
class Series(Request):
    """The values of one metric, each with its step."""

    name: MetricName
    steps: Annotated[list[Count], at_most(MAX_BODY_VALUES)]
    values: Annotated[list[Number], at_most(MAX_BODY_VALUES)]

    def __post_init__(self) -> None:
        if len(self.steps) != len(self.values):
            raise InvalidRequest(
                f"metric {self.name} has {len(self.steps)} steps but {len(self.values)} values"
            )


@dataclass(frozen=True)
class MetricPoint:
    step: int
    value: Number


@dataclass(frozen=True)
class NewMessage(Request):
    """Sending the same `id` again stores nothing more."""

    text: Text
    level: Level = "info"
    timestamp_secs: Seconds | None = None
    id: Id | None = None


@dataclass(frozen=True)
class Message:
    text: str
    level: Level
    timestamp_secs: float
    attempt: int


@dataclass(frozen=True)
class Received:
    count: int
    warnings: list[str]


_POSITIVE = Rule(lambda number: 0 < number < float("inf"), "a finite number above 0", exclusiveMinimum=0)


@dataclass(frozen=True)
class Thresholds:
    window: Annotated[int, between(1, 1024)] = 16
    multiplier: Annotated[float, _POSITIVE] = 10.0
    cap: Annotated[float, _POSITIVE] | None = None


@dataclass(frozen=True)
class Spike:
    """A norm above `multiplier` times `median`, that of the `window` records before it."""

    step: int
    grad_norm: Number
    median: Number


@dataclass(frozen=True)
class Divergence:
    """`step` is where the trouble began, which may be some steps before it became plain."""

    step: int
    reason: str


@dataclass(frozen=True)
class Analysis:
    """`min`, `max` and `mean` are those of the finite gradient norms.

    `loss_metric` is the metric in which divergence was sought, for want of step records.
    """

    num_steps: int
    min: float | None
    max: float | None
    mean: Number | None
    num_non_finite: int
    num_spikes: int
    spikes: list[Spike]
    all_non_negative: bool
    clipping_non_expansive: bool
    max_exceeds_cap: bool
    clipped_fraction: float
    divergence: Divergence | None
    last_healthy_version: int | None
    loss_metric: str | None = None

    def passes(self) -> bool:
        """Whether every check holds. Spikes alone fail none."""
        checks = (
            self.all_non_negative,
            self.clipping_non_expansive,
            not self.max_exceeds_cap,
            not self.divergence,
        )
        return all(checks)
