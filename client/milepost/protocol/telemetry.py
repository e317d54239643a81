"""Steps, metrics, messages, and what analysis makes of them."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, SupportsFloat, SupportsIndex, TypeAlias

import orjson

from milepost.errors import DeserializeError, InvalidRequest
from milepost.protocol import wire
from milepost.protocol.fields import (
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
from milepost.protocol.scalars import capture, step_number
from milepost.protocol.wire import Request

Level: TypeAlias = Literal["info", "error"]


def step_to_dict(step: int, norm: Any, clipped: Any, loss: Any) -> dict[str, Any]:
    return {
        "step": step,
        "grad_norm": wire.number(float(norm)),
        "grad_norm_clipped": None if clipped is None else wire.number(float(clipped)),
        "loss": None if loss is None else wire.number(float(loss)),
    }


@dataclass(init=False, eq=False, slots=True)
class StepRecord:
    """One optimizer step: its gradient norm before and after clipping, and its loss."""

    step: Count
    grad_norm: Number
    grad_norm_clipped: Number | None = None
    loss: Number | None = None

    def __init__(
        self,
        step: SupportsIndex,
        grad_norm: SupportsFloat,
        grad_norm_clipped: SupportsFloat | None = None,
        loss: SupportsFloat | None = None,
    ) -> None:
        self.step = step_number(step)
        self.grad_norm = capture(grad_norm, "grad_norm")
        self.grad_norm_clipped = (
            None if grad_norm_clipped is None else capture(grad_norm_clipped, "grad_norm_clipped")
        )
        self.loss = None if loss is None else capture(loss, "loss")

    def _to_dict(self) -> dict[str, Any]:
        """The fields as JSON has them: a number that is not finite becomes a string."""
        return step_to_dict(self.step, self.grad_norm, self.grad_norm_clipped, self.loss)

    def to_json(self) -> str:
        return orjson.dumps(self._to_dict()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "StepRecord":
        try:
            return wire.parse(cls, json.loads(text))
        except (ValueError, RecursionError) as error:
            raise DeserializeError(f"not a StepRecord: {error}") from error

    def __eq__(self, other: object) -> bool:
        """By value; unlike floats, two records with NaN in the same place are equal."""
        return self._to_dict() == other._to_dict() if isinstance(other, StepRecord) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._to_dict().values()))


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
    """`min`, `max` and `mean` are those of the finite gradient norms."""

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

    def passes(self) -> bool:
        """Whether every check holds. Spikes alone fail none."""
        checks = (
            self.all_non_negative,
            self.clipping_non_expansive,
            not self.max_exceeds_cap,
            not self.divergence,
        )
        return all(checks)
