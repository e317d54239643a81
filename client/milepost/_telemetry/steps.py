"""The step record, which may hold numbers that are still on a device."""

import json
from typing import Any, SupportsFloat, SupportsIndex

import orjson

from milepost._telemetry.scalars import capture, step_number
from milepost_core.protocol import telemetry, wire
from milepost_core.protocol.errors import DeserializeError


def step_to_dict(step: int, norm: Any, clipped: Any, loss: Any) -> dict[str, Any]:
    return {
        "step": step,
        "grad_norm": wire.number(float(norm)),
        "grad_norm_clipped": None if clipped is None else wire.number(float(clipped)),
        "loss": None if loss is None else wire.number(float(loss)),
    }


class StepRecord(telemetry.StepRecord):
    """One optimizer step: its gradient norm before and after clipping, and its loss.

    Each value may be a number or a scalar tensor, whose device is not waited for. Anything else raises
    `InvalidRequest`.
    """

    __slots__ = ()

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
        """One JSON object, in which a number that is not finite is a string."""
        return orjson.dumps(self._to_dict()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "StepRecord":
        """The inverse of `to_json`. Raises `DeserializeError` for any other text."""
        try:
            return wire.parse(cls, json.loads(text))
        except (ValueError, RecursionError) as error:
            raise DeserializeError(f"not a StepRecord: {error}") from error

    def __eq__(self, other: object) -> bool:
        """By value; unlike floats, two records with NaN in the same place are equal."""
        return self._to_dict() == other._to_dict() if isinstance(other, StepRecord) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._to_dict().values()))
